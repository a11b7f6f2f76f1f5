"""The updates that a peer holds: one for each organisation, however many nodes that has."""

from collections import defaultdict
from collections.abc import Iterator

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

    def put(self, update: Update) -> Iterator[str]:
        """Yields those who were waiting for it."""
        name, step = update.envelope.organisation, update.envelope.sequence
        self.held[name], waiting = update, self._waiting[name]
        for listener in [listener for listener, least in waiting.items() if least <= step]:
            del waiting[listener]
            yield listener

    def ask(self, listener: str, name: str, least: int) -> Update | None:
        """``name``'s update of at least that step. If there is none yet, the wish is kept."""
        if name in self.held and self.step_of(name) >= least:
            return self.held[name]
        self._waiting[name][listener] = least
        return None
