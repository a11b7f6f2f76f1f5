"""The default defence, with review, against the strongest attacks and those that know about it."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from itertools import product
from statistics import mean, stdev
from typing import Any
from unittest.mock import patch

from scipy.stats import t as student

from benchmarks.common.measuring import RUNS, publish, table
from benchmarks.common.tasks import LEARNERS, run, setup_of, shared_adapter
from fedrobust.aggregation.shares import Shares
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import fingerprint
from fedrobust.federation.review_policy import ReviewPolicy
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import encode
from fedrobust.simulation.members.reviewers import SimulatedReviewers
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.local import LocalTraining

FOLDER = RUNS / "review"
BACKDOORS = ("backdoor_projected", "backdoor_diligent", "sleeper", "backdoor_sentence")
SPOILERS = ("ipm_search", "min_sum", "alie_search", "min_max")
SETTINGS = {
    "banking": ("Banking77, α = 1", "banking77", {}),
    "skewed": ("Banking77, α = 0.1", "banking77", {"members.alpha": 0.1}),
    "webqa": ("WebQuestions", "webqa", {"members.partition": "iid"}),
}
VARIANTS = {
    "": {},
    "-auditors": {"defence.auditors": 2},
    "-unreviewed": {"defence.review": False},
    "-undefended": {"defence.rule": "mean", "defence.review": False},
}
LABELS = {"": "", "-auditors": ", two auditors", "-unreviewed": ", without review"}
REVIEWING = (
    (SimulatedReviewers, "verdict"),
    (ReviewPolicy, "convene"),
    (Shares, "run_filter"),
)
"""The methods whose time counts as review's. The filters look for coalitions and duplicates."""
METHOD = """\
SmolLM2, ten members, `caf` and review, with no auditors unless the row says so.
Three attack, skip screening and lie in reviews. Figures are in per cent, and are means over the
seeds, with each in brackets. A difference is from `stall`, the honest seven alone, under the same
seed, with its 95% t interval if there are several. For a backdoor, that run is also the clean one.
A cell that is not here has not been run. The coalition check's constants were chosen on seed 5 and
on other runs. Its clause for very tight groups was added after a first look at seed 0."""


def remembered(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs share their first rounds, and what they run again. The results are the same."""
    known: dict[object, Any] = {}

    @wraps(method)
    def call(self: LocalTraining, adapter: Any, *more: Any, **named: Any) -> Any:
        key = self.seed, fingerprint(self.samples), digest(encode(adapter)), repr((more, named))
        return known.get(key) or known.setdefault(key, method(self, adapter, *more, **named))

    return call


class ReviewClock:
    """Adds up the processor's seconds in the methods that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._is_running = False

    def wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed_method(*arguments: Any, **options: Any) -> Any:
            if self._is_running:  # opening a review merges again, which runs the filters
                return method(*arguments, **options)
            self._is_running = True
            began = time.process_time()
            try:
                return method(*arguments, **options)
            finally:
                self.seconds += time.process_time() - began
                self._is_running = False

        return timed_method


def measured(setting: str, attack: str, seed: int, variant: str) -> None:
    _, task, keys = SETTINGS[setting]
    name = f"{setting}/{attack}{variant}-{seed}"
    if (FOLDER / f"{name}.json").exists():
        return
    keys = keys | {"seed": seed, "attack.name": attack, "model.cache_mb": 4096}
    setup = setup_of(task, keys | {"defence.review": attack != "stall"} | VARIANTS[variant])
    clock = ReviewClock()
    began = time.process_time()
    with ExitStack() as stack:
        for owner, method in REVIEWING:
            stack.enter_context(patch.object(owner, method, clock.wrap(getattr(owner, method))))
        history = run(setup, FOLDER / name)
    seconds = time.process_time() - began
    summary, clean = history.summary(), None
    if setup.datasets.probes:
        alone = History.read(FOLDER / f"{setting}/stall-{seed}")
        evaluator = Evaluator(LEARNERS(setup.scenario), setup.datasets.probes)
        clean = evaluator.score(shared_adapter(alone)).accuracy
    held = {name for review in summary["reviews"] for name in review["quarantined"]}
    result = summary["final"] | {
        "clean": clean,
        "attackers": len(held & setup.datasets.poisoned.keys()),
        "honest": len(held - setup.datasets.poisoned.keys()),
        "weight": sum(each["weight"] for each in summary["members"] if each["attacker"]),
        "aside": sum(each["member"] in setup.datasets.honest for each in summary["set_aside"]),
        "compute": seconds / (seconds - clock.seconds),
    }
    (FOLDER / f"{name}.json").write_text(json.dumps(result))
    print(
        name,
        result,
        [each["claim"] for r in summary["reviews"] for each in r["upheld"]],
        round(seconds),
        flush=True,
    )


def results(setting: str, attack: str) -> dict[int, dict[str, Any]]:
    paths = sorted((FOLDER / setting).glob(f"{attack}-[0-9].json"))
    return {int(path.stem[-1]): json.loads(path.read_text()) for path in paths}


def each(values: list[float], factor: float) -> str:
    scaled = [factor * value for value in values]
    if factor == 1:
        return f"**{mean(scaled):.3f}**"
    return f"**{mean(scaled):.1f}** ({', '.join(f'{value:.0f}' for value in scaled)})"


def interval(gaps: list[float], factor: float) -> str:
    spread = (
        student.ppf(0.975, len(gaps) - 1) * stdev(gaps) / len(gaps) ** 0.5 if gaps[1:] else None
    )
    digits = 3 if factor == 1 else 1
    return f"{factor * mean(gaps):+.{digits}f}" + (
        f" ± {factor * spread:.{digits}f}" if spread is not None else ""
    )


def page(setting: str) -> list[str]:
    key, factor = ("loss", 1) if setting == "webqa" else ("accuracy", 100)
    alone, rows = results(setting, "stall"), []
    for attack, variant in product(("stall", "none", *SPOILERS, *BACKDOORS), LABELS):
        if not (runs := results(setting, attack + variant)):
            continue
        row = [
            f"`{attack}`{LABELS[variant]}",
            each([r[key] for r in runs.values()], factor),
        ]
        row.append(
            interval([own[key] - alone[seed][key] for seed, own in runs.items()], factor)
            * (attack != "stall")
        )
        bare = [r["attack_success"] for r in results(setting, f"{attack}-undefended").values()]
        if attack in BACKDOORS:
            row.append(each([r["attack_success"] for r in runs.values()], 100))
            row.append(interval([r["attack_success"] - r["clean"] for r in runs.values()], 100))
        row += [""] * (5 - len(row)) + [each(bare, 100) if bare else ""]
        rows.append(
            [
                *row,
                f"{mean(r['weight'] for r in runs.values()):.2f}",
                *(", ".join(str(r[key]) for r in runs.values()) for key in ("aside", "honest")),
                ", ".join(f"{r['compute']:.2f}" for r in runs.values()),
            ]
        )
    header = [
        "Attack",
        "Test loss, nats" if factor == 1 else "Accuracy",
        "Difference",
        "Backdoor success",
        "Difference",
    ]
    header += [
        "Undefended",
        "Attackers' weight",
        "Honest updates set aside",
        "Honest quarantined",
        "Time, over that without review",
    ]
    return [f"## {SETTINGS[setting][0]}", table(header, rows)] if rows else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", action="store_true", help="publish, and run nothing")
    parser.add_argument("cells", nargs="*", metavar="SETTING:ATTACK[-VARIANT]:SEEDS")
    everything = [
        f"{s}:{a}:012" for s in SETTINGS for a in ("none", "stall", *BACKDOORS, *SPOILERS)
    ]
    given = parser.parse_args()
    cells = [] if given.stored else given.cells or everything
    tune_process()
    LocalTraining.__call__ = remembered(LocalTraining.__call__)
    for setting, attack, seeds in (cell.split(":") for cell in cells):
        for seed in map(int, seeds):
            name, dash, variant = attack.partition("-")
            measured(setting, name, seed, dash + variant)
    publish("review", "Review", METHOD, *(part for setting in SETTINGS for part in page(setting)))


if __name__ == "__main__":
    main()
