"""Who counts, under one version of the roster."""

from functools import lru_cache

from fedrobust.federation.coordinator import Keys
from fedrobust.membership.envelope import Envelope
from fedrobust.membership.roster import quorum

_REMEMBERED = 1 << 14


class Directory:
    def __init__(self, keys: Keys, version: int = 0) -> None:
        self.keys, self.version, self.names = keys, version, list(keys)
        self.f, self.quorum = (len(keys) - 1) // 3, quorum(len(keys))
        self.is_genuine = lru_cache(_REMEMBERED)(self._is_genuine)
        """Whether the node that an envelope names signed it. Gossip brings each many times."""

    def is_vote(self, envelope: Envelope) -> bool:
        """Only an organisation's first node votes, or two honest nodes could vote differently."""
        return envelope.node == 0 and self.is_genuine(envelope)

    def _is_genuine(self, envelope: Envelope) -> bool:
        own = self.keys.get(envelope.organisation, ())[envelope.node : envelope.node + 1]
        return envelope.is_signed_by(own)
