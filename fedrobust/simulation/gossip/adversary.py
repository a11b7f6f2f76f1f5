"""``GossipAdversary``: the messages that attackers send in one step of gossip."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fedrobust.aggregation.origin import Origin
from fedrobust.attacks import network
from fedrobust.attacks.base import Attack
from fedrobust.attacks.ipm import IPM
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.rounds import stored_rule_state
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

Payloads = Mapping[str, bytes | None]
"""Each attacker's encoded update, or None for silence."""


@dataclass(frozen=True)
class Delivery:
    """An update that an attacker sends to one peer."""

    sender: str
    update: Update
    header_only: bool = False
    """Whether the stream stalls after its header."""


class GossipAdversary:
    """All the attackers, in one step.

    They take no part in the agreement, which is the worst that they can do to its speed.

    Args:
        identities: Every identity that the attackers can sign as.
        task: The task of the first honest peer that trained in this step.
        honest_updates: The updates signed for this step so far. The attackers see them all.
        first_victim: The peer whose defence the attackers copy, and craft their updates against.
    """

    def __init__(
        self,
        setup: Setup,
        members: SimulatedMembers,
        identities: Sequence[Identity],
        task: Task,
        honest_updates: Mapping[str, Update],
        first_victim: Peer,
    ) -> None:
        self._setup = setup
        self._identities = identities
        self._task = task
        self._honest_updates = honest_updates
        pipeline = self._copy_defence(first_victim)
        self._adversary = Adversary(members, list(setup.datasets.poisoned), task, pipeline)
        self._sign_once = cache(self._sign)

    def deliveries_to(self, victim: Peer) -> Iterator[Delivery]:
        """What the attackers send to one honest peer."""
        attack = self._setup.attack
        victim_index = self._setup.datasets.honest.index(victim.name)
        senders = self._senders_to(victim)
        match attack:
            case network.Dissensus():
                # Each victim hears from another of an attacker's nodes, so no key signs twice.
                senders = [sender for sender in senders if sender.node == victim_index]
                if senders:
                    payload = self._cancelling_payload(victim, attack.strength, len(senders))
                    payloads = {sender.owner: payload for sender in senders}
                    yield from self._send(senders, payloads, victim)
            case network.Replay():
                for sender in senders:
                    for update in self._replays(sender, victim):
                        yield Delivery(sender.name, update)
            case network.SlowStream():
                for sender in senders:
                    update = self._sign_once(sender, self._task.model, victim.step.number)
                    for _ in range(attack.streams):
                        yield Delivery(sender.name, update, header_only=True)
            case network.Eclipse() if victim_index > 0:
                return  # its one victim is the first honest peer
            case network.Equivocation() if victim_index % 2 == 1:
                yield from self._send(senders, self._honest_mean_payloads, victim)
            case _:
                yield from self._send(senders, self._attack_payloads, victim)

    def _copy_defence(self, peer: Peer) -> RoundPipeline:
        """A pipeline like the peer's own, which has admitted the honest updates."""
        f = peer.config.rule.tolerated(len(self._setup.datasets.rows))
        rule = replace(peer.config.rule, f=f)
        state = stored_rule_state(peer.history, len(peer.history.rounds), rule)
        scale = self._setup.scenario.lora.scale
        pipeline = RoundPipeline.around(rule, self._task.start, scale, state=state)
        pipeline.server_step = merge_step(peer.history, rule)
        for name, update in self._honest_updates.items():
            pipeline.admit(name, update.data)
        first_update = next(iter(self._honest_updates.values()))
        pipeline.reference = decode(first_update.data)
        return pipeline

    @cached_property
    def _attack_payloads(self) -> Payloads:
        return self._adversary.payloads(self._setup.attack or Attack(), self._setup.scenario.seed)

    @cached_property
    def _honest_mean_payloads(self) -> Payloads:
        """IPM sends the honest mean times minus its strength, so a strength of -1 is harmless."""
        return self._adversary.payloads(IPM(-1.0), self._setup.scenario.seed)

    def _senders_to(self, victim: Peer) -> list[Identity]:
        """The identities that the victim listens to, or all of them if the attack sends unasked."""
        if isinstance(
            self._setup.attack, network.SybilFlood | network.Eclipse | network.SlowStream
        ):
            return list(self._identities)
        neighbours = set(victim.step.neighbours)
        return [identity for identity in self._identities if identity.name in neighbours]

    def _send(
        self, senders: Sequence[Identity], payloads: Payloads, victim: Peer
    ) -> Iterator[Delivery]:
        for sender in senders:
            payload = payloads[sender.owner]
            if payload:
                yield Delivery(sender.name, self._sign_once(sender, payload, victim.step.number))

    def _cancelling_payload(self, victim: Peer, strength: float, sender_count: int) -> bytes | None:
        """The update with which the senders, together, undo the pull of the victim's neighbours."""
        honest = self._honest_updates
        if victim.name not in honest:
            return None
        scale = self._setup.scenario.lora.scale
        origin = Origin(decode(honest[victim.name].data), scale, flat=self._task.flat)
        neighbours = [name for name in victim.step.neighbours if name in honest]
        pulls = [origin.step_to(decode(honest[name].data)) for name in neighbours]
        if not pulls:
            pulls = [0 * origin.vector]
        step = combination(pulls, [-strength / sender_count] * len(pulls))
        return encode(origin.after(step))

    def _replays(self, sender: Identity, victim: Peer) -> Iterator[Update]:
        """The first step's updates, as they were and renumbered, and one signed for another run."""
        history = victim.history
        step = victim.step.number
        if history.rounds:
            for envelope in history.rounds[0].updates.values():
                data = history.store.get(envelope.payload)
                yield Update(envelope, data)
                yield Update(envelope.model_copy(update={"sequence": step}), data)
        yield self._sign(sender, self._task.model, step, run="another run")

    def _sign(self, sender: Identity, payload: bytes, step: int, run: str = "") -> Update:
        envelope = Envelope(
            run=run or self._task.run,
            organisation=sender.name,
            node=sender.node,
            sequence=step,
            base=self._task.base,
            payload=digest(payload),
        )
        return Update(envelope.signed(sender.key), payload)
