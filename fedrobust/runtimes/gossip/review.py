"""``PeerReview``: a peer reviews its own merge, with the verdicts that others gossip."""

from collections.abc import Iterator

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import digest, frame
from fedrobust.ledger.records import Verdict
from fedrobust.review.messages import MOST_VERDICT_BYTES, ReviewRequest
from fedrobust.review.session import ReviewSession
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.messages import Update

STAGES = ("search", "review")


class PeerReview:
    """Carries verdicts to and from the ``session`` of one ``step``."""

    def __init__(self, journal: Journal, session: ReviewSession, step: int, now: float) -> None:
        self._journal, self.session, self.step = journal, session, step
        self.present: dict[str, float] = {}
        """When each other peer last said that it is in this review too."""
        self._called, self._held = (now, session.waiting), dict[tuple[str, str], bytes]()
        for own in verdicts_for(journal, step):  # after a restart
            self.take(own)

    def request(self) -> ReviewRequest | None:
        """What this peer has to judge now, if anything."""
        name, session = self._journal.name, self.session
        due = name in session.waiting and not self._journal.find(session.stage, self.step)
        return session.request(name) if due else None

    def judged(self, request: ReviewRequest, verdict: Verdict) -> Update:
        body, journal = verdict.model_dump_json().encode(), self._journal
        sent = journal.sign_once(
            request.stage, request.number, digest(body), objects=[body]
        ).envelope
        self.take(own := Update(sent, journal.history.store.get(sent.payload)))
        return own

    def take(self, verdict: Update) -> None:
        """A verdict that comes before this peer has called for it is kept until then."""
        sent = verdict.envelope
        if len(verdict.data) > MOST_VERDICT_BYTES:
            raise RefusedError("oversize: the verdict is too long")
        self._held.setdefault((sent.phase, sent.organisation), frame(sent, verdict.data))
        self._hand_in()

    def wait(self, now: float, deadline: float, quiet: float) -> None:
        """Call others after the ``deadline``, or when all who are due have been ``quiet``."""
        if self._called[1] != (waiting := self.session.waiting):
            self._called = now, waiting
        last = max([self._called[0], *(self.present.get(name, 0) for name in waiting)])
        gone = self._journal.name not in waiting and now - last > quiet
        self.session.wait(now, deadline, waiting if gone else ())
        self._hand_in()

    def _hand_in(self) -> None:
        session = self.session
        while due := [name for name in session.waiting if (session.stage, name) in self._held]:
            session.receive(due[0], self._held.pop((session.stage, due[0])))


def verdicts_for(journal: Journal, step: int) -> Iterator[Update]:
    """What a peer has itself said of ``step``."""
    for stage in STAGES:
        if stored := journal.find(stage, step):
            yield Update(stored.envelope, journal.history.store.get(stored.envelope.payload))
