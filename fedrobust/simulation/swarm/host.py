"""A simulated peer's machine: its ledger outlives it, and all that reaches it passes its gate."""

from collections.abc import Iterable

from fedrobust.errors import RefusedError
from fedrobust.gossip import codec
from fedrobust.gossip.directory import Directory
from fedrobust.gossip.journal import Journal
from fedrobust.gossip.limits import Gate
from fedrobust.gossip.peer import Peer, Terms
from fedrobust.ledger.history import History
from fedrobust.membership.keys import Signer


class Host:
    def __init__(
        self, name: str, key: Signer, history: History, directory: Directory, terms: Terms
    ) -> None:
        self.name, self.history, self.terms = name, history, terms
        self._key, self._directory = key, directory
        self.peer: Peer | None = None
        self.training = 0
        """The step whose training is under way."""
        self.raided = 0
        """The last step in which the attackers sent to it."""

    def boot(self, now: float) -> None:
        journal = Journal(self.history, self.name, 0, self._key)
        self.peer = Peer(journal, self._directory, self.terms, now)
        self._gate, self.training, self.raided = Gate(self.peer.size_limit), 0, 0

    def deliver(self, sender: str, chunks: Iterable[bytes], now: float) -> str | None:
        """What a link does. Returns why it was turned away. A stalled stream keeps its slot."""
        if (peer := self.peer) is None:
            return None
        try:
            if not peer.register.counts(sender):
                raise RefusedError("its sender is not in the roster, or is evicted")
            self._gate.charge(sender, len(first := next(rest := iter(chunks))), now)
            message, left = codec.read_header(self.history.start.run, first)
            pieces = []
            if left:
                deadline = self._gate.open(sender, message, left, now)
                wanted = peer.expects(message)
                for raw in rest:
                    pieces.append(codec.read_data(raw, left))
                    left -= len(pieces[-1])
                if left:
                    raise RefusedError("its data did not come in time")
                self._gate.close(sender, deadline)
                if not wanted:
                    return "an update that is old, repeated, forged or not from a neighbour"
            peer.receive(sender, codec.completed(message, pieces), now)
        except RefusedError as refusal:
            return str(refusal)
        return None
