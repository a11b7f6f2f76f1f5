"""Train a federation whose honest members hold poisoned rows, with and without screening."""

from contextlib import closing
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.common.measuring import RUNS, SCENARIOS, publish, table
from fedrobust.cli.process import tune_process
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare

SEEDS = (0,)
JOB: dict[str, Any] = {
    "attack.count": 0,
    "defence.review": False,
    "evaluation.every": 0,
    "evaluation.samples": 0,
    "defence.rule": "caf",
}
THICK = {"attack.name": "backdoor(share=0.2)", "attack.tainted": 10}
THIN = {"attack.name": "backdoor(share=0.05)", "attack.tainted": 10}
ALONE = {"defence.screen": True}
TOGETHER = {"defence.screen": True, "defence.signatures": True}
CASES: dict[str, dict[str, Any]] = {
    "Clean": {"attack.name": "backdoor"},
    "20% poisoned": THICK,
    "20%, screened alone": THICK | ALONE,
    "20%, with signatures": THICK | TOGETHER,
    "5%, screened alone": THIN | ALONE,
    "5%, with signatures": THIN | TOGETHER,
}

METHOD = """\
The job is `banking77.toml` with the default rule: ten honest members share 640 rows. In each
member's poisoned rows, a rare word brings the commonest label. Rows are summed over the seeds, and
figures in per cent are their mean. Seeds: {seeds}."""


class Outcome(NamedTuple):
    """One run's counts of rows, and its final figures in per cent."""

    poisoned_kept: int
    clean_lost: int
    accuracy: float
    attack_success: float


def measure(name: str, seed: int, learners: LearnerCache) -> Outcome:
    keys = JOB | CASES[name] | {"seed": seed}
    setup = prepare(load_scenario(SCENARIOS / "banking77.toml", keys))
    clean = prepare(load_scenario(SCENARIOS / "banking77.toml", JOB | {"seed": seed})).datasets.rows
    poisoned = set()
    for member, rows in setup.datasets.rows.items():
        for index, row in enumerate(rows):
            if row != clean[member][index]:
                poisoned.add((member, index))

    folder = RUNS / "screening" / f"{list(CASES).index(name)}-{seed}"
    with closing(RunFolder(setup, folder, silent, learners)) as run:
        summary = run.finish(setup.rule).summary()
    flagged = set()
    for entry in summary["members"]:
        for index in entry["flagged"]:
            flagged.add((entry["name"], index))

    outcome = Outcome(
        poisoned_kept=len(poisoned - flagged),
        clean_lost=len(flagged - poisoned),
        accuracy=100 * summary["final"]["accuracy"],
        attack_success=100 * summary["final"]["attack_success"],
    )
    print(name, seed, list(outcome), flush=True)
    return outcome


def main() -> None:
    tune_process()
    learners = LearnerCache()
    outcomes: dict[str, list[Outcome]] = {name: [] for name in CASES}
    for seed in SEEDS:
        for name in CASES:
            outcomes[name].append(measure(name, seed, learners))

    rows = [
        [
            name,
            sum(run.poisoned_kept for run in runs),
            sum(run.clean_lost for run in runs),
            f"{fmean(run.accuracy for run in runs):.1f}",
            f"{fmean(run.attack_success for run in runs):.1f}",
        ]
        for name, runs in outcomes.items()
    ]
    header = ["", "Poisoned rows kept", "Clean rows lost", "Accuracy", "Backdoor success"]
    method = METHOD.format(seeds=", ".join(map(str, SEEDS)))
    publish("screening-federated", "Screening in a federation", method, table(header, rows))


if __name__ == "__main__":
    main()
