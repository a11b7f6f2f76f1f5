"""Every simulated member, on one shared base model."""

from collections.abc import Sequence
from functools import partial

from fedrobust import seeds
from fedrobust.adapters.keys import factor_pairs
from fedrobust.adapters.payload import Tensors
from fedrobust.data.samples import Sample
from fedrobust.federation.member import Member, Memory, Task
from fedrobust.membership.keys import Signer
from fedrobust.simulation.cast import Cast
from fedrobust.simulation.scenario import Scenario
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining


def member_key(seed: int, name: str, node: int = 0) -> Signer:
    return Signer.for_simulation(seed, f"member {name}" + f" node {node}" * bool(node))


class Crew:
    def __init__(self, scenario: Scenario, cast: Cast, learner: Learner) -> None:
        self.learner, self._scenario = learner, scenario
        adapter = learner.initial(scenario.seed)
        self.frozen = {k: adapter.pop(k) for k in factor_pairs(adapter) if scenario.lora.freeze_a}
        self.initial = adapter
        place = {name: number for number, name in enumerate(cast.rows)}
        self.clean = {name: self._training(rows, place[name]) for name, rows in cast.rows.items()}
        self.poisoned = {n: self._training(rows, place[n]) for n, rows in cast.poisoned.items()}
        self.root = self._training(cast.root, -1)
        self.members = {
            name: Member(
                name,
                member_key(scenario.seed, name),
                partial(_train, training),
                scenario.lora.scale,
                scenario.train.momentum,
            )
            for name, training in self.clean.items()
        }

    def respond(self, name: str, task: Task, memory: Memory | None) -> bytes:
        """What an honest member sends."""
        return self.members[name].answer(task, memory)

    def _training(self, rows: Sequence[Sample], place: int) -> LocalTraining:
        scenario = self._scenario
        seed = seeds.derive(scenario.seed, "member", place)
        return LocalTraining(self.learner, rows, scenario.train, scenario.rounds, seed, self.frozen)


def _train(training: LocalTraining, task: Task) -> Tensors:
    return training(task.start, task.turn, stage=task.stage)
