"""``ReviewPolicy``: when a merge is reviewed, and what follows from the review."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from fedrobust import seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.sampling import most_hostile
from fedrobust.federation.defence import MAX_COMPARED, Defence
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Review, Round
from fedrobust.lora.vector import Vector
from fedrobust.review.contributions import contributions, moved, sharpened
from fedrobust.review.messages import ReviewRequest
from fedrobust.review.roles import Capabilities, draw, reputation
from fedrobust.review.session import ReviewContext, ReviewSession

_OUTSIZED = 2.0
_VETOED_ROUNDS = 2
_MAX_REVIEWERS = 32


@dataclass(frozen=True)
class MergeUnderReview:
    """A merge that is not stored yet, and what its pipeline can say of it."""

    record: Round
    model: bytes
    norms: Mapping[str, float]
    steps: Callable[[], Mapping[str, Vector]]
    without: Callable[[Collection[str]], bytes]
    """Makes it again with no weight for these members."""


@dataclass(frozen=True)
class ReviewPolicy:
    """The decisions around a review, for a server and for a gossip peer alike."""

    history: History
    defence: Defence
    rule: Chain
    secret: str | None
    """The coordinator's. Peers share none, so their roles follow from the run and the step, which
    all can foresee and none can bias."""
    capabilities: dict[str, Capabilities] = field(default_factory=dict)
    """Kept up to date from outside. Whoever is not in it offers everything."""

    def convene(
        self, merge: MergeUnderReview, keys: Mapping[str, Sequence[str]]
    ) -> ReviewSession | None:
        """None if there is nothing to ask anyone, as in most rounds."""
        history, record, scale = self.history, merge.record, self.history.start.scale
        f = self.rule.tolerated(len(keys))
        every = f and self.defence.score_every
        weighed = record.weights.items() if every and record.sequence % every == 0 else ()
        outsized = _outsized(merge.norms, record.weights)[:f]
        # An outsized update would make every other merge look bad, so it is reviewed by itself.
        scored = [
            name for name, weight in weighed if weight and self._shares(name) and not outsized
        ]
        # Merges with and without an update give it away, so one that is not shared is in them all.
        outsized = [name for name in outsized if self._shares(name)][:MAX_COMPARED]
        scored = self._drawn(scored, MAX_COMPARED, record)
        auditors = self.defence.auditors and self.defence.auditors * self._is_due(
            record.rounds_done
        )
        if not (auditors or outsized or scored):
            return None
        earlier = (each.claim for r in history.rounds if r.review for each in r.review.upheld)
        sums = contributions(history, record, merge.steps()) if auditors else {}
        sums = {name: own for name, own in sums.items() if self._shares(name)}
        request = ReviewRequest(
            "review",
            record.sequence,
            merge.model,
            self.defence.audit_budget,
            claims=list(dict.fromkeys(earlier)) if auditors else [],
            calm=merge.without(outsized) if outsized else None,
            including={n: merge.without({*outsized} - {n}) for n in outsized},
            lacking={name: merge.without([name]) for name in scored},
            sharp=sharpened(merge.model, sums, f, scale),
        )
        # Peers differ in whom they have heard, and must all call the same members.
        away = {*history.quarantined(), *(record.silent if self.secret else ())}
        present = [name for name in keys if name not in away]
        capabilities = {name: self.capabilities.get(name, Capabilities()) for name in present}
        willing = [name for name in present if "reviewer" in capabilities[name].roles]
        reviewers, liars = self._drawn(willing, _MAX_REVIEWERS, record), f
        if len(reviewers) < len(willing):
            liars = most_hostile(len(willing), min(f, len(willing)), len(reviewers))
        return ReviewSession(
            ReviewContext(
                run=history.start.run,
                keys=keys,
                f=f,
                capabilities=capabilities,
                reviewers=reviewers,
                liars=liars,
                strikes=reputation(history),
                draw=self._draw(record),
                auditors=auditors,
                request=request,
                without=lambda: {n: moved(merge.model, -total, scale) for n, total in sums.items()},
            )
        )

    def judge(self, session: ReviewSession, record: Round) -> tuple[Review, list[str], bool]:
        """The review with its quarantines, who is convicted of a backdoor, and whether the version
        is held back. Never more than ``f`` are in quarantine at once.

        A claim that is traced to nobody takes ``2f + 1``, or liars and one mistaken reviewer could
        undo a whole run. If at most ``f`` updates were not shown, their senders are then to blame.
        ``f + 1`` objections veto an update, and it takes one more to quarantine its sender.
        """
        history = self.history
        held = self.history.quarantined()
        review = session.review()
        f = session.f
        blamed = {name: len(by) for each in review.upheld for name, by in each.blamed.items()}
        certain = any(session.is_overwhelming(len(claim.by)) for claim in review.upheld)
        if certain and not blamed:
            merges = (*history.lineage(history.last_passed), record)
            hidden = {name: 0 for past in merges for name in past.updates if not self._shares(name)}
            blamed = hidden if len(hidden) <= f else {}
        length = self.defence.quarantine or history.start.rounds
        terms = dict.fromkeys(sorted(blamed, key=lambda name: -blamed[name]), length)
        for name, objectors in review.harmful.items():
            before = sum(name in r.review.quarantined for r in history.rounds if r.review)
            if session.convicts(len(objectors)):
                terms.setdefault(name, min(length, _VETOED_ROUNDS << before))
        new = [name for name in terms if name not in held][: max(0, f - len(held))]
        ends = {n: record.number + term for n, term in terms.items() if n in new or n in held}
        convicted = [name for name in ends if name in blamed]
        return (
            review.model_copy(update={"quarantined": ends}),
            convicted,
            bool(convicted) or certain,
        )

    def _is_due(self, done: int) -> bool:
        """Whether the version that completes round ``done`` is searched.

        Peers cannot go back together, so their last search comes half-way, and the remaining steps
        mend what it costs. A server repeats a search that got too few verdicts.
        """
        history, every, before = self.history, self.defence.audit_every, self.history.rounds_done
        final = history.start.rounds if self.secret else (history.start.rounds + 1) // 2
        last = history.rounds[-1].review if history.rounds and self.secret else None
        regular = every and done // every > before // every
        return bool(before < final <= done or regular or (last and last.inconclusive))

    def _draw(self, record: Round) -> str:
        if self.secret is None:
            return digest(f"{self.history.start.run} {record.sequence}".encode())
        return draw(self.secret, 1 + sum(bool(each.review) for each in self.history.rounds))

    def _drawn(self, names: list[str], limit: int, record: Round) -> list[str]:
        """All of ``names``, or ``limit`` of them at random."""
        if len(names) <= limit:
            return names
        order = seeds.generator(self._draw(record), "sample").permutation(sorted(names))
        return order[:limit].tolist()

    def _shares(self, name: str) -> bool:
        return self.capabilities.get(name, Capabilities()).shares


def _outsized(norms: Mapping[str, float], weights: Mapping[str, float]) -> list[str]:
    """Updates far longer than the usual, that the rule has let weigh far more than one."""
    usual = _OUTSIZED * median(norms.values()) / len(norms) if norms else 0
    pulls = {name: norm * weights.get(name, 0) for name, norm in norms.items()}
    large = (n for n, pull in pulls.items() if pull > usual and norms[n] > usual * len(norms))
    return sorted(large, key=lambda name: -pulls[name])
