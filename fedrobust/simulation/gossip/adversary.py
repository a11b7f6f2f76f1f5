"""``GossipAdversary``: the messages that attackers send in one step of gossip."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fedrobust.aggregation.origin import Origin
from fedrobust.attacks import network
from fedrobust.attacks.base import Attack
from fedrobust.attacks.ipm import IPM
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.rounds import remembered
from fedrobust.federation.server_step import merge_step
from fedrobust.identity.signing import Envelope, digest
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.lora.vector import combination
from fedrobust.member.tasks import Task
from fedrobust.runtimes.gossip.messages import Update
from fedrobust.runtimes.gossip.peer import Peer
from fedrobust.simulation.gossip.identities import Identity
from fedrobust.simulation.members.adversary import Adversary
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.setup import Setup


@dataclass(frozen=True)
class Delivery:
    """An update that an attacker sends to one peer."""

    sender: str
    update: Update
    finishes: bool = True
    """Whether the data follows the header."""


class GossipAdversary:
    """Attackers have seen ``honest``, the updates signed for ``task``'s step so far.

    They search against the pipeline of ``peer``, their first victim. They take no part in the
    agreement, which is the worst that they can do to its speed.
    """

    def __init__(
        self,
        setup: Setup,
        simulated: SimulatedMembers,
        identities: Sequence[Identity],
        task: Task,
        honest: Mapping[str, Update],
        peer: Peer,
    ) -> None:
        self._setup, self._identities, self._task, self._honest = setup, identities, task, honest
        rule = replace(peer.config.rule, f=peer.config.rule.tolerated(len(setup.datasets.rows)))
        state = remembered(peer.history, len(peer.history.rounds), rule)
        pipeline = RoundPipeline.around(rule, task.start, setup.scenario.lora.scale, state=state)
        pipeline.server_step = merge_step(peer.history, rule)
        for name, update in honest.items():
            pipeline.admit(name, update.data)
        pipeline.reference = decode(next(iter(honest.values())).data)
        adversary = Adversary(simulated, list(setup.datasets.poisoned), task, pipeline)
        attack, seed = setup.attack or Attack(), setup.scenario.seed
        self._crafted = cache(lambda mild: adversary.payloads(IPM(-1.0) if mild else attack, seed))
        self._sealed = cache(self._seal)

    def against(self, victim: Peer) -> Iterator[Delivery]:
        attack, place = self._setup.attack, self._setup.datasets.honest.index(victim.name)
        unasked = isinstance(attack, network.SybilFlood | network.Eclipse | network.SlowStream)
        listened = set(victim.step.neighbours)
        identities = [
            identity for identity in self._identities if unasked or identity.name in listened
        ]
        match attack:
            case network.Dissensus():
                identities = [identity for identity in identities if identity.node == place]
                payload = (
                    self._cancelling(victim, attack.strength, len(identities))
                    if identities
                    else None
                )
                yield from self._sending(
                    identities, {identity.owner: payload for identity in identities}, victim
                )
            case network.Replay():
                yield from (
                    Delivery(m.name, u) for m in identities for u in self._replayed(m, victim)
                )
            case network.SlowStream():
                for identity in identities:
                    update = self._sealed(identity, self._task.model, victim.step.number)
                    yield from [Delivery(identity.name, update, finishes=False)] * attack.streams
            case network.Eclipse() if place:
                return
            case network.Equivocation() if place % 2:
                yield from self._sending(identities, self._crafted(True), victim)
            case _:
                yield from self._sending(identities, self._crafted(False), victim)

    def _sending(
        self, identities: Sequence[Identity], payloads: Mapping[str, bytes | None], victim: Peer
    ) -> Iterator[Delivery]:
        for identity in identities:
            if payload := payloads[identity.owner]:
                yield Delivery(identity.name, self._sealed(identity, payload, victim.step.number))

    def _cancelling(self, victim: Peer, strength: float, senders: int) -> bytes | None:
        if victim.name not in self._honest:
            return None
        scale, flat = self._setup.scenario.lora.scale, self._task.flat
        own = Origin(decode(self._honest[victim.name].data), scale, flat=flat)
        heard = (self._honest[name] for name in victim.step.neighbours if name in self._honest)
        pulls = [own.step_to(decode(update.data)) for update in heard] or [0 * own.vector]
        return encode(own.after(combination(pulls, [-strength / senders] * len(pulls))))

    def _replayed(self, identity: Identity, victim: Peer) -> Iterator[Update]:
        history, step = victim.history, victim.step.number
        for old in history.rounds[0].updates.values() if history.rounds else ():
            data = history.store.get(old.payload)
            yield Update(old, data)
            yield Update(old.model_copy(update={"sequence": step}), data)
        yield self._seal(identity, self._task.model, step, run="another run")

    def _seal(self, identity: Identity, payload: bytes, step: int, run: str = "") -> Update:
        envelope = Envelope(
            run=run or self._task.run,
            organisation=identity.name,
            node=identity.node,
            sequence=step,
            base=self._task.base,
            payload=digest(payload),
        )
        return Update(envelope.signed(identity.key), payload)
