"""``Journal``: the only way in which a peer signs a message, or writes to its ledger.

A peer that signs two different messages for the same phase and number *equivocates*, and the others
evict it. The journal stores each message before it is sent, and never signs a second in its place.
So a restart cannot look like equivocation.
"""

from collections.abc import Iterable, Sequence

from fedrobust.identity.signing import Envelope, Signer
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Enrolment, Evidence, Finish, Round, SignedMessage

UPDATE_PHASE = ""
"""The phase of a training update. Votes, proposals and verdicts have named phases."""


class Journal:
    """A peer's ledger and key. The peer is node number ``node`` of the organisation ``name``."""

    def __init__(self, history: History, name: str, node: int, key: Signer) -> None:
        self.history = history
        self.name = name
        self.node = node
        self._key = key
        self.latest: dict[str, Envelope] = {}
        """The last envelope that was signed in each phase."""
        self._messages: dict[tuple[str, int], SignedMessage] = {}
        for message in history.signed_messages:
            self._remember(message)

    def find(self, phase: str, sequence: int) -> SignedMessage | None:
        """Return the message that was signed for this phase and step or view, if any."""
        return self._messages.get((phase, sequence))

    def sign_once(
        self,
        phase: str,
        sequence: int,
        payload: str = "",
        base: str = "",
        objects: Iterable[bytes] = (),
        parts: Sequence[Envelope] = (),
    ) -> SignedMessage:
        """Sign and store a message. If one exists for this phase and number, return that instead.

        ``payload`` and ``base`` are the envelope's hashes, and ``objects`` is the data to store
        with it. ``parts`` lists the closing updates of a proposal.
        """
        earlier = self.find(phase, sequence)
        if earlier:
            return earlier
        run = self.history.start.run
        envelope = Envelope(
            run=f"{run}/{phase}" if phase else run,
            organisation=self.name,
            node=self.node,
            sequence=sequence,
            base=base,
            payload=payload,
        )
        message = SignedMessage(envelope=envelope.signed(self._key), parts=list(parts))
        self.history.append(message, objects, self._key)
        self._remember(message)
        return message

    def append(self, record: Round | Evidence | Enrolment | Finish, *objects: bytes) -> None:
        """Add any other record to the ledger, with the objects that it names."""
        self.history.append(record, objects, self._key)

    def _remember(self, message: SignedMessage) -> None:
        envelope = message.envelope
        self._messages[envelope.phase, envelope.sequence] = message
        self.latest[envelope.phase] = envelope
