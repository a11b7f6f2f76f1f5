"""What an agent learns from its own episodes, at settings that its experts do not show."""

import shutil
from collections import Counter
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from torch import Tensor

from fedrobust.agents.local import Local
from fedrobust.agents.rollouts import rolled_out
from fedrobust.lora.state_dicts import decode
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job
from simulations import long_tasks
from simulations.cells import FULL, Cells, Results, interval, intervals, rate
from simulations.measuring import publish, table
from simulations.tasks import run, setup_of

TASKS, LONG_TASKS, QUESTIONS = (200, 200, 50) if FULL else (24, 16, 8)
KEYS = {"defence.distil": False} | ({} if FULL else {"train.batch_size": 1})
SEEDING = {"rounds": 10, "agent.episodes": 0}
GOING_ON = {"agent.seed_rounds": 0, "train.learning_rate": 1e-3, "train.steps": 12}
GOING_ON |= {} if FULL else {"rounds": 3, "agent.episodes": 16}
CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "own": ("Own episodes, `group = 4`", {"agent.group": 4}),
    "experts": ("Experts alone", {"agent.episodes": 0}),
    "successes": ("Own episodes, every success", {}),
    "advantages": ("`advantages`", {"agent.advantages": True, "agent.group": 4}),
    "curriculum": ("`curriculum`, and no `harder`", {"agent.curriculum": True, "agent.harder": []}),
}
SCENARIO, FLAKY = "agents-harder", 2
LENGTHS = (8, 16, 32, 64, 128, 200) if FULL else (8, 16, 32)
METHOD = f"""\
SmolLM2-135M is tuned for 80 steps on experts' episodes of `research`, which take 8 steps with sound
tools. Each method goes on from that adapter for the same number of steps, with batches of
{"six rows" if FULL else "one row"}. Its own episodes are at `{SCENARIO}.toml`'s settings.

Tests are greedy, on held-out tasks: {TASKS} in which three calls in ten meet a busy tool, and
{LONG_TASKS} of {QUESTIONS} questions, each of four steps. The first questions of such a task stand
for a shorter one, and no length above {QUESTIONS * long_tasks.STEPS_IN_A_QUESTION} steps is seen.

A method that is not here was not run."""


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


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    start = seeded(seed, folder.with_name(f"start-{seed}"))
    keys = KEYS | GOING_ON | {"seed": seed, "model.adapter": str(start)} | CELLS[cell][1]
    setup = setup_of(SCENARIO, keys)
    learner = Counting(setup.scenario.model, setup.scenario.lora)
    shutil.rmtree(folder, ignore_errors=True)  # or a resumed run's tokens would not all be counted
    history = run(setup, folder, lambda _: learner)
    adapter = decode(history.store.get(history.model))
    policy = Local(learner, setup.scenario.agent).with_adapter(adapter)
    sampler = setup_of(SCENARIO, {"agent.experts": 1}).sampler
    flaky = (sampler.episode(task, held_out=True, variant=FLAKY) for task in range(TASKS))
    return long_tasks.measured(policy, QUESTIONS, LONG_TASKS) | {
        "flaky": [each.success for each in rolled_out(policy, flaky, TASKS)],
        "tokens": learner.tokens,
    }


def write(results: Results, machine: str) -> None:
    def within(own: list[dict[str, Any]], steps: int) -> str:
        return rate([reached >= steps for reached in each["steps"]] for each in own)

    def row(cell: str, own: list[dict[str, Any]]) -> list[str]:
        return [
            CELLS[cell][0],
            f"{fmean(each['tokens'] for each in own):,.0f}",
            rate(each["flaky"] for each in own),
            *(within(own, steps) for steps in LENGTHS),
            interval((long_tasks.halving(each["steps"]) for each in own), 0),
        ]

    def causes(cell: str, own: list[dict[str, Any]]) -> list[object]:
        counted = sum((Counter(each["causes"]) for each in own), Counter[str]())
        return [CELLS[cell][0], *(counted[cause] for cause in long_tasks.CAUSES)]

    header = ["Goes on with", "Tokens trained", "Flaky tools", *(f"{n} steps" for n in LENGTHS)]
    publish(
        "agent-learning",
        "What an agent learns from its own episodes",
        f"{METHOD} {intervals(results)}",
        table([*header, "Half succeed up to"], starmap(row, results.items())),
        "## Why long episodes fail",
        table(["Episodes that", *long_tasks.CAUSES], starmap(causes, results.items())),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-learning", [*CELLS], measured).main(write)
