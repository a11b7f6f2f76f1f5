"""What the attackers put on the wire in one step of gossip."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from fedrobust.adapters.payload import decode, encode
from fedrobust.adapters.vector import combination
from fedrobust.aggregation.origin import Origin
from fedrobust.attacks import network
from fedrobust.attacks.base import Attack
from fedrobust.attacks.ipm import IPM
from fedrobust.federation.member import Task
from fedrobust.gossip.messages import Update
from fedrobust.gossip.peer import Peer
from fedrobust.membership.envelope import Envelope
from fedrobust.membership.keys import digest
from fedrobust.simulation.adversary import Adversary
from fedrobust.simulation.crew import Crew
from fedrobust.simulation.setup import Setup
from fedrobust.simulation.swarm.identities import Mask


@dataclass(frozen=True)
class Delivery:
    sender: str
    update: Update
    finishes: bool = True
    """Whether the data follows the header."""


class Raid:
    """Attackers have seen ``honest``, the updates signed for ``task``'s step so far.

    They take no part in the agreement, which is the worst that they can do to its speed.
    """

    def __init__(
        self,
        setup: Setup,
        crew: Crew,
        masks: Sequence[Mask],
        task: Task,
        honest: Mapping[str, Update],
    ) -> None:
        self._setup, self._masks, self._task, self._honest = setup, masks, task, honest
        seen = {name: decode(update.data) for name, update in honest.items()}
        reference = next(iter(seen.values()))
        adversary = Adversary(
            crew, list(setup.cast.poisoned), task, seen, setup.rule, None, reference
        )
        attack, seed = setup.attack or Attack(), setup.scenario.seed
        self._crafted = cache(lambda mild: adversary.payloads(IPM(-1.0) if mild else attack, seed))
        self._sealed = cache(self._seal)

    def against(self, victim: Peer) -> Iterator[Delivery]:
        attack, place = self._setup.attack, self._setup.cast.honest.index(victim.name)
        unasked = isinstance(attack, network.SybilFlood | network.Eclipse | network.SlowStream)
        listened = set(victim.step.neighbours)
        masks = [mask for mask in self._masks if unasked or mask.name in listened]
        match attack:
            case network.Dissensus():
                masks = [mask for mask in masks if mask.node == place]
                payload = self._cancelling(victim, attack.strength, len(masks)) if masks else None
                yield from self._sending(masks, {mask.owner: payload for mask in masks}, victim)
            case network.Replay():
                yield from (Delivery(m.name, u) for m in masks for u in self._replayed(m, victim))
            case network.SlowStream():
                for mask in masks:
                    update = self._sealed(mask, self._task.model, victim.step.number)
                    yield from [Delivery(mask.name, update, finishes=False)] * attack.streams
            case network.Eclipse() if place:
                return
            case network.Equivocation() if place % 2:
                yield from self._sending(masks, self._crafted(True), victim)
            case _:
                yield from self._sending(masks, self._crafted(False), victim)

    def _sending(
        self, masks: Sequence[Mask], payloads: Mapping[str, bytes | None], victim: Peer
    ) -> Iterator[Delivery]:
        for mask in masks:
            if payload := payloads[mask.owner]:
                yield Delivery(mask.name, self._sealed(mask, payload, victim.step.number))

    def _cancelling(self, victim: Peer, strength: float, senders: int) -> bytes | None:
        if victim.name not in self._honest:
            return None
        scale, flat = self._setup.scenario.lora.scale, self._task.flat
        own = Origin(decode(self._honest[victim.name].data), scale, flat=flat)
        heard = (self._honest[name] for name in victim.step.neighbours if name in self._honest)
        pulls = [own.step_to(decode(update.data)) for update in heard] or [0 * own.vector]
        return encode(own.after(combination(pulls, [-strength / senders] * len(pulls))))

    def _replayed(self, mask: Mask, victim: Peer) -> Iterator[Update]:
        history, step = victim.history, victim.step.number
        for old in history.rounds[0].updates.values() if history.rounds else ():
            data = history.store.get(old.payload)
            yield Update(old, data)
            yield Update(old.model_copy(update={"sequence": step}), data)
        yield self._seal(mask, self._task.model, step, run="another run")

    def _seal(self, mask: Mask, payload: bytes, step: int, run: str = "") -> Update:
        envelope = Envelope(
            run=run or self._task.run,
            organisation=mask.name,
            node=mask.node,
            sequence=step,
            base=self._task.base,
            payload=digest(payload),
        )
        return Update(envelope.signed(mask.key), payload)
