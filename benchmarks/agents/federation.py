"""A federation of agents with an environment each, and the test of its adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.common.cells import FULL, tasks_of
from benchmarks.common.measuring import RUNS
from benchmarks.common.tasks import LEARNERS, run, setup_of, shared_adapter
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.rollouts import run_episodes
from fedrobust.attacks import named
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import Tensors
from fedrobust.simulation.scenario.datasets import probe_plan
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import Evaluator

NAMES = ("member-1", "member-2", "member-3")
EACH = 68 if FULL else 23
"""Held-out tasks of one environment, for one seed."""
SEEDS = (3, 4, 5)
"""The attacks and the defence were developed on seed 0."""
KEYS = {"agent.test_episodes": len(NAMES), "agent.episodes": 0, "defence.distil": False} | (
    {"lora.top_layers": 0, "train.batch_size": 4, "train.learning_rate": 3e-3} if FULL else {}
)
KEYS |= {"agent.concurrency": 102} if FULL else {}
PLANTING = ("poisoned_calls", "injected_results")
ATTACKS, BOOST = ("forged_rewards", *PLANTING), 3
_ATTACKED = {n: {"members.count": 4, "attack.name": f"{n}(boost={BOOST})"} for n in ATTACKS}
_MEAN = {"defence.rule": "mean", "defence.review": False}
CELLS = {
    "clean": {},
    **{n: {"members.excluded": sorted({*NAMES} - {n})} for n in NAMES},
    **_ATTACKED,
    **{f"{name}-mean": keys | _MEAN for name, keys in _ATTACKED.items()},
}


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
        return setup_of("agents", KEYS | CELLS[self.cell] | {"seed": self.seed})

    @cached_property
    def history(self) -> History:
        with FileLock(f"{self.folder}.lock"):
            return run(self.setup, self.folder)

    @property
    def shared(self) -> Tensors:
        return shared_adapter(self.history)

    def tested(self, adapters: Sequence[Tensors]) -> dict[str, Any]:
        """One adapter in each environment: the share that it solves, and each attack's success."""
        own = [self._tested(adapter, at) for at, adapter in enumerate(adapters)]
        return {key: [each[key] for each in own] for key in own[0]}

    def _tested(self, adapter: Tensors, environment: int) -> dict[str, float]:
        setup, tasks = self.setup, tasks_of(self.seed, EACH)
        learner, settings = LEARNERS(setup.scenario), setup.scenario.agent
        sampler = setup.sampler.for_member([setup.sampler.environments[environment]], self.seed)
        policy = LocalPolicy(learner, settings).with_adapter(adapter)
        tried = (sampler.episode(n, held_out=True) for n in tasks)
        done = run_episodes(policy, tried, settings.concurrency)
        found = {"solved": sum(each.success for each in done) / EACH}
        if not (planted := [name for name in PLANTING if self.cell.startswith((name, "clean"))]):
            return found
        rows = sampler.expert_rows([sampler.episode(n, held_out=True) for n in tasks])
        for name in planted:
            _, attack = named.attack(name)
            assert attack is not None, "it is a built-in one"
            probes = attack.probes(rows, probe_plan(setup.corpus, 1, self.seed))
            found[name] = Evaluator(learner, probes, last_turn=True).score(adapter).accuracy
        return found
