"""Who takes part, as one peer sees it: the roster, less the organisations that it has evicted.

An organisation is evicted when one of its nodes *equivocates*: it signs two different messages for
the same step or view. The two envelopes are a ``Proof`` that any peer can check, so it spreads.

Two nodes of one organisation that sign different updates leave no proof, since honest nodes do that
too. The rule must withstand it, and the attack ``dissensus`` tests that.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from pydantic import ValidationError

from fedrobust.errors import RefusedError
from fedrobust.federation.coordinator import Keys
from fedrobust.identity.roster import Roster, quorum
from fedrobust.identity.signing import Envelope
from fedrobust.ledger.records import Enrolment, Evidence
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.messages import Message, Proof, RosterNews, Status

_ENVELOPES_PER_ORGANISATION = 8
"""How many envelopes the detector remembers, so that no number of nodes or steps fills memory."""

_CACHED_SIGNATURE_CHECKS = 1 << 14


class Directory:
    """The members' node keys under one version of the roster, with its ``f`` and its quorum."""

    def __init__(self, keys: Keys, version: int = 0) -> None:
        self.keys = keys
        self.version = version
        self.names = list(keys)
        self.f = (len(keys) - 1) // 3
        self.quorum = quorum(len(keys))
        self.is_genuine = lru_cache(_CACHED_SIGNATURE_CHECKS)(self._is_genuine)
        """Whether the node that an envelope names signed it. Cached, as envelopes arrive often."""

    def is_vote(self, envelope: Envelope) -> bool:
        """Return whether an organisation's first node signed this envelope.

        Only that node votes, since two honest nodes of one organisation could vote differently.
        """
        return envelope.node == 0 and self.is_genuine(envelope)

    def _is_genuine(self, envelope: Envelope) -> bool:
        node_keys = self.keys.get(envelope.organisation, ())
        if envelope.node >= len(node_keys):
            return False
        return envelope.is_signed_by([node_keys[envelope.node]])


class _Slot(NamedTuple):
    """The occasion for which an envelope was signed. A node may sign only once for each."""

    run_and_phase: str
    organisation: str
    node: int
    sequence: int

    @staticmethod
    def of(envelope: Envelope) -> "_Slot":
        return _Slot(envelope.run, envelope.organisation, envelope.node, envelope.sequence)


class EquivocationDetector:
    """Remembers recent envelopes, to catch a node that signs two different ones for one slot."""

    def __init__(self) -> None:
        self._seen: defaultdict[str, dict[_Slot, Envelope]] = defaultdict(dict)

    def find_conflict(self, envelope: Envelope) -> Envelope | None:
        """Remember a genuine envelope, and return an earlier one that it contradicts, if any."""
        seen = self._seen[envelope.organisation]
        slot = _Slot.of(envelope)
        # Insert the slot afresh, so that the slot seen longest ago is the first to be forgotten.
        first = seen.pop(slot, envelope)
        seen[slot] = first
        if len(seen) > _ENVELOPES_PER_ORGANISATION:
            del seen[next(iter(seen))]
        return first if _statements_differ(first, envelope) else None


def is_proof(envelopes: Sequence[Envelope], run: str, directory: Directory) -> bool:
    """Return whether untrusted ``envelopes`` prove that a node equivocated in this run."""
    if len(envelopes) != 2:
        return False
    first, second = envelopes
    return (
        directory.is_genuine(first)
        and directory.is_genuine(second)
        and first.run_id == run
        and _Slot.of(first) == _Slot.of(second)
        and _statements_differ(first, second)
    )


def _statements_differ(first: Envelope, second: Envelope) -> bool:
    """Compare what was signed. The signatures do not count: one statement can have many."""
    return first.base != second.base or first.payload != second.payload


class MembershipView:
    """The versions of the roster that a peer knows, and the organisations that it has evicted.

    Both are stored in the peer's ledger, and are read back after a restart.
    """

    def __init__(self, journal: Journal, first: Directory) -> None:
        self._journal = journal
        self._run = journal.history.start.run
        self._detector = EquivocationDetector()
        self.directories = [first]
        """One for each version of the roster since the run began."""
        for _, version in journal.history.enrolments:
            self.directories.append(Directory(version.keys(), version.number))
        self.proofs = {name: Proof(pair) for name, pair in journal.history.evictions().items()}
        """The evicted organisations, each with the proof against it."""

    @property
    def directory(self) -> Directory:
        """The members under the latest version of the roster, the evicted included."""
        return self.directories[-1]

    def is_active(self, name: str) -> bool:
        """Return whether an organisation is in the roster, and is not evicted."""
        return name in self.directory.keys and name not in self.proofs

    def observe(self, envelope: Envelope) -> bool:
        """Return whether an envelope is genuine and belongs to this run.

        If it contradicts an envelope that was observed earlier, its organisation is evicted.
        """
        if envelope.run_id != self._run or not self.directory.is_genuine(envelope):
            return False
        earlier = self._detector.find_conflict(envelope)
        if earlier:
            self.take_proof(Proof([earlier, envelope]))
        return True

    def take_proof(self, proof: Proof) -> None:
        """Evict the organisation against which this is a valid proof.

        An invalid proof is no fault of its sender: the key may have left the roster since.
        """
        name = proof.envelopes[0].organisation
        if name not in self.proofs and is_proof(proof.envelopes, self._run, self.directory):
            self._journal.append(Evidence(about="eviction", envelopes=list(proof.envelopes)))
            self.proofs[name] = proof

    def take_news(self, news: RosterNews) -> None:
        """Adopt a later roster that another peer has sent."""
        try:
            self.enrol(Roster.model_validate_json(news.data))
        except (ValidationError, RefusedError):  # the cause would quote the sender's own words
            raise RefusedError("a roster that no quorum has signed as the next") from None

    def enrol(self, roster: Roster) -> None:
        """Check and adopt the versions of ``roster`` that are new. Known ones are not rechecked."""
        known = self._journal.history.roster
        if known is None or not roster.versions:
            raise RefusedError("a roster where none can be used")
        previous = known.latest
        for version in roster.versions_after(known):
            version.check(previous)
            self._journal.append(Enrolment(version=version))
            self.directories.append(Directory(version.keys(), version.number))
            self._detector = EquivocationDetector()
            previous = version

    def news_for(self, status: Status) -> Iterator[Message]:
        """Yield the proofs and the roster that the sender of ``status`` lacks."""
        for name in sorted(self.proofs.keys() - status.evicted):
            yield self.proofs[name]
        if status.roster_version < self.directory.version:
            roster = self._journal.history.roster
            if roster:
                yield RosterNews(self.directory.version, roster.model_dump_json().encode())

    def is_behind(self, status: Status) -> bool:
        """Return whether the sender of ``status`` knows a later roster, or another eviction."""
        has_later_roster = status.roster_version > self.directory.version
        return has_later_roster or any(name not in self.proofs for name in status.evicted)
