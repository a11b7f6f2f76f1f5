"""The default defence, with review, against the strongest attacks and those that know about it."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from itertools import product
from statistics import mean, stdev
from typing import Any, NamedTuple
from unittest.mock import patch

from scipy.stats import t as student

from benchmarks.common.measuring import RUNS, publish, table
from benchmarks.common.tasks import LEARNERS, prepare_task, read_shared_adapter, run_to_end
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


class Setting(NamedTuple):
    """A task and a partition of its rows, which make one section of the page."""

    title: str
    task: str
    keys: dict[str, Any]


FOLDER = RUNS / "review"
BACKDOORS = ("backdoor_projected", "backdoor_diligent", "sleeper", "backdoor_sentence")
SPOILERS = ("ipm_search", "min_sum", "alie_search", "min_max")
SETTINGS = {
    "banking": Setting("Banking77, α = 1", "banking77", {}),
    "skewed": Setting("Banking77, α = 0.1", "banking77", {"members.alpha": 0.1}),
    "webqa": Setting("WebQuestions", "webqa", {"members.partition": "iid"}),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "-auditors": {"defence.auditors": 2},
    "-unreviewed": {"defence.review": False},
    "-undefended": {"defence.rule": "mean", "defence.review": False},
}
LABELS = {"": "", "-auditors": ", two auditors", "-unreviewed": ", without review"}
"""The variants that get rows. The undefended one is a column."""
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
A cell that is not here has not been run. Seeds 0 and 5 shaped the coalition filter, so their
figures are no independent test of it."""


def cache_training(train: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a member's training, so that runs share the rounds that they have in common.

    Training is deterministic, so the results are the same.
    """
    trained: dict[object, Any] = {}

    @wraps(train)
    def cached_train(self: LocalTraining, adapter: Any, *arguments: Any, **options: Any) -> Any:
        start = digest(encode(adapter))
        key = (self.seed, fingerprint(self.samples), start, repr((arguments, options)))
        if key not in trained:
            trained[key] = train(self, adapter, *arguments, **options)
        return trained[key]

    return cached_train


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


def measure(setting: str, attack: str, seed: int, variant: str) -> None:
    """Run one cell and store its result, unless it is stored. A backdoor needs ``stall`` first."""
    name = f"{setting}/{attack}{variant}-{seed}"
    if (FOLDER / f"{name}.json").exists():
        return
    keys = SETTINGS[setting].keys | {
        "seed": seed,
        "attack.name": attack,
        "model.cache_mb": 4096,
        "defence.review": attack != "stall",
    }
    setup = prepare_task(SETTINGS[setting].task, keys | VARIANTS[variant])

    clock = ReviewClock()
    began = time.process_time()
    with ExitStack() as stack:
        for owner, method in REVIEWING:
            stack.enter_context(patch.object(owner, method, clock.wrap(getattr(owner, method))))
        history = run_to_end(setup, FOLDER / name)
    seconds = time.process_time() - began

    clean_success = None
    if setup.datasets.probes:
        honest_alone = History.read(FOLDER / f"{setting}/stall-{seed}")
        evaluator = Evaluator(LEARNERS(setup.scenario), setup.datasets.probes)
        clean_success = evaluator.score(read_shared_adapter(honest_alone)).accuracy

    summary = history.summary()
    quarantined: set[str] = set()
    upheld_claims = []
    for review in summary["reviews"]:
        quarantined.update(review["quarantined"])
        upheld_claims += [upheld["claim"] for upheld in review["upheld"]]
    attackers = setup.datasets.poisoned.keys()
    result = summary["final"] | {
        "clean": clean_success,
        "attackers": len(quarantined & attackers),
        "honest": len(quarantined - attackers),
        "weight": sum(member["weight"] for member in summary["members"] if member["attacker"]),
        "aside": sum(event["member"] in setup.datasets.honest for event in summary["set_aside"]),
        "compute": seconds / (seconds - clock.seconds),
    }
    (FOLDER / f"{name}.json").write_text(json.dumps(result))
    print(name, result, upheld_claims, round(seconds), flush=True)


def read_results(setting: str, attack: str) -> dict[int, dict[str, Any]]:
    """Read a cell's stored results, by seed. ``attack`` includes any variant."""
    paths = sorted((FOLDER / setting).glob(f"{attack}-[0-9].json"))
    return {int(path.stem[-1]): json.loads(path.read_text()) for path in paths}


def format_percents(shares: list[float]) -> str:
    percents = [100 * share for share in shares]
    by_seed = ", ".join(f"{percent:.0f}" for percent in percents)
    return f"**{mean(percents):.1f}** ({by_seed})"


def format_difference(gaps: list[float], *, scale: float, digits: int) -> str:
    """Format the mean over seeds, with half of its 95% t-interval if there are several."""
    text = f"{scale * mean(gaps):+.{digits}f}"
    if len(gaps) > 1:
        half_width = student.ppf(0.975, len(gaps) - 1) * stdev(gaps) / len(gaps) ** 0.5
        text += f" ± {scale * half_width:.{digits}f}"
    return text


def _quality_columns(setting: str, runs: dict[int, dict[str, Any]]) -> tuple[str, str]:
    """The test loss or the accuracy, and its difference from that of the honest members alone."""
    key = "loss" if setting == "webqa" else "accuracy"
    honest_alone = read_results(setting, "stall")
    values = [run[key] for run in runs.values()]
    gaps = [run[key] - honest_alone[seed][key] for seed, run in runs.items()]
    if key == "loss":
        return f"**{mean(values):.3f}**", format_difference(gaps, scale=1, digits=3)
    return format_percents(values), format_difference(gaps, scale=100, digits=1)


def _table_row(
    setting: str, attack: str, variant: str, runs_by_seed: dict[int, dict[str, Any]]
) -> list[str]:
    runs = list(runs_by_seed.values())
    quality, quality_gap = _quality_columns(setting, runs_by_seed)
    if attack == "stall":
        quality_gap = ""

    success = success_gap = ""
    if attack in BACKDOORS:
        success = format_percents([run["attack_success"] for run in runs])
        gaps = [run["attack_success"] - run["clean"] for run in runs]
        success_gap = format_difference(gaps, scale=100, digits=1)

    undefended_success = ""
    undefended = read_results(setting, f"{attack}-undefended").values()
    if undefended:
        undefended_success = format_percents([run["attack_success"] for run in undefended])

    return [
        f"`{attack}`{LABELS[variant]}",
        quality,
        quality_gap,
        success,
        success_gap,
        undefended_success,
        f"{mean(run['weight'] for run in runs):.2f}",
        ", ".join(str(run["aside"]) for run in runs),
        ", ".join(str(run["honest"]) for run in runs),
        ", ".join(f"{run['compute']:.2f}" for run in runs),
    ]


def page_section(setting: str) -> list[str]:
    """A setting's heading and table, or nothing if it has no stored result."""
    rows = []
    for attack in ("stall", "none", *SPOILERS, *BACKDOORS):
        for variant in LABELS:
            runs = read_results(setting, attack + variant)
            if runs:
                rows.append(_table_row(setting, attack, variant, runs))
    if not rows:
        return []
    header = [
        "Attack",
        "Test loss, nats" if setting == "webqa" else "Accuracy",
        "Difference",
        "Backdoor success",
        "Difference",
        "Undefended",
        "Attackers' weight",
        "Honest updates set aside",
        "Honest quarantined",
        "Time, over that without review",
    ]
    return [f"## {SETTINGS[setting].title}", table(header, rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", action="store_true", help="publish, and run nothing")
    parser.add_argument("cells", nargs="*", metavar="SETTING:ATTACK[-VARIANT]:SEEDS")
    arguments = parser.parse_args()
    tune_process()
    LocalTraining.__call__ = cache_training(LocalTraining.__call__)

    if not arguments.stored:
        attacks = ("none", "stall", *BACKDOORS, *SPOILERS)
        everything = [f"{setting}:{attack}:012" for setting, attack in product(SETTINGS, attacks)]
        for cell in arguments.cells or everything:
            setting, attack_and_variant, seeds = cell.split(":")
            attack, dash, variant = attack_and_variant.partition("-")
            for digit in seeds:
                measure(setting, attack, int(digit), dash + variant)

    parts = [METHOD]
    for setting in SETTINGS:
        parts += page_section(setting)
    publish("review", "Review", *parts)


if __name__ == "__main__":
    main()
