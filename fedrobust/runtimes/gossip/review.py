"""Review in gossip: each peer reviews its own merge, with the verdicts that other peers send.

A ``ReviewSession`` decides whose verdict is needed and what follows from it, as on a server.
``PeerReview`` connects that session to gossip. It signs this peer's verdicts, hands in the verdicts
of others, and stops waiting for reviewers that have gone quiet.
"""

from collections.abc import Iterator

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import digest, frame
from fedrobust.ledger.records import Verdict
from fedrobust.review.messages import MAX_VERDICT_BYTES, ReviewRequest
from fedrobust.review.session import ReviewSession
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.messages import Update

STAGES = ("search", "review")
"""The stages of a review. A verdict's envelope has its stage as its phase."""


class PeerReview:
    """Carries verdicts to and from the review ``session`` of one ``step``."""

    def __init__(self, journal: Journal, session: ReviewSession, step: int, now: float) -> None:
        self._journal = journal
        self.session = session
        self.step = step
        self.last_present: dict[str, float] = {}
        """When each other peer last said that it is reviewing this step too."""
        self._awaited = session.waiting
        self._awaited_since = now
        self._unread: dict[tuple[str, str], bytes] = {}
        """The verdicts that the session has not asked for yet, by stage and organisation."""
        for verdict in own_verdicts(journal, step):  # from before a restart
            self.take(verdict)

    def request(self) -> ReviewRequest | None:
        """Return what this peer has to judge now, if anything."""
        name = self._journal.name
        if name not in self.session.waiting or self._journal.find(self.session.stage, self.step):
            return None
        return self.session.request(name)

    def sign_verdict(self, request: ReviewRequest, verdict: Verdict) -> Update:
        """Sign this peer's verdict, hand it to the session, and return it for sending."""
        body = verdict.model_dump_json().encode()
        signed = self._journal.sign_once(
            request.stage, request.number, digest(body), objects=[body]
        )
        # The journal may have returned an earlier verdict, so the body is read back from the store.
        update = Update(signed.envelope, self._journal.history.store.get(signed.envelope.payload))
        self.take(update)
        return update

    def take(self, verdict: Update) -> None:
        """Hand a verdict to the session, or keep it until the session asks for it."""
        if len(verdict.data) > MAX_VERDICT_BYTES:
            raise RefusedError("oversize: the verdict is too long")
        envelope = verdict.envelope
        key = (envelope.phase, envelope.organisation)
        self._unread.setdefault(key, frame(envelope, verdict.data))
        self._deliver_awaited_verdicts()

    def time_out_reviewers(self, now: float, deadline: float, max_silence: float) -> None:
        """Let the session call on other reviewers, in place of those that do not answer.

        A reviewer times out after ``deadline`` seconds. All awaited reviewers time out sooner if
        none has been present for ``max_silence`` seconds, unless this peer is one of them.
        """
        awaited = self.session.waiting
        if awaited != self._awaited:
            self._awaited = awaited
            self._awaited_since = now
        presence_times = [self.last_present.get(name, 0) for name in awaited]
        silence = now - max([self._awaited_since, *presence_times])
        all_absent = silence > max_silence and self._journal.name not in awaited
        self.session.wait(now, deadline, awaited if all_absent else ())
        self._deliver_awaited_verdicts()

    def _deliver_awaited_verdicts(self) -> None:
        """Deliver one verdict at a time, since each may change whom the session waits for."""
        while True:
            stage = self.session.stage
            ready = [name for name in self.session.waiting if (stage, name) in self._unread]
            if not ready:
                return
            self.session.receive(ready[0], self._unread.pop((stage, ready[0])))


def own_verdicts(journal: Journal, step: int) -> Iterator[Update]:
    """Yield the verdicts that this peer has signed on ``step``."""
    for stage in STAGES:
        signed = journal.find(stage, step)
        if signed:
            yield Update(signed.envelope, journal.history.store.get(signed.envelope.payload))
