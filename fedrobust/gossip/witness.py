"""Catch a node that signs two different things in one place."""

from collections import defaultdict
from collections.abc import Sequence

from fedrobust.gossip.directory import Directory
from fedrobust.membership.envelope import Envelope

_KEPT = 8
"""Envelopes for each organisation, so that no number of nodes or steps fills the memory."""


class Witness:
    def __init__(self) -> None:
        self._seen: defaultdict[str, dict[tuple[str, int, int], Envelope]] = defaultdict(dict)

    def conflict(self, envelope: Envelope) -> Envelope | None:
        """Remember a genuine envelope. Returns an earlier one that it contradicts."""
        own = self._seen[envelope.organisation]
        place = envelope.run, envelope.node, envelope.sequence
        own[place] = first = own.pop(place, envelope)
        if len(own) > _KEPT:
            del own[next(iter(own))]
        return first if _differ(first, envelope) else None


def is_proof(envelopes: Sequence[Envelope], run: str, directory: Directory) -> bool:
    if len(envelopes) != 2 or not all(map(directory.is_genuine, envelopes)):
        return False
    places = {(e.run, e.organisation, e.node, e.sequence) for e in envelopes}
    return len(places) == 1 and envelopes[0].run.partition("/")[0] == run and _differ(*envelopes)


def _differ(one: Envelope, other: Envelope) -> bool:
    """Signatures are not compared: one statement can have many."""
    return (one.base, one.payload) != (other.base, other.payload)
