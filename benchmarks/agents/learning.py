"""What an agent learns from its own episodes, at settings that its experts do not show."""

import shutil
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from torch import Tensor

from benchmarks.agents import long_tasks
from benchmarks.common.cells import FULL, Cells, Results, intervals, rate, tasks_of
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import run, setup_of, shared_adapter
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.store import TrajectoryStore
from fedrobust.agents.worker import TRAJECTORIES_FOLDER
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job

SCENARIO, ROUNDS, TASKS = "agents-harder", 3, 200 if FULL else 68
SEEDS = (3, 4, 5)
"""The method and its settings were chosen on seeds 0 to 2."""
KEYS = {"defence.distil": False} | ({} if FULL else {"train.batch_size": 1})
SEEDING = {"rounds": 10, "agent.episodes": 0}
GOING_ON = {
    "rounds": ROUNDS,
    "agent.seed_rounds": 0,
    "agent.episodes": 48 if FULL else 16,
    "agent.max_staleness": 2,
    "agent.max_steps": 24,
    "train.steps": 20,
    "train.accumulation": 2,
    "train.learning_rate": 1e-3,
    "train.beta1": 0.5,
}
CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "own": ("**Own episodes**, by the default method", {}),
    "experts": ("Experts alone", {"agent.episodes": 0}),
    "plain": ("Own episodes, `retries = 0`", {"agent.retries": 0}),
    "advantages": ("`advantages`, `group = 4`", {"agent.advantages": True, "agent.group": 4}),
    "curriculum": (
        "`curriculum`, and no `harder`",
        {"agent.curriculum": True, "agent.harder": []},
    ),
}
METHOD = f"""\
SmolLM2-135M is tuned for 80 steps on experts' episodes of `research`, which take 8 steps with
sound tools. Each method goes on from that adapter for 60 steps of {12 if FULL else 2} rows, at
a rate of 0.001 and with `train.beta1 = 0.5`. Its own episodes are at `{SCENARIO}.toml`'s
settings, and their cost is not counted.

Each seed has a new adapter and {TASKS} held-out tasks of its own, in which three calls in ten
meet a busy tool. Tests are greedy, and hide no error. The last column is the share of its own
episodes that it solved, with any errors hidden. A row with one seed has the first."""


class Counting(Learner):
    """It counts the tokens that it is given to train on."""

    tokens = 0

    def train_all(self, jobs: Sequence[Job], settings: TrainSettings) -> list[dict[str, Tensor]]:
        self.tokens += sum(len(row.ids) for job in jobs for batch in job.batches for row in batch)
        return super().train_all(jobs, settings)


def seeded(seed: int, folder: Path) -> Path:
    """The adapter from which every method starts."""
    with FileLock(f"{folder}.lock"):
        run(setup_of(SCENARIO, KEYS | SEEDING | {"seed": seed}), folder)
    return folder / "adapter"


def gone_on(method: dict[str, Any], seed: int, folder: Path) -> tuple[LocalPolicy, Counting]:
    """The agent after that method, and its model, which counts only what this call has trained."""
    start = seeded(seed, folder.with_name(f"start-{seed}"))
    keys = KEYS | GOING_ON | {"seed": seed, "model.adapter": str(start)} | method
    scenario = (setup := setup_of(SCENARIO, keys)).scenario
    learner = Counting(scenario.model, scenario.lora)
    with FileLock(f"{folder}.lock"):
        history = run(setup, folder, lambda _: learner)
    return LocalPolicy(learner, scenario.agent).with_adapter(shared_adapter(history)), learner


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)  # or a resumed run's tokens would not all be counted
    policy, learner = gone_on(CELLS[cell][1], seed, folder)
    store = TrajectoryStore(folder / TRAJECTORIES_FOLDER / "1")
    own = [store.success_rate(version) for version in range(ROUNDS)]
    tested = long_tasks.measured(policy, 2, 0.3, tasks_of(seed, TASKS))
    return tested | {"tokens": learner.tokens, "own": own}


def write(results: Results, machine: str) -> None:
    def row(cell: str, own: list[dict[str, Any]]) -> list[object]:
        tokens = f"{fmean(each['tokens'] for each in own):,.0f}"
        solved = [long_tasks.solved(each["steps"], 8) for each in own]
        each_seed = ", ".join(f"{fmean(each):.2f}" for each in solved)
        rounds = zip(*(each["own"] for each in own), strict=True)
        tried = ", ".join(f"{fmean(rates):.2f}" for rates in rounds if None not in rates)
        return [CELLS[cell][0], tokens, rate(solved), each_seed, tried]

    header = ["Goes on with", "Tokens trained", "Solved", "By seed", "Own episodes, by round"]
    publish(
        "agent-learning",
        "What an agent learns from its own episodes",
        f"{METHOD} {intervals(results)}",
        table(header, starmap(row, results.items())),
        "## Why episodes fail",
        long_tasks.causes_table({CELLS[cell][0]: own for cell, own in results.items()}),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-learning", [*CELLS], measured, SEEDS).main(write)
