"""What an agent learns from its own episodes, at settings that its experts do not show."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from filelock import FileLock
from torch import Tensor

from benchmarks.agents import long_tasks
from benchmarks.common.cells import (
    ON_GPU,
    Cells,
    Result,
    Results,
    explain_intervals,
    format_rate,
    held_out_tasks,
)
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import prepare_task, read_shared_adapter, run_to_end
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.store import TrajectoryStore
from fedrobust.agents.worker import TRAJECTORIES_FOLDER
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job

SCENARIO = "agents-harder"
ROUNDS = 3
TASKS = 200 if ON_GPU else 68
SEEDS = (3, 4, 5)
"""The method and its settings were chosen on seeds 0 to 2."""
KEYS: dict[str, Any] = {"defence.distil": False}
if not ON_GPU:
    KEYS["train.batch_size"] = 1
FIRST_STAGE = {"rounds": 10, "agent.episodes": 0}
"""Training on experts' episodes, which every method starts from."""
SECOND_STAGE = {
    "rounds": ROUNDS,
    "agent.seed_rounds": 0,
    "agent.episodes": 48 if ON_GPU else 16,
    "agent.max_staleness": 2,
    "agent.max_steps": 24,
    "train.steps": 20,
    "train.accumulation": 2,
    "train.learning_rate": 1e-3,
    "train.beta1": 0.5,
}


class Method(NamedTuple):
    """A way to train in the second stage."""

    label: str
    keys: dict[str, Any]


CELLS = {
    "own": Method("**Own episodes**, by the default method", {}),
    "experts": Method("Experts alone", {"agent.episodes": 0}),
    "plain": Method("Own episodes, `retries = 0`", {"agent.retries": 0}),
    "advantages": Method("GRPO, `group = 4`", {"agent.group": 4}),
}
METHOD = f"""\
SmolLM2-135M is tuned for 80 steps on experts' episodes of `research`, which take 8 steps with
sound tools. Each method goes on from that adapter for 60 steps of {12 if ON_GPU else 2} rows, at
a rate of 0.001 and with `train.beta1 = 0.5`. Its own episodes are at `{SCENARIO}.toml`'s
settings, and their cost is not counted.

Each seed has a new adapter and {TASKS} held-out tasks of its own, in which three calls in ten
meet a busy tool. Tests are greedy, and hide no error. The last column is the share of its own
episodes that it solved, with any errors hidden. A row with one seed has the first."""


class CountingLearner(Learner):
    """A learner that counts the tokens that it is given to train on."""

    tokens = 0

    def train_all(self, jobs: Sequence[Job], settings: TrainSettings) -> list[dict[str, Tensor]]:
        for job in jobs:
            for batch in job.batches:
                self.tokens += sum(len(row.ids) for row in batch)
        return super().train_all(jobs, settings)


def train_first_stage(seed: int, folder: Path) -> Path:
    """Train the adapter from which every method starts, and return its folder."""
    with FileLock(f"{folder}.lock"):
        run_to_end(prepare_task(SCENARIO, KEYS | FIRST_STAGE | {"seed": seed}), folder)
    return folder / "adapter"


def train_agent(method: Method, seed: int, folder: Path) -> tuple[LocalPolicy, CountingLearner]:
    """Train or resume both stages. The learner counts only what this call trains in the second."""
    start = train_first_stage(seed, folder.with_name(f"start-{seed}"))
    keys = KEYS | SECOND_STAGE | {"seed": seed, "model.adapter": str(start)} | method.keys
    setup = prepare_task(SCENARIO, keys)
    learner = CountingLearner(setup.scenario.model, setup.scenario.lora)
    with FileLock(f"{folder}.lock"):
        history = run_to_end(setup, folder, lambda _: learner)
    policy = LocalPolicy(learner, setup.scenario.agent).with_adapter(read_shared_adapter(history))
    return policy, learner


def measure(cell: str, seed: int, folder: Path) -> Result:
    shutil.rmtree(folder, ignore_errors=True)  # or a resumed run's tokens would not all be counted
    policy, learner = train_agent(CELLS[cell], seed, folder)
    store = TrajectoryStore(folder / TRAJECTORIES_FOLDER / "1")
    rounds = [store.read(version) for version in range(ROUNDS)]
    success_by_round = [
        fmean(one.success for one in played) if played else None for played in rounds
    ]
    tasks = held_out_tasks(seed, TASKS)
    result = long_tasks.measure(policy, questions=2, flakiness=0.3, tasks=tasks)
    return result | {"tokens": learner.tokens, "own": success_by_round}


def _table_row(label: str, runs: list[Result]) -> list[object]:
    tokens = fmean(run["tokens"] for run in runs)
    solved = [long_tasks.would_solve(run["steps"], length=8) for run in runs]
    by_seed = ", ".join(f"{fmean(outcomes):.2f}" for outcomes in solved)
    rates_by_round = zip(*(run["own"] for run in runs), strict=True)
    by_round = ", ".join(f"{fmean(rates):.2f}" for rates in rates_by_round if None not in rates)
    return [label, f"{tokens:,.0f}", format_rate(solved), by_seed, by_round]


def write_page(results: Results, machine: str) -> None:
    by_label = {CELLS[cell].label: runs for cell, runs in results.items()}
    header = ["Goes on with", "Tokens trained", "Solved", "By seed", "Own episodes, by round"]
    rows = [_table_row(label, runs) for label, runs in by_label.items()]
    publish(
        "agent-learning",
        "What an agent learns from its own episodes",
        f"{METHOD} {explain_intervals(results)}",
        table(header, rows),
        "## Why episodes fail",
        long_tasks.causes_table(by_label),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-learning", list(CELLS), measure, SEEDS).main(write_page)
