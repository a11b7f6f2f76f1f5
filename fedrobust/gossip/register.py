"""Who takes part, as one peer knows it: the roster, less those proven to equivocate."""

from collections.abc import Iterator

from pydantic import ValidationError

from fedrobust.errors import RefusedError
from fedrobust.gossip.directory import Directory
from fedrobust.gossip.journal import Journal
from fedrobust.gossip.messages import Message, Proof, RosterNews, Status
from fedrobust.gossip.witness import Witness, is_proof
from fedrobust.ledger.records import Enrolment, Evidence
from fedrobust.membership.envelope import Envelope
from fedrobust.membership.roster import Roster


class Register:
    def __init__(self, journal: Journal, first: Directory) -> None:
        self._journal, self._witness, history = journal, Witness(), journal.history
        later = (Directory(version.keys(), version.number) for _, version in history.enrolments)
        self.directories = [first, *later]
        self.proofs = {name: Proof(pair) for name, pair in history.evictions().items()}

    @property
    def directory(self) -> Directory:
        return self.directories[-1]

    def counts(self, name: str) -> bool:
        return name in self.directory.keys and name not in self.proofs

    def witness(self, envelope: Envelope) -> bool:
        """Whether it is genuine and of this run. If it contradicts another, its signer goes."""
        run = self._journal.history.start.run
        if envelope.run.partition("/")[0] != run or not self.directory.is_genuine(envelope):
            return False
        if earlier := self._witness.conflict(envelope):
            self.take_proof(Proof([earlier, envelope]))
        return True

    def take_proof(self, proof: Proof) -> None:
        """A bad one is no fault: its key may have left the roster since the sender saw it."""
        name, run = proof.envelopes[0].organisation, self._journal.history.start.run
        if name not in self.proofs and is_proof(proof.envelopes, run, self.directory):
            self._journal.keep(Evidence(about="eviction", envelopes=list(proof.envelopes)))
            self.proofs[name] = proof

    def take_news(self, news: RosterNews) -> None:
        try:
            self.enrol(Roster.model_validate_json(news.data))
        except (ValidationError, RefusedError):  # the cause would quote the sender's own words
            raise RefusedError("a roster that no quorum has signed as the next") from None

    def enrol(self, roster: Roster) -> None:
        """Take up a later roster. Only the new versions' signatures cost anything to check."""
        known = self._journal.history.roster
        if known is None or not roster.versions:
            raise RefusedError("a roster where none can be used")
        for version in roster.after(known):
            version.check(known.latest)
            self._journal.keep(Enrolment(version=version))
            self.directories.append(Directory(version.keys(), version.number))
            known, self._witness = Roster(versions=[*known.versions, version]), Witness()

    def news_for(self, status: Status) -> Iterator[Message]:
        yield from (self.proofs[name] for name in sorted(self.proofs.keys() - status.evicted))
        if status.roster < self.directory.version and (roster := self._journal.history.roster):
            yield RosterNews(self.directory.version, roster.model_dump_json().encode())

    def is_behind(self, status: Status) -> bool:
        return status.roster > self.directory.version or bool(
            {*status.evicted} - self.proofs.keys()
        )
