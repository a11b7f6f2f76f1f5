"""What agents learn from their own episodes, beside experts alone and beside each member alone."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partialmethod
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from torch import Tensor

from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import CONTEXTS, Local, examined
from fedrobust.lora.state_dicts import decode
from fedrobust.simulation.scenario.corpus import task_sampler
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job
from simulations import long_tasks
from simulations.cells import Cells, Results, interval
from simulations.measuring import HERE, publish, table
from simulations.tasks import run, setup_of

TASKS = 300
NAMES = ("member-1", "member-2", "member-3")
SETTINGS = ("As the experts'", "3 parts", "6 parts", "Flaky tools", "Difficulty 2")
CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "own": ("**Own episodes, as by default**", {}),
    "experts": ("Experts alone", {"agent.episodes": 0}),
    "recut": ("Experts alone, learnt under four cuts", {"agent.episodes": 0}),
    "successes": ("Every success (`group = 1`)", {"agent.group": 1}),
    "advantages": ("`advantages`", {"agent.advantages": True}),
    "curriculum": ("`curriculum`, in place of `harder`", {"agent.curriculum": True}),
    **{name: (f"{name} alone", {"members.excluded": sorted({*NAMES} - {name})}) for name in NAMES},
}
_AT_LENGTH = ("own", "experts", "recut", "successes")


class Counting(Learner):
    """It counts the tokens that it is given to train on."""

    tokens = 0

    def train_all(self, jobs: Sequence[Job], settings: TrainSettings) -> list[dict[str, Tensor]]:
        self.tokens += sum(len(row.ids) for job in jobs for batch in job.batches for row in batch)
        return super().train_all(jobs, settings)


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    keys = {"seed": seed, "defence.distil": False} | CELLS[cell][1]
    keys |= {"agent.harder": []} if cell == "curriculum" else {}
    recut = partialmethod(TaskSampler.rows, shares=CONTEXTS)
    with patch.object(TaskSampler, "rows", recut) if cell == "recut" else nullcontext():
        setup = setup_of("agents-gpu", keys)
    learner, agent = Counting(setup.scenario.model, setup.scenario.lora), setup.scenario.agent
    shutil.rmtree(folder, ignore_errors=True)  # or a resumed run's tokens would not all be counted
    history = run(setup, folder, lambda _: learner)
    adapter, by_setting = decode(history.store.get(history.model)), defaultdict(list)
    tested = task_sampler(load_scenario(HERE / "agents-gpu.toml"))
    for number, each in enumerate(examined(learner, tested, adapter, TASKS)):
        task, environment = divmod(number, len(NAMES))
        by_setting[SETTINGS[task % len(SETTINGS)], environment].append(each.success)
    result = {
        "success": {s: [fmean(by_setting[s, at]) for at in range(len(NAMES))] for s in SETTINGS},
        "tokens": learner.tokens,
        "rollouts": history.summary()["rollouts"],
    }
    if cell in _AT_LENGTH:
        policy = Local(learner, agent).with_adapter(adapter)
        result["long"] = long_tasks.measured(policy, agent.concurrency)
    return result


def write(results: Results, machine: str) -> None:
    publish("agent-learning", "Agents learning together", table([], []), on=machine)


if __name__ == "__main__":
    Cells("agent-learning", [*CELLS], measured).main(write)
