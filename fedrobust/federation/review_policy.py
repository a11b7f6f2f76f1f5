"""``ReviewPolicy``: when a merge is reviewed, and what follows from the review.

There are three reasons for a review, and most merges have none of them:

- A search for backdoors is due (``defence.auditors``).
- An update is *outsized*: it is far longer than the usual one, and the rule has given it weight.
- Every update is due to be *scored* (``defence.score_every``): reviewers compare the merge with and
  without it.

A review can have three results:

- An update is *vetoed*, and so left out of this merge.
- A member is *quarantined*, and so left out of the next merges.
- The merge is *held back*, because it has a backdoor.

``review/session.py`` runs the review itself, and ``rounds.py`` applies the results.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from fedrobust import seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.sampling import max_hostile_in_sample
from fedrobust.federation.defence import MAX_COMPARED, Defence
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Claim, Review, Round
from fedrobust.lora.vector import Vector
from fedrobust.review.contributions import amplify, apply_step, sum_contributions
from fedrobust.review.messages import ReviewRequest
from fedrobust.review.roles import Capabilities, count_strikes, review_draw
from fedrobust.review.session import ReviewContext, ReviewSession

_OUTSIZED_MULTIPLE = 2.0
_FIRST_VETO_QUARANTINE = 2
"""The merges of quarantine for a harmful update. Each earlier quarantine doubles this."""
_MAX_REVIEWERS = 32
"""If more members offer to review, a random sample of this size is taken."""


@dataclass(frozen=True)
class MergeUnderReview:
    """A merge that is not stored yet, with what the policy needs from its pipeline."""

    record: Round
    model: bytes
    norms: Mapping[str, float]
    """The norm of each update's step."""
    steps: Callable[[], Mapping[str, Vector]]
    """Computes what each update adds to the model that it started from."""
    merge_without: Callable[[Collection[str]], bytes]
    """Makes the merge again, with no weight for the given members."""


@dataclass(frozen=True)
class Judgement:
    """What follows from a finished review."""

    review: Review
    """The ledger's record of the review, with its vetoes and its quarantines."""
    convicted: list[str]
    """The members that are quarantined for a backdoor."""
    holds_back: bool
    """Whether the merge has a backdoor, and so must not become the next version."""


@dataclass(frozen=True)
class ReviewPolicy:
    """The decisions before and after a review, for a server and for a gossip peer alike."""

    history: History
    defence: Defence
    rule: Chain
    secret: str | None
    """The coordinator's secret, or None in gossip. Peers share no secret, so their roles follow
    from the run and the step. Everybody can foresee those, and nobody can bias them."""
    capabilities: dict[str, Capabilities] = field(default_factory=dict)
    """What each member offers. The caller keeps it up to date. A missing member offers all."""

    # Before the review

    def convene(
        self, merge: MergeUnderReview, keys: Mapping[str, Sequence[str]]
    ) -> ReviewSession | None:
        """Open a review of ``merge`` among the members in ``keys``. None if no review is due."""
        record = merge.record
        f = self.rule.tolerated(len(keys))
        auditors = self._count_auditors(record)
        outsized = _outsized_updates(merge.norms, record.weights)[:f]
        # An outsized update would make every other merge look bad, so it is reviewed by itself.
        scored = [] if outsized else self._updates_to_score(record, f)
        # Merges with and without an update give it away. So an update that is not shared with
        # reviewers is in every merge that they see, and cannot be judged.
        outsized = [name for name in outsized if self._shares_updates(name)][:MAX_COMPARED]
        if not auditors and not outsized and not scored:
            return None

        scale = self.history.start.scale
        contributions = self._shared_contributions(merge) if auditors else {}
        request = ReviewRequest(
            stage="review",
            number=record.sequence,
            merge=merge.model,
            budget=self.defence.audit_budget,
            claims=self._earlier_claims() if auditors else [],
            without_outsized=merge.merge_without(outsized) if outsized else None,
            with_one_outsized={
                name: merge.merge_without(set(outsized) - {name}) for name in outsized
            },
            leave_one_out={name: merge.merge_without([name]) for name in scored},
            amplified=amplify(merge.model, contributions, f, scale),
        )

        def make_without_contribution() -> dict[str, bytes]:
            return {
                name: apply_step(merge.model, -contribution, scale)
                for name, contribution in contributions.items()
            }

        available = self._available_members(keys, record)
        reviewers, liars = self._choose_reviewers(available, f, record)
        context = ReviewContext(
            run=self.history.start.run,
            keys=keys,
            f=f,
            capabilities=available,
            reviewers=reviewers,
            liars=liars,
            strikes=count_strikes(self.history),
            draw=self._draw(record),
            auditors=auditors,
            request=request,
            make_without_contribution=make_without_contribution,
        )
        return ReviewSession(context)

    def _count_auditors(self, record: Round) -> int:
        """How many members are to search this merge for backdoors. It is 0 if no search is due."""
        if self.defence.auditors and self._search_is_due(record.rounds_done):
            return self.defence.auditors
        return 0

    def _search_is_due(self, rounds_done: int) -> bool:
        """Whether to search the merge after which ``rounds_done`` planned rounds are done."""
        history = self.history
        done_before = history.rounds_done

        # Peers cannot go back together. So their last search comes half-way, and the remaining
        # steps mend what a conviction costs.
        planned = history.start.rounds
        last_search_round = planned if self.secret else (planned + 1) // 2
        if done_before < last_search_round <= rounds_done:
            return True

        interval = self.defence.audit_every
        if interval and rounds_done // interval > done_before // interval:
            return True

        # A server repeats a search that got too few verdicts.
        if not self.secret or not history.rounds:
            return False
        last_review = history.rounds[-1].review
        return last_review is not None and last_review.inconclusive

    def _updates_to_score(self, record: Round, f: int) -> list[str]:
        """If scoring is due, the members whose updates have weight and are shared."""
        interval = self.defence.score_every
        if not f or not interval or record.sequence % interval != 0:
            return []
        names = [
            name for name, weight in record.weights.items() if weight and self._shares_updates(name)
        ]
        return self._sample(names, MAX_COMPARED, record)

    def _shared_contributions(self, merge: MergeUnderReview) -> dict[str, Vector]:
        """The summed steps of each member that shares its updates."""
        if self.history.start.hides_updates:
            return {}
        contributions = sum_contributions(self.history, merge.record, merge.steps())
        return {name: total for name, total in contributions.items() if self._shares_updates(name)}

    def _earlier_claims(self) -> list[Claim]:
        """The backdoors that earlier reviews have upheld. Every search tests them again."""
        claims = []
        for review in self._earlier_reviews():
            claims += [upheld.claim for upheld in review.upheld]
        return list(dict.fromkeys(claims))

    def _available_members(self, names: Collection[str], record: Round) -> dict[str, Capabilities]:
        """The members that may be called, each with its capabilities."""
        unavailable = set(self.history.quarantined())
        # Only a server leaves out the silent. Peers differ in whom they have heard, and they must
        # all call the same members.
        if self.secret:
            unavailable.update(record.silent)
        return {name: self._capabilities_of(name) for name in names if name not in unavailable}

    def _choose_reviewers(
        self, available: Mapping[str, Capabilities], f: int, record: Round
    ) -> tuple[list[str], int]:
        """Returns the members that may be called to review, and how many of them may be hostile."""
        willing = [name for name in available if "reviewer" in available[name].roles]
        reviewers = self._sample(willing, _MAX_REVIEWERS, record)
        if len(reviewers) == len(willing):
            return reviewers, f
        return reviewers, max_hostile_in_sample(len(willing), min(f, len(willing)), len(reviewers))

    def _draw(self, record: Round) -> str:
        """The random seed of this merge's review."""
        if self.secret is None:
            return digest(f"{self.history.start.run} {record.sequence}".encode())
        return review_draw(self.secret, 1 + len(self._earlier_reviews()))

    def _sample(self, names: list[str], limit: int, record: Round) -> list[str]:
        """All of ``names``, or ``limit`` of them at random if there are more."""
        if len(names) <= limit:
            return names
        shuffled = seeds.generator(self._draw(record), "sample").permutation(sorted(names))
        return shuffled[:limit].tolist()

    # After the review

    def judge(self, session: ReviewSession, record: Round) -> Judgement:
        """Decide who is quarantined after a finished review, and whether the merge is held back.

        A backdoor that is traced to nobody holds the merge back only with ``2f + 1`` confirmations.
        Otherwise, the liars and one mistaken reviewer could undo a whole run.
        """
        review = session.tally()
        backdoor_is_certain = any(
            session.is_overwhelming(len(upheld.by)) for upheld in review.upheld
        )
        blamed = _blamed_members(review)
        if backdoor_is_certain and not blamed:
            blamed = self._unshared_suspects(record, session.f)

        lengths = self._quarantine_lengths(session, review, blamed)
        last_merges = self._quarantine_ends(lengths, record, session.f)
        convicted = [name for name in last_merges if name in blamed]
        return Judgement(
            review=review.model_copy(update={"quarantined": last_merges}),
            convicted=convicted,
            holds_back=bool(convicted) or backdoor_is_certain,
        )

    def _unshared_suspects(self, record: Round, f: int) -> list[str]:
        """Who is to blame for a backdoor that no shared update explains.

        That is the members that do not share their updates, but nobody if they are over ``f``.
        """
        suspects = []
        for merge in [*self.history.lineage(self.history.last_passed_version), record]:
            for name in merge.updates:
                if name not in suspects and not self._shares_updates(name):
                    suspects.append(name)
        return suspects if len(suspects) <= f else []

    def _quarantine_lengths(
        self, session: ReviewSession, review: Review, blamed: Sequence[str]
    ) -> dict[str, int]:
        """How many merges each member deserves to be left out of, with the ``blamed`` first.

        ``f + 1`` objections veto an update, and it takes one more to quarantine its sender.
        """
        full_length = self.defence.quarantine or self.history.start.rounds
        lengths = dict.fromkeys(blamed, full_length)
        for name, objectors in review.harmful.items():
            if name not in lengths and session.convicts(len(objectors)):
                earlier_count = sum(name in past.quarantined for past in self._earlier_reviews())
                lengths[name] = min(full_length, _FIRST_VETO_QUARANTINE * 2**earlier_count)
        return lengths

    def _quarantine_ends(self, lengths: Mapping[str, int], record: Round, f: int) -> dict[str, int]:
        """The last merge that each member is left out of.

        At most ``f`` members are in quarantine at once. The free places go to the first members in
        ``lengths``.
        """
        in_quarantine = self.history.quarantined()
        free_places = max(0, f - len(in_quarantine))
        newcomers = [name for name in lengths if name not in in_quarantine][:free_places]
        return {
            name: record.number + length
            for name, length in lengths.items()
            if name in newcomers or name in in_quarantine
        }

    # Look-ups

    def _earlier_reviews(self) -> list[Review]:
        return [record.review for record in self.history.rounds if record.review]

    def _capabilities_of(self, name: str) -> Capabilities:
        return self.capabilities.get(name, Capabilities())

    def _shares_updates(self, name: str) -> bool:
        return self._capabilities_of(name).shares_updates and not self.history.start.hides_updates


def _outsized_updates(norms: Mapping[str, float], weights: Mapping[str, float]) -> list[str]:
    """The senders of the outsized updates, with the strongest pull on the model first.

    An update's pull is its norm times its weight. An update is outsized if its norm is over twice
    the median, and its pull is over twice that of a median update with an even share.
    """
    if not norms:
        return []
    n = len(norms)
    max_pull = _OUTSIZED_MULTIPLE * median(norms.values()) / n
    max_norm = max_pull * n
    pulls = {name: norm * weights.get(name, 0) for name, norm in norms.items()}
    outsized = [name for name in norms if pulls[name] > max_pull and norms[name] > max_norm]
    return sorted(outsized, key=lambda name: -pulls[name])


def _blamed_members(review: Review) -> list[str]:
    """The members that are blamed for an upheld claim, those with the most accusers first."""
    accuser_counts = {}
    for upheld in review.upheld:
        for name, accusers in upheld.blamed.items():
            accuser_counts[name] = len(accusers)
    return sorted(accuser_counts, key=lambda name: -accuser_counts[name])
