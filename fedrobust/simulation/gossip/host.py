"""``Host``: the simulated machine on which one honest peer runs, crashes and starts again."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Signer
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Record, Round
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.membership import Directory
from fedrobust.runtimes.gossip.messages import Message
from fedrobust.runtimes.gossip.peer import Peer, PeerConfig
from fedrobust.runtimes.gossip.transport import codec
from fedrobust.runtimes.gossip.transport.link import RateLimiter


@dataclass
class ResumedHistory(History):
    """A simulated peer's ledger. If the peer repeats a stored merge, the stored record is kept."""

    stored: History | None = None
    """The peer's merges from before the run was resumed."""

    def append(self, record: Record, objects: Iterable[bytes], key: Signer) -> None:
        if isinstance(record, Round) and self.stored:
            for stored_merge in self.stored.rounds:
                if stored_merge.number == record.number:
                    record = stored_merge
                    break
        super().append(record, objects, key)


class Host:
    """One peer's machine. Its ledger outlives a crash, and the ``Peer`` does not."""

    def __init__(
        self, name: str, key: Signer, history: History, directory: Directory, config: PeerConfig
    ) -> None:
        self.name = name
        self.history = history
        self.config = config
        self._key = key
        self._directory = directory
        self.peer: Peer | None = None
        """None while the machine is down."""
        self.training_step = 0
        """The last step whose training has begun."""
        self.attacked_step = 0
        """The last step in which the attackers sent to this peer."""

    def boot(self, now: float) -> None:
        """Start a new peer from the ledger."""
        journal = Journal(self.history, self.name, node=0, key=self._key)
        self.peer = Peer(journal, self._directory, self.config, now)
        self._limiter = RateLimiter(self.peer.size_limit)
        self.training_step = 0
        self.attacked_step = 0

    def deliver(self, sender: str, chunks: Iterable[bytes], now: float) -> str | None:
        """Take in one message as a real link does. Returns why it was turned away, if it was."""
        if self.peer is None:
            return None
        try:
            self._receive(self.peer, sender, chunks, now)
        except RefusedError as refusal:
            return str(refusal)
        return None

    def _receive(self, peer: Peer, sender: str, chunks: Iterable[bytes], now: float) -> None:
        """The first chunk is the message's header, and any others hold its data."""
        if not peer.membership.is_active(sender):
            raise RefusedError("its sender is not in the roster, or is evicted")
        stream = iter(chunks)
        header = next(stream)
        self._limiter.charge(sender, len(header), now)
        message, bytes_left = codec.read_header(self.history.start.run, header)
        assert isinstance(message, Message), "simulated links carry whole messages"

        pieces = []
        if bytes_left:
            deadline = self._limiter.open(sender, message, bytes_left, now)
            is_expected = peer.expects(message)
            for chunk in stream:
                piece = codec.read_data(chunk, bytes_left)
                pieces.append(piece)
                bytes_left -= len(piece)
            if bytes_left:  # a stalled stream is not closed, so it keeps its slot in the limiter
                raise RefusedError("its data did not come in time")
            self._limiter.close(sender, deadline)
            if not is_expected:
                raise RefusedError(
                    "an update that is old, repeated, forged or not from a neighbour"
                )
        peer.receive(sender, codec.with_pieces(message, pieces), now)
