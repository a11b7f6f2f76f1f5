"""Asynchronous beside synchronous training on the virtual clock, with speeds spread ten times."""

from contextlib import closing
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.measuring import SCENARIOS, publish, table
from fedrobust.cli.process import tune_process
from fedrobust.ledger.history import History
from fedrobust.progress import silent
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare

SEEDS = (0, 1, 2)
TARGET = 0.8
JOB = {
    "defence.rule": "caf",
    "members.spread": 10.0,
    "defence.review": False,
    "evaluation.samples": 0,
}
SIZES = {
    "n = 10, f = 3": {"defence.f": 3, "attack.count": 3},
    "n = 100, f = 5": {
        "members.count": 100,
        "defence.f": 5,
        "attack.count": 5,
        "data.train_rows": 1300,
    },
}
CASES = {
    "no attack": {},
    "`ipm` by the fastest": {"attack.name": "ipm", "attack.fastest": True},
}

METHOD = f"""\
The job is `small.toml` with the default rule and schedule. The members' times for a task are spread
evenly on a log scale from one minute to ten. Each mode has the same number of updates. Accuracy is
measured after every round's worth of them, and the time is that of the first measure at
{TARGET:.0%} or more. Figures are means over {len(SEEDS)} seeds."""


def run(keys: dict[str, Any], learners: LearnerCache) -> History:
    setup = prepare(load_scenario(SCENARIOS / "small.toml", JOB | keys))
    with (
        TemporaryDirectory() as folder,
        closing(RunFolder(setup, Path(folder), silent, learners)) as opened,
    ):
        return opened.finish(setup.rule)


def figures(keys: dict[str, Any], learners: LearnerCache) -> tuple[float | None, float]:
    """Virtual minutes to the target, or None if a seed never got there, and the final accuracy."""
    minutes, finals = [], []
    for history in (run(keys | {"seed": seed}, learners) for seed in SEEDS):
        measured = [(r.seconds / 60, r.metrics.accuracy) for r in history.rounds if r.metrics]
        minutes.append(next((time for time, own in measured if own >= TARGET), None))
        finals.append(100 * measured[-1][1])
        print(keys, [(round(time, 1), own) for time, own in measured], flush=True)
    return None if None in minutes else fmean(minutes), fmean(finals)


def main() -> None:
    tune_process()
    learners, rows = LearnerCache(), []
    for size, crowd in SIZES.items():
        for case, attack in CASES.items():
            (slow, synchronous), (fast, asynchronous) = (
                figures(crowd | attack | {"schedule.mode": mode}, learners)
                for mode in ("sync", "async")
            )
            times = [slow or "never", fast or "never", slow and fast and slow / fast]
            rows.append([f"{size}, {case}", *times, synchronous, asynchronous])
    header = ["", "Minutes, sync", "Minutes, async", "× faster", "Final, sync", "Final, async"]
    publish("async-speed", "Asynchronous beside synchronous", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
