"""The updates that a peer holds: one for each organisation, however many nodes that has."""

from collections import defaultdict

from fedrobust.gossip.messages import Update
from fedrobust.membership.envelope import Envelope


class Shelf:
    def __init__(self) -> None:
        self.held: dict[str, Update] = {}
        self._waiting: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def step_of(self, name: str) -> int:
        return self.held[name].envelope.sequence if name in self.held else 0

    def is_new(self, envelope: Envelope) -> bool:
        """Of an organisation's updates for one step, the first stands."""
        return envelope.sequence > self.step_of(envelope.organisation)

    def put(self, update: Update) -> list[str]:
        """Returns those who were waiting for it."""
        name, step = update.envelope.organisation, update.envelope.sequence
        self.held[name], waiting = update, self._waiting[name]
        self._waiting[name] = {who: least for who, least in waiting.items() if least > step}
        return [who for who, least in waiting.items() if least <= step]

    def ask(self, listener: str, name: str, least: int) -> Update | None:
        """``name``'s update of at least that step. If there is none yet, the wish is kept."""
        if name in self.held and self.step_of(name) >= least:
            return self.held[name]
        self._waiting[name][listener] = least
        return None
