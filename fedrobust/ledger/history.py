"""``History``: a run's ledger in memory, and the questions that other code asks of it.

``History.read(folder)`` loads a run, and checks its hash chain and signatures. ``History.begin``
starts a new ledger. ``append`` writes a record to disk and adds it to the history.

*Version* ``k`` of the model is the result of merge ``k``, and version 0 is the starting model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedrobust.errors import InputError
from fedrobust.identity.roster import Roster, Version
from fedrobust.identity.signing import Envelope, Signer, is_signed
from fedrobust.ledger import summary as sections
from fedrobust.ledger.records import (
    FORMAT,
    RECORD,
    Enrolment,
    Evidence,
    Finish,
    MemberEntry,
    Metrics,
    Record,
    Round,
    SignedMessage,
    Start,
)
from fedrobust.ledger.store import DATABASE, DamagedError, Entry, Store, next_head
from fedrobust.ledger.summary_warnings import warnings


@dataclass
class History:
    """A run's records, sorted by kind."""

    store: Store
    start: Start
    heads: list[str]
    """The hash chain's head after each record."""
    rounds: list[Round] = field(default_factory=list)
    finish: Finish | None = None
    enrolments: list[tuple[int, Version]] = field(default_factory=list)
    """Each later version of the roster, paired with the number of merges that came before it."""
    signed_messages: list[SignedMessage] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    on_append: Callable[[Record], None] | None = field(default=None, compare=False)
    """Called with each new record, once it is stored."""

    # Reading and writing

    @staticmethod
    def begin(folder: Path, start: Start, objects: Iterable[bytes], key: Signer) -> History:
        """Create a ledger in ``folder``, with ``start`` as its first record."""
        store = Store(folder)
        return History(store, start, [store.append("", start, objects, key)])

    @staticmethod
    def find(folder: Path) -> History | None:
        """Load the run in ``folder``, or return None if there is none.

        Raises ``DamagedError`` at the first record that breaks the chain or is not signed.
        """
        store = Store(folder)
        history = None
        for number, entry in enumerate(store.entries(), 1):
            record = _parse_and_check(entry, history, f"{folder / DATABASE}, record {number}")
            if history is not None:
                history._add(record, entry.head)
            elif isinstance(record, Start):
                history = History(store, record, [entry.head])
        return history

    @staticmethod
    def read(folder: Path) -> History:
        """Load the run in ``folder``, which must hold one."""
        history = History.find(folder)
        if history is None:
            raise InputError(f"{folder} holds no run. Name a folder that a run wrote.")
        return history

    def append(self, record: Record, objects: Iterable[bytes], key: Signer) -> None:
        """Sign and store a record, together with the objects that it names."""
        head = self.store.append(self.heads[-1], record, objects, key)
        self._add(record, head)
        if self.on_append:
            self.on_append(record)

    def _add(self, record: Record, head: str) -> None:
        self.heads.append(head)
        if isinstance(record, Round):
            self.rounds.append(record)
        elif isinstance(record, Enrolment):
            self.enrolments.append((len(self.rounds), record.version))
        elif isinstance(record, SignedMessage):
            self.signed_messages.append(record)
        elif isinstance(record, Evidence):
            self.evidence.append(record)
        elif isinstance(record, Finish):
            self.finish = record

    # Models and progress

    @property
    def model(self) -> str:
        """The hash of the latest model. In gossip, that is the agreed adapter once there is one."""
        return self.agreed or self.model_at(len(self.rounds))

    def model_at(self, version: int) -> str:
        """Return the hash of one version of the model."""
        return self.rounds[version - 1].model if version else self.start.model

    @property
    def rounds_done(self) -> int:
        """The number of whole planned rounds that are done. One round may take several merges."""
        return self.rounds_done_at(len(self.rounds))

    def rounds_done_at(self, version: int) -> int:
        return self.rounds[version - 1].rounds_done if version else 0

    def progress_at(self, version: int) -> float:
        """Return the planned rounds that were done at ``version``, counting fractions of one."""
        if version == 0:
            return 0
        progress = self.rounds[version - 1].progress
        return version if progress is None else progress

    @property
    def seconds(self) -> float | None:
        """The time from the start of the run to its latest merge."""
        return self.rounds[-1].seconds if self.rounds else None

    # Members

    @property
    def roster(self) -> Roster | None:
        """A deployment's roster, with every version enrolled so far. A simulation has none."""
        if self.start.roster is None:
            return None
        later_versions = [version for _, version in self.enrolments]
        return Roster(versions=[*self.start.roster.versions, *later_versions])

    def members(self) -> list[MemberEntry]:
        """Return everyone who has been a member at any time in the run."""
        members = {member.name: member for member in self.start.members}
        for _, version in self.enrolments:
            for card in version.organisations:
                members.setdefault(card.name, MemberEntry(name=card.name))
        return list(members.values())

    def member_count_at(self, merge: int) -> int:
        """Return how many members the run had when it made that merge."""
        versions = [version for merges_before, version in self.enrolments if merges_before < merge]
        return len(versions[-1].organisations if versions else self.start.members)

    # Review

    def quarantined(self) -> set[str]:
        """Return the members that are left out of the next merge.

        A member quarantined for a backdoor stays out after its term, until a version passes a
        search. Otherwise attackers could take turns to send a run back for ever.
        """
        serving_term: set[str] = set()
        awaiting_search: set[str] = set()
        for record in self.rounds:
            review = record.review
            if review is None:
                continue
            for name, last_merge in review.quarantined.items():
                if last_merge > len(self.rounds):
                    serving_term.add(name)
            if review.held_back:
                awaiting_search.update(review.quarantined)
            elif review.searched:
                awaiting_search.clear()
        return serving_term | awaiting_search

    @property
    def last_passed_version(self) -> int:
        """The latest version that a search let through, or that review went back to, or else 0."""
        for record in reversed(self.rounds):
            if record.review and (record.review.searched or record.review.held_back):
                return record.number
        return 0

    def lineage(self, since: int) -> list[Round]:
        """Return the merges after version ``since`` from which the latest model descends.

        Merges that a review undid, by going back to an earlier version, are left out.
        """
        newest_first = []
        version = len(self.rounds)
        while version > since:
            restored_version = self._version_restored_by(version)
            if restored_version is None:
                newest_first.append(self.rounds[version - 1])
                version -= 1
            else:
                version = restored_version
        return newest_first[::-1]

    def _version_restored_by(self, version: int) -> int | None:
        """Return the earlier version that the review of this merge went back to, if it did."""
        record = self.rounds[version - 1]
        if record.review and record.review.held_back:
            for earlier in range(version):
                if self.model_at(earlier) == record.model:
                    return earlier
        return None

    # Gossip

    @property
    def decision(self) -> Evidence | None:
        """The commit votes for the agreed adapter. Only a ``Finish`` record can follow them."""
        if self.evidence and self.evidence[-1].about == "commit":
            return self.evidence[-1]
        return None

    @property
    def agreed(self) -> str | None:
        """The hash of the adapter that the peers agreed on."""
        return self.decision.envelopes[0].payload if self.decision else None

    def evictions(self) -> dict[str, list[Envelope]]:
        """Return the two conflicting envelopes that each evicted organisation signed."""
        proofs = (record.envelopes for record in self.evidence if record.about == "eviction")
        return {pair[0].organisation: pair for pair in proofs}

    def peer_histories(self) -> dict[str, History]:
        """Split a simulated gossip run into one history for each peer, by name.

        For any other run, the only entry is this history, under the peer's name or under "".
        """
        merges_by_peer: dict[str, list[Round]] = {}
        for record in self.rounds:
            if record.swarm:
                for name, merge in record.swarm.peers.items():
                    merges_by_peer.setdefault(name, []).append(merge)
        if not merges_by_peer:
            return {self.start.peer or "": self}
        return {
            name: History(
                self.store, self.start.model_copy(update={"peer": name}), heads=[], rounds=merges
            )
            for name, merges in merges_by_peer.items()
        }

    # Results

    def curve(self) -> dict[int, Metrics]:
        """Return the metrics of each version that was evaluated."""
        curve = {0: self.start.metrics}
        # Members report on the version that they started from, which is the one before the merge.
        curve |= {record.number - 1: record.reported for record in self.rounds if record.reported}
        curve |= {record.number: record.metrics for record in self.rounds if record.metrics}
        if self.finish:
            curve[len(self.rounds)] = self.finish.metrics
        return curve

    def summary(self) -> dict[str, Any]:
        """Return the content of ``summary.json``."""
        members = self.members()
        weights = sections.mean_weights(members, self.rounds)
        curve = self.curve()
        applied_merges = [record for record in self.rounds if not record.kept]
        summary = {
            "format": FORMAT,
            "run": self.start.run,
            "finished": self.finish is not None,
            "rounds": min(self.rounds_done, self.start.rounds),
            "merges": len(self.rounds),
            "seconds": self.seconds,
            "rounds_planned": self.start.rounds,
            "rules": list(dict.fromkeys(record.rule for record in self.rounds)),
            "filters": sections.filter_names(self.rounds),
            "f": sections.tolerated_attackers(self.rounds),
            "server_step": applied_merges[0].server_step if applied_merges else None,
            "initial": curve[0].model_dump(),
            "final": self.finish.figures if self.finish else None,
            "curve": [
                {"round": version, **metrics.model_dump()} for version, metrics in curve.items()
            ],
            "members": [
                member.model_dump(exclude={"key"}) | {"weight": weights[member.name]}
                for member in members
            ],
            "organisations": sections.organisations(weights, self.rounds, self.finish),
            **sections.events(self.rounds),
            "notes": self.start.notes,
            "scenario": self.start.scenario,
            "head": self.heads[-1],
        }
        if self.finish and self.finish.tests:
            summary["tests"] = {name: test.model_dump() for name, test in self.finish.tests.items()}
        if self.start.is_gossip:
            summary["gossip"] = sections.gossip(self.rounds, self.decision, self.evictions())
        summary["warnings"] = list(warnings(summary))
        return summary


def _parse_and_check(entry: Entry, history: History | None, location: str) -> Record:
    """Parse the entry that follows ``history``, and check its hash, its order and its signature."""

    def damaged(cause: str) -> DamagedError:
        return DamagedError(f"{location}: {cause}. Restore the ledger from a copy.")

    previous_head = history.heads[-1] if history else ""
    if entry.head != next_head(previous_head, entry.body):
        raise damaged("the hash chain is broken, so this record or one before it was changed")
    try:
        record = RECORD.validate_json(entry.body)
    except ValidationError:
        raise damaged(f"it is not a record of format {FORMAT}") from None

    # A ledger opens with its only Start, and nothing follows a Finish.
    if history is None and isinstance(record, Start):
        start = record
    elif history and not history.finish and not isinstance(record, Start):
        start = history.start
    else:
        raise damaged("it is out of order")

    if not is_signed(start.coordinator, "ledger head", entry.head, entry.signature):
        raise damaged("the coordinator did not sign it")
    return record
