"""``Adversary``: run an attack for one merge, and encode what it crafts as updates."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from fedrobust import seeds
from fedrobust.aggregation.origin import Origin
from fedrobust.attacks.base import Attack, Sent
from fedrobust.attacks.view import View
from fedrobust.errors import InputError, RefusedError, TooFewError
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.lora.state_dicts import Tensors, decode, encode
from fedrobust.lora.vector import Vector
from fedrobust.member.session import MemberSession
from fedrobust.member.tasks import Task
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.training.evaluation import input_directions


@dataclass(frozen=True)
class Adversary:
    """The attackers of one merge, acting as one.

    They know all that the coordinator knows, except the seed of a rule's random draws. An attack
    uses ``train``, ``merge`` and ``input_directions`` through the ``View`` that it is given.
    """

    members: SimulatedMembers
    names: Sequence[str]
    """The attackers that take part in this merge."""
    task: Task
    pipeline: RoundPipeline
    """The defence, holding the updates that it has admitted so far."""
    excluded: Mapping[str, str] = field(default_factory=dict)
    """The members that the merge leaves out, each with the reason."""

    def payloads(self, attack: Attack, seed: int) -> dict[str, bytes | None]:
        """Each attacker's update, encoded and not yet signed. None is silence."""
        if not self.pipeline.admitted and self.pipeline.rejected:  # the model is ruined already
            return dict.fromkeys(self.names)
        view = View(
            self.task.round,
            len(self.names),
            seeds.generator(seed, "attack", self.task.round),
            self._origin,
            self._honest_adapters(),
            self.members.frozen,
            self,
        )
        try:
            crafted = attack.craft(view)
        except RefusedError:  # the attackers' own training diverged, as it does on a ruined model
            crafted = None

        if not isinstance(crafted, list):
            return dict.fromkeys(self.names, _encode_update(crafted, view))
        if len(crafted) != len(self.names):
            raise InputError(f"The attack's craft() must return one update or {len(self.names)}.")
        return {
            name: _encode_update(update, view)
            for name, update in zip(self.names, crafted, strict=True)
        }

    def train(self, attacker: int, clean: bool, effort: int, held: Tensors | None) -> Tensors:
        """Train attacker number ``attacker`` from this round's model, on clean or poisoned rows."""
        trainings = self.members.clean if clean else self.members.poisoned
        training = trainings[self.names[attacker]]
        return training(self._origin.adapter, self.task.round, effort, held, stage=self.task.stage)

    def merge(self, crafted: Sequence[Tensors]) -> Tensors:
        """The model that this merge would give, if the attackers sent ``crafted``, one each."""
        trial = self.pipeline.copy()
        for name, adapter in zip(self.names, crafted, strict=True):
            trial.admit(name, adapter)
        try:
            return trial.merge(seed=0, excluded=self.excluded).merged
        except TooFewError:
            return self._origin.adapter

    def input_directions(self) -> Tensors:
        """The directions of the adapted layers' inputs, on each attacker's first clean batch."""
        members = self.members
        batches = [
            members.clean[name].batches.take(start=0, count=1)[0] for name in members.poisoned
        ]
        adapter = {**members.frozen, **self._origin.adapter}
        return input_directions(members.learner, adapter, batches)

    def _honest_adapters(self) -> list[Tensors]:
        """The admitted updates. A sample may hold only attackers, who then train their own."""
        if self.pipeline.admitted:
            return list(self.pipeline.adapters().values())
        return [
            self.train(attacker, clean=True, effort=1, held=None)
            for attacker in range(len(self.names))
        ]

    @cached_property
    def _origin(self) -> Origin:
        """The model from which this round's steps are measured."""
        _, lora = self.members.learner.settings
        return Origin(self.task.start, lora.scale, flat=self.task.flat)


def signed_attack(session: MemberSession, task: Task, payload: bytes) -> bytes:
    """Sign an attacker's payload. Where updates are hidden, it must hide its adapter as all do."""
    if session.second_server:
        with suppress(RefusedError):  # other bytes go as they are
            return session.answer(task, memory=None, trained=decode(payload))
    return task.sign(session.name, session.key, payload)


def _encode_update(update: Sent, view: View) -> bytes | None:
    """Turn whatever an attack's ``craft`` returned into a payload.

    Attackers send whole adapters under any transport, so that rounding never blunts an attack.
    """
    if update is None or isinstance(update, bytes):
        return update
    if isinstance(update, Vector):
        space = view if update.products else view.factors
        update = space.adapter(update)
    if isinstance(update, Mapping):
        return encode(update)
    raise InputError(
        f"The attack's craft() returned a {type(update).__name__}. "
        "It must return a Vector, a state dict, bytes or None, or a list of these."
    )
