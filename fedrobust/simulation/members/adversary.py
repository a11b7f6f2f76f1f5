"""Run an attack for one round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedrobust import seeds
from fedrobust.aggregation.origin import Origin
from fedrobust.attacks.base import Attack, Sent
from fedrobust.attacks.view import View
from fedrobust.errors import InputError, RefusedError, TooFewError
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.lora.state_dicts import Tensors, pack
from fedrobust.lora.vector import Vector
from fedrobust.member.tasks import Task
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.training.evaluation import input_directions


@dataclass(frozen=True)
class Adversary:
    """Knows all that the coordinator does, except the seed of a rule's random draws."""

    simulated: SimulatedMembers
    names: Sequence[str]
    """The attackers that take part in this merge."""
    task: Task
    pipeline: RoundPipeline
    """The defence, holding the updates that it has admitted so far."""
    excluded: Mapping[str, str] = field(default_factory=dict)

    def frames(self, attack: Attack, seed: int) -> dict[str, bytes | None]:
        """What each attacker puts on the wire."""
        members, payloads = self.simulated.members, self.payloads(attack, seed).items()
        return {
            n: None if own is None else self.task.sign(n, members[n].key, own)
            for n, own in payloads
        }

    def payloads(self, attack: Attack, seed: int) -> dict[str, bytes | None]:
        names = self.names
        if not self.pipeline.admitted:
            return dict.fromkeys(names)
        view = View(
            self.task.round,
            len(names),
            seeds.generator(seed, "attack", self.task.round),
            self._origin,
            list(self.pipeline.adapters().values()),
            self.simulated.frozen,
            self,
        )
        try:
            crafted = attack.craft(view)
        except RefusedError:  # the attackers' own training diverged, as it does on a ruined model
            crafted = None
        if not isinstance(crafted, list):
            payloads = [_payload(crafted, view, self.task)] * len(names)
        elif len(crafted) == len(names):
            payloads = [_payload(sent, view, self.task) for sent in crafted]
        else:
            raise InputError(f"The attack's craft() must return one update or {len(names)}.")
        return dict(zip(names, payloads, strict=True))

    def train(self, attacker: int, clean: bool, effort: int, held: Tensors | None) -> Tensors:
        name = self.names[attacker]
        training = (self.simulated.clean if clean else self.simulated.poisoned)[name]
        return training(self._origin.adapter, self.task.round, effort, held, stage=self.task.stage)

    def merge(self, crafted: Sequence[Tensors]) -> Tensors:
        """The round's model, if each attacker sent its own of ``crafted``."""
        trial = self.pipeline.copy()
        for name, own in zip(self.names, crafted, strict=True):
            trial.admit(name, own)
        try:
            return trial.merge(0, self.excluded).merged
        except TooFewError:
            return self._origin.adapter

    def input_directions(self) -> Tensors:
        batches = (
            self.simulated.clean[name].batches.take(0, 1)[0] for name in self.simulated.poisoned
        )
        adapter = {**self.simulated.frozen, **self._origin.adapter}
        return input_directions(self.simulated.learner, adapter, list(batches))

    @cached_property
    def _origin(self) -> Origin:
        scale = self.simulated.learner.settings[1].scale
        return Origin(self.task.start, scale, flat=self.task.flat)


def _payload(sent: Sent, view: View, task: Task) -> bytes | None:
    if sent is None or isinstance(sent, bytes):
        return sent
    if isinstance(sent, Vector):
        sent = (view if sent.products else view.factors).adapter(sent)
    if isinstance(sent, Mapping):
        return pack(task.transport, task.start, sent)
    raise InputError(
        f"The attack's craft() returned a {type(sent).__name__}. "
        "It must return a Vector, a state dict, bytes or None, or a list of these."
    )
