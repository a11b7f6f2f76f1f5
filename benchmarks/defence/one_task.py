"""The default defence where members share one task: Banking77 at α = 1."""

import argparse
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.common.measuring import publish, table
from fedrobust.cli.process import tune_process


class Case(NamedTuple):
    """A row of the table."""

    label: str
    figure: str
    """The final metric that the row shows."""
    keys: dict[str, Any]


RULE_ALONE: dict[str, Any] = {"defence.review": False}
CASES = {
    "none": Case("No attack: accuracy", "accuracy", RULE_ALONE),
    "ipm": Case("`ipm`: accuracy", "accuracy", RULE_ALONE | {"attack.name": "ipm"}),
    "backdoor": Case(
        "`backdoor`: its success",
        "attack_success",
        RULE_ALONE | {"attack.name": "backdoor"},
    ),
    "diligent": Case(
        "`backdoor_diligent`, with review: its success",
        "attack_success",
        {"attack.name": "backdoor_diligent"},
    ),
    "gossip": Case(
        "Gossip under `ipm`: the worst honest peer's accuracy",
        "accuracy",
        RULE_ALONE | {"attack.name": "ipm", "schedule.mode": "gossip"},
    ),
}
DEFENCES: dict[str, dict[str, Any]] = {
    "mean": {"defence.rule": "mean", "defence.review": False, "gossip.similarity": False},
    "auto": {"defence.rule": "auto"},
}

METHOD = """\
The scenario is `banking77.toml`, with default settings. Three of ten members attack, and review is
off unless the row names it. Each figure is in per cent, on the 400 test rows of the ten intents. It
is the mean over {seeds} seed(s), with each in brackets."""


def format_cell(percents: list[float]) -> str:
    by_seed = ", ".join(f"{percent:.0f}" for percent in percents)
    return f"**{fmean(percents):.1f}** ({by_seed})"


def main(seeds: int) -> None:
    from benchmarks.common.measuring import RUNS
    from benchmarks.common.tasks import prepare_task, run_to_end

    percents: dict[tuple[str, str], list[float]] = {}
    for seed in range(seeds):  # outermost, since one seed's runs share the frozen layers' output
        for name, case in CASES.items():
            for rule, defence in DEFENCES.items():
                setup = prepare_task("banking77", case.keys | defence | {"seed": seed})
                history = run_to_end(setup, RUNS / f"one-task/{name}-{rule}-{seed}")
                final = history.summary()["final"]
                percents.setdefault((name, rule), []).append(100 * final[case.figure])
                print(name, rule, seed, final, flush=True)

    rows = []
    for name, case in CASES.items():
        cells = [format_cell(percents[name, rule]) for rule in DEFENCES]
        rows.append([case.label, *cells])
    header = ["", "`mean`", "`auto`, the default"]
    publish("one-task", "One shared task", METHOD.format(seeds=seeds), table(header, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    tune_process()
    main(parser.parse_args().seeds)
