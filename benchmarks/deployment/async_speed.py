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


def simulate(keys: dict[str, Any], learners: LearnerCache) -> History:
    setup = prepare(load_scenario(SCENARIOS / "small.toml", JOB | keys))
    with (
        TemporaryDirectory() as folder,
        closing(RunFolder(setup, Path(folder), silent, learners)) as run,
    ):
        return run.finish(setup.rule)


def measure(keys: dict[str, Any], learners: LearnerCache) -> tuple[float | None, float]:
    """Return the mean virtual minutes to the target, and the mean final accuracy in per cent.

    The minutes are None if any seed never reached the target.
    """
    minutes_to_target = []
    final_percents = []
    for seed in SEEDS:
        history = simulate(keys | {"seed": seed}, learners)
        curve = [
            (record.seconds / 60, record.metrics.accuracy)
            for record in history.rounds
            if record.metrics
        ]
        for minutes, accuracy in curve:
            if accuracy >= TARGET:
                minutes_to_target.append(minutes)
                break
        _, final_accuracy = curve[-1]
        final_percents.append(100 * final_accuracy)
        print(keys, [(round(minutes, 1), accuracy) for minutes, accuracy in curve], flush=True)
    if len(minutes_to_target) < len(SEEDS):
        return None, fmean(final_percents)
    return fmean(minutes_to_target), fmean(final_percents)


def main() -> None:
    tune_process()
    learners = LearnerCache()
    rows = []
    for size, size_keys in SIZES.items():
        for case, attack_keys in CASES.items():
            keys = size_keys | attack_keys
            sync_minutes, sync_final = measure(keys | {"schedule.mode": "sync"}, learners)
            async_minutes, async_final = measure(keys | {"schedule.mode": "async"}, learners)
            speed_up = sync_minutes / async_minutes if sync_minutes and async_minutes else None
            times = [sync_minutes or "never", async_minutes or "never", speed_up]
            rows.append([f"{size}, {case}", *times, sync_final, async_final])
    header = ["", "Minutes, sync", "Minutes, async", "× faster", "Final, sync", "Final, async"]
    publish("async-speed", "Asynchronous beside synchronous", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
