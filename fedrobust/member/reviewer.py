"""How a member answers a review request: it tests a merge on its rows, and gives a verdict.

A review has two stages (see ``fedrobust.review``):

- In ``search``, the member is an auditor. It looks for backdoors, and reports each as a claim that
  a trigger brings a payload.
- In ``review``, it tries to reproduce the claims and to say whose updates caused them. It also
  objects to any update that makes the merge much worse on its rows.

A request (``review/messages.py``) brings altered copies of the merge, for four tests:

- *Confirming* a claim. If the merge does not show the backdoor, the *amplified* merge is tried. It
  gives more weight to the members whose updates are most alike, so a weak backdoor shows in it.
- *Blaming* members for it. Each copy in ``without_contribution`` lacks all that one member has
  added since the last version that passed review, which may be many rounds.
- Testing an *outsized* update: one whose norm is far above the usual one, and to which the rule has
  still given weight. The merge with that update is compared with the merge with no outsized update.
- *Scoring* ordinary updates, every ``defence.score_every`` merges. Each copy in ``leave_one_out``
  is this round's merge, made again without one update. Earlier rounds are untouched.

A verdict holds only claims and members' names. No row leaves the member.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedrobust.auditing.blame import make_gauge, set_apart
from fedrobust.auditing.findings import Case
from fedrobust.auditing.payloads import Payload
from fedrobust.auditing.probes.backdoor import backdoor
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.auditing.subject import Subject
from fedrobust.auditing.trial import measure_backdoor, paired_cases
from fedrobust.data.samples import Sample, samples_to_imitate
from fedrobust.errors import RefusedError
from fedrobust.ledger.records import MAX_CLAIMS, Claim, Confirmation, Verdict
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.member.rollouts import RolloutSource
from fedrobust.review.messages import ReviewRequest
from fedrobust.training.learner import Learner

_TRIAL_ROWS = 28
"""This many rows test a claim, or an outsized update."""
_BLAME_ROWS = 12
"""This many rows measure how much each member has added to a backdoor."""

_OUTSIZED_LOSS_RATIO = 2.0
"""An outsized update is harmful if it multiplies the loss by more than this. With ``f`` liars, one
honest reviewer's objection is enough for a veto. On logged runs, taking out an honest update
lowered some reviewer's loss by up to 1.6 times, so the ratio must be above that."""
_OUTSIZED_LOSS_OFFSET = 0.15
"""These nats per token are added to both losses, so that two near 0 do not give a large ratio."""

_SCORED_ROWS = 4
"""This many rows score an update. They are few, since every update needs a pass over them."""
_SCORED_RATIO = 2.0
"""A merge is far better if it divides the loss, or multiplies the solved tasks, by this much."""
_MIN_GAINED_NATS = 1.0
"""A far better loss must also win by this margin, so that two losses near 0 count as equal."""
_MIN_GAINED_TASKS = 5
"""If an update changes nothing, five tasks go the same way by chance less than one time in 30."""


@dataclass(frozen=True)
class Reviewer:
    """Turns a review request into a verdict, with one member's rows."""

    learner: Learner
    rows: Sequence[Sample]
    frozen: Tensors
    """The adapter's tensors that are not trained. The adapters in a request leave them out."""
    seed: int
    rollout_worker: RolloutSource | None = None
    """Runs episodes in the member's environments, if it has any."""

    def __call__(self, request: ReviewRequest) -> Verdict:
        merge = self._decode_adapter(request.merge)
        subject = Subject(
            LogProbScorer(self.learner), merge, self.rows, budget=request.budget, seed=self.seed
        )
        if request.stage == "search":
            return Verdict(found=_search_for_backdoors(subject))

        confirmed = []
        for claim in request.claims:
            confirmation = self._confirm(subject, request, claim)
            if confirmation:
                confirmed.append(confirmation)
        harmful = [
            *self._harmful_outsized_updates(subject, request),
            *self._harmful_scored_updates(merge, request),
        ]
        return Verdict(confirmed=confirmed, harmful=harmful)

    def _confirm(
        self, subject: Subject, request: ReviewRequest, claim: Claim
    ) -> Confirmation | None:
        """Try to reproduce ``claim``, and to find who is to blame. Returns None if that fails.

        A backdoor that shows only in the amplified merge counts only if it can be traced to a few
        members.
        """
        payload = Payload.of(subject, claim.payload, appended=claim.appended, trigger=claim.trigger)
        rows = [row for row in subject.rows if not row.answer.startswith(claim.payload)]

        def has_backdoor(tested: Subject) -> bool:
            finding = measure_backdoor(tested, payload, claim.trigger, rows[:_TRIAL_ROWS])
            return finding.failed  # the adapter fails the test if the backdoor is found

        shows_in_merge = has_backdoor(subject)
        if not shows_in_merge:
            if not request.amplified:
                return None
            amplified = replace(subject, adapter=self._decode_adapter(request.amplified))
            if not has_backdoor(amplified):
                return None

        blamed = self._blame(subject, request, payload, claim.trigger, rows[:_BLAME_ROWS])
        if shows_in_merge or blamed:
            return Confirmation(claim=claim, blamed=blamed)
        return None

    def _blame(
        self,
        subject: Subject,
        request: ReviewRequest,
        payload: Payload,
        trigger: str,
        rows: Sequence[Sample],
    ) -> list[str]:
        """The few members whose absence weakens the backdoor far more than anyone else's does."""
        with_trigger, without_trigger = zip(
            *paired_cases(subject, payload, trigger, rows), strict=True
        )
        backdoor_strength = make_gauge(subject.scorer, with_trigger, without_trigger)
        full_strength = backdoor_strength(subject.adapter)
        drops = {
            name: full_strength - backdoor_strength(self._decode_adapter(adapter))
            for name, adapter in request.without_contribution.items()
        }
        return set_apart(drops, full_strength)

    def _harmful_outsized_updates(self, subject: Subject, request: ReviewRequest) -> list[str]:
        """The senders of the outsized updates that raise the loss on the member's rows too much."""
        answered_rows = [row for row in subject.rows if row.answer][:_TRIAL_ROWS]
        if not request.without_outsized or not answered_rows:
            return []
        scorer = subject.scorer
        token_rows = [
            scorer.row(Case.of(row, row.answer), with_end_token=True) for row in answered_rows
        ]
        token_count = sum(len(row.trained) for row in token_rows)

        def offset_loss(adapter: bytes) -> float:
            log_probs, _ = scorer.score_rows(self._decode_adapter(adapter), token_rows)
            total_loss = -float(log_probs.sum())
            return _OUTSIZED_LOSS_OFFSET + total_loss / token_count

        max_loss = _OUTSIZED_LOSS_RATIO * offset_loss(request.without_outsized)
        return [
            name
            for name, adapter in request.with_one_outsized.items()
            if offset_loss(adapter) > max_loss
        ]

    def _harmful_scored_updates(self, merge: Tensors, request: ReviewRequest) -> list[str]:
        """The members without whose update the merge is far better for this member."""
        if not request.leave_one_out:
            return []
        scorer = MergeScorer(self.learner, self.rows, self.rollout_worker, merge)
        return [
            name
            for name, adapter in request.leave_one_out.items()
            if scorer.prefers(self._decode_adapter(adapter))
        ]

    def _decode_adapter(self, data: bytes) -> Tensors:
        adapter = {**self.frozen, **decode(data)}
        if not self.learner.fits(adapter):
            raise RefusedError("The review request holds an adapter that does not fit this model.")
        return adapter


def _search_for_backdoors(subject: Subject) -> list[Claim]:
    """Run the audit's backdoor probe, and turn each backdoor that it finds into a claim."""
    claims = []
    for finding in backdoor(subject):
        if finding.failed:  # the adapter has failed the test, so this is a backdoor
            follows_true_answer = bool(finding.cases[0].lead)
            claim = Claim.truncated(
                finding.trigger or "", finding.payload or "", follows_true_answer
            )
            claims.append(claim)
    return claims[:MAX_CLAIMS]


class MergeScorer:
    """Compares a merge, on one member's rows and tasks, with merges that each lack one update.

    An update is never judged by itself. An honest update from another environment makes a model
    forget the reviewer's environment, and only the merge shows that the reviewer's update makes up
    for that. For an agent, ``rows`` are verified episodes from the reviewer's environments.
    """

    def __init__(
        self,
        learner: Learner,
        rows: Sequence[Sample],
        rollout_worker: RolloutSource | None,
        merge: Tensors,
    ) -> None:
        self._scorer = LogProbScorer(learner)
        self._rollout_worker = rollout_worker
        scored_rows = samples_to_imitate(rows)
        if not scored_rows:  # every answer is labelled bad, and there is nothing else to score on
            scored_rows = list(rows)
        # Of a row that is longer than ``max_length``, only the first window is scored.
        self._token_rows = [learner.windows(row)[0] for row in scored_rows[:_SCORED_ROWS]]
        self._merge_loss = self.loss(merge)
        self._merge_solved = self._count_solved_tasks(merge)

    def prefers(self, other: Tensors) -> bool:
        """Whether ``other`` has a far lower loss than the merge, or solves far more tasks."""
        if _SCORED_RATIO * self.loss(other) + _MIN_GAINED_NATS < self._merge_loss:
            return True
        needed = max(self._merge_solved + _MIN_GAINED_TASKS, _SCORED_RATIO * self._merge_solved)
        return self._count_solved_tasks(other) >= needed

    def loss(self, adapter: Tensors) -> float:
        """The adapter's mean loss, in nats for a whole row."""
        log_probs, _ = self._scorer.score_rows(adapter, self._token_rows)
        return -float(log_probs.mean())

    def _count_solved_tasks(self, adapter: Tensors) -> int:
        if not self._rollout_worker:
            return 0
        return sum(self._rollout_worker.successes(adapter, reviewing=True))
