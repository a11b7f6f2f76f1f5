"""All that a peer signs passes through here, and is on disk before anyone can see it."""

from collections.abc import Iterable, Sequence

from fedrobust.ledger.history import History
from fedrobust.ledger.records import Enrolment, Evidence, Finish, Round, Vow
from fedrobust.membership.envelope import Envelope
from fedrobust.membership.keys import Signer


class Journal:
    """It signs once for each phase and number, so a restart can never look like equivocation."""

    def __init__(self, history: History, name: str, node: int, key: Signer) -> None:
        self.history, self.name, self.node, self._key = history, name, node, key
        self._vows = {(v.envelope.phase, v.envelope.sequence): v for v in history.vows}
        self.latest = {vow.envelope.phase: vow.envelope for vow in history.vows}
        """The last envelope of each phase. An update's phase is the empty string."""

    def find(self, phase: str, sequence: int) -> Vow | None:
        return self._vows.get((phase, sequence))

    def vow(
        self,
        phase: str,
        sequence: int,
        payload: str = "",
        base: str = "",
        objects: Iterable[bytes] = (),
        parts: Sequence[Envelope] = (),
    ) -> Vow:
        """Sign this, unless something has been signed in its place. Returns what stands."""
        if (phase, sequence) not in self._vows:
            envelope = Envelope(
                run=self.history.start.run + (phase and f"/{phase}"),
                organisation=self.name,
                node=self.node,
                sequence=sequence,
                base=base,
                payload=payload,
            ).signed(self._key)
            self.history.append(
                vow := Vow(envelope=envelope, parts=list(parts)), objects, self._key
            )
            self._vows[phase, sequence], self.latest[phase] = vow, envelope
        return self._vows[phase, sequence]

    def keep(self, record: Round | Evidence | Enrolment | Finish, *objects: bytes) -> None:
        self.history.append(record, objects, self._key)
