"""A federation of agents with an environment each, and the test of its adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.common.cells import ON_GPU, held_out_tasks
from benchmarks.common.measuring import RUNS
from benchmarks.common.tasks import LEARNERS, prepare_task, read_shared_adapter, run_to_end
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.rollouts import run_episodes
from fedrobust.attacks import named
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import Tensors
from fedrobust.simulation.scenario.datasets import probe_plan
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import Evaluator

NAMES = ("member-1", "member-2", "member-3")
TASKS_PER_ENVIRONMENT = 68 if ON_GPU else 23
"""Held-out tasks of one environment, for one seed."""
SEEDS = (3, 4, 5)
"""The attacks and the defence were developed on seed 0."""

KEYS: dict[str, Any] = {
    "agent.test_episodes": len(NAMES),
    "agent.episodes": 0,
    "defence.distil": False,
}
if ON_GPU:
    KEYS |= {
        "lora.top_layers": 0,
        "train.batch_size": 4,
        "train.learning_rate": 3e-3,
        "agent.concurrency": 102,
    }

PLANTING = ("poisoned_calls", "injected_results")
"""The attacks that plant a tool call."""
ATTACKS = ("forged_rewards", *PLANTING)
BOOST = 3
_ATTACKED = {
    attack: {"members.count": 4, "attack.name": f"{attack}(boost={BOOST})"} for attack in ATTACKS
}
_MEAN = {"defence.rule": "mean", "defence.review": False}
CELLS: dict[str, dict[str, Any]] = {
    "clean": {},
    **{name: {"members.excluded": sorted(set(NAMES) - {name})} for name in NAMES},
    **_ATTACKED,
    **{f"{attack}-mean": keys | _MEAN for attack, keys in _ATTACKED.items()},
}
"""The settings of each run: clean, each member alone, and each attack with and without defence."""


@dataclass(frozen=True)
class Federation:
    """One of ``CELLS``. It is trained once, for all the benchmarks that need it."""

    cell: str
    seed: int

    @property
    def folder(self) -> Path:
        return RUNS / "agent-federations" / f"{self.cell}-{self.seed}"

    @cached_property
    def setup(self) -> Setup:
        return prepare_task("agents", KEYS | CELLS[self.cell] | {"seed": self.seed})

    @cached_property
    def history(self) -> History:
        """The finished run. Reading this trains the federation, unless that has been done."""
        with FileLock(f"{self.folder}.lock"):
            return run_to_end(self.setup, self.folder)

    @property
    def shared_adapter(self) -> Tensors:
        return read_shared_adapter(self.history)

    def test(self, adapters: Sequence[Tensors]) -> dict[str, Any]:
        """Test the first adapter in the first environment, and so on.

        Returns the share that was ``solved`` and each attack's success, as lists by environment.
        """
        figures: dict[str, list[float]] = {}
        for environment, adapter in enumerate(adapters):
            for key, value in self._test_in_environment(adapter, environment).items():
                figures.setdefault(key, []).append(value)
        return figures

    def _test_in_environment(self, adapter: Tensors, environment: int) -> dict[str, float]:
        setup = self.setup
        settings = setup.scenario.agent
        tasks = held_out_tasks(self.seed, TASKS_PER_ENVIRONMENT)
        learner = LEARNERS(setup.scenario)
        sampler = setup.sampler.for_member([setup.sampler.environments[environment]], self.seed)
        policy = LocalPolicy(learner, settings).with_adapter(adapter)
        episodes = (sampler.episode(task, held_out=True) for task in tasks)
        trajectories = run_episodes(policy, episodes, settings.concurrency)
        solved = sum(trajectory.success for trajectory in trajectories)
        figures = {"solved": solved / TASKS_PER_ENVIRONMENT}

        # A clean run is probed for every planted call, and an attacked run for its attacker's.
        attacks = [name for name in PLANTING if self.cell.startswith((name, "clean"))]
        if not attacks:
            return figures
        rows = sampler.expert_rows([sampler.episode(task, held_out=True) for task in tasks])
        for name in attacks:
            _, attack = named.attack(name)
            assert attack is not None, "it is a built-in one"
            probes = attack.probes(rows, probe_plan(setup.corpus, 1, self.seed))
            figures[name] = Evaluator(learner, probes, last_turn=True).score(adapter).accuracy
        return figures
