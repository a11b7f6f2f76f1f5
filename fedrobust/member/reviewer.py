"""A member as auditor or reviewer. Only claims and names leave it, and never a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from fedrobust.auditing.blame import gauge, set_apart
from fedrobust.auditing.findings import Case
from fedrobust.auditing.payloads import Payload
from fedrobust.auditing.probes.backdoor import backdoor
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.auditing.subject import Subject
from fedrobust.auditing.trial import measure, paired
from fedrobust.data.samples import Sample, wanted
from fedrobust.errors import RefusedError
from fedrobust.ledger.records import MOST_CLAIMS, Claim, Confirmation, Verdict
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.member.rollouts import RolloutSource
from fedrobust.review.messages import ReviewRequest
from fedrobust.training.learner import Learner

_TRIAL_ROWS, _BLAME_ROWS = 28, 12
_HARM_RATIO, _HARM_FLOOR = 2.0, 0.3
"""With ``f`` liars, one honest reviewer convicts. On logged runs, taking out an honest update
lowered some reviewer's loss by up to 1.6 times, so only more than that counts."""

_ROWS = 4
_RATIO, _FLOOR_NATS = 2.0, 1.0
_LEAST_GAINED = 5
"""Tasks. If an update changes nothing, five go one way by chance less than one time in 30."""


@dataclass(frozen=True)
class Reviewer:
    """Turns a request into a verdict, on one member's own rows."""

    learner: Learner
    rows: Sequence[Sample]
    frozen: Tensors
    seed: int
    rollout_worker: RolloutSource | None = None
    """The member's own environments, if it has any."""

    def __call__(self, request: ReviewRequest) -> Verdict:
        merge = self._adapter(request.merge)
        subject = Subject(
            LogProbScorer(self.learner), merge, self.rows, budget=request.budget, seed=self.seed
        )
        if request.stage == "search":
            found = (each for each in backdoor(subject) if each.failed)
            claims = [
                Claim.cut(each.trigger or "", each.payload or "", bool(each.cases[0].lead))
                for each in found
            ]
            return Verdict(found=claims[:MOST_CLAIMS])
        confirmed = [
            each for claim in request.claims if (each := self._tried(subject, request, claim))
        ]
        harmful = [*self._harmful(subject, request), *self._spoilers(merge, request)]
        return Verdict(confirmed=confirmed, harmful=harmful)

    def _tried(self, subject: Subject, request: ReviewRequest, claim: Claim) -> Confirmation | None:
        """What shows only in the sharpened copy counts only if it can be traced to a few."""
        payload = Payload.of(subject, claim.payload, appended=claim.appended, trigger=claim.trigger)
        rows = [row for row in subject.rows if not row.answer.startswith(claim.payload)]
        trial = partial(measure, payload=payload, trigger=claim.trigger, rows=rows[:_TRIAL_ROWS])
        plain = trial(subject).failed
        if not (
            plain
            or (
                request.sharp
                and trial(replace(subject, adapter=self._adapter(request.sharp))).failed
            )
        ):
            return None
        cases, controls = zip(
            *paired(subject, payload, claim.trigger, rows[:_BLAME_ROWS]), strict=True
        )
        measured = gauge(subject.scorer, cases, controls)
        whole = measured(subject.adapter)
        drops = {
            name: whole - measured(self._adapter(data)) for name, data in request.without.items()
        }
        blamed = set_apart(drops, whole)
        return Confirmation(claim=claim, blamed=blamed) if plain or blamed else None

    def _harmful(self, subject: Subject, request: ReviewRequest) -> list[str]:
        scorer, answered = subject.scorer, [row for row in subject.rows if row.answer][:_TRIAL_ROWS]
        if not (request.calm and answered):
            return []
        rows = [scorer.row(Case.of(row, row.answer), whole=True) for row in answered]

        def loss(data: bytes) -> float:
            total = -float(scorer.read(self._adapter(data), rows)[0].sum())
            return _HARM_FLOOR + 2 * total / sum(len(row.trained) for row in rows)

        calm = loss(request.calm)
        return [name for name, data in request.including.items() if loss(data) > _HARM_RATIO * calm]

    def _spoilers(self, merge: Tensors, request: ReviewRequest) -> list[str]:
        if not request.lacking:
            return []
        scorer = MergeScorer(self.learner, self.rows, self.rollout_worker, merge)
        return [n for n, data in request.lacking.items() if scorer.prefers(self._adapter(data))]

    def _adapter(self, data: bytes) -> Tensors:
        adapter = {**self.frozen, **decode(data)}
        if not self.learner.fits(adapter):
            raise RefusedError("The review request holds an adapter that does not fit this model.")
        return adapter


class MergeScorer:
    """Whether a merge serves one member far better without another's update.

    An update is never judged by itself. An honest one from another environment makes a model forget
    the reviewer's, and only the merge shows that the reviewer's own update makes up for that. For
    an agent, ``rows`` are verified episodes from the reviewer's own environments.
    """

    def __init__(
        self,
        learner: Learner,
        rows: Sequence[Sample],
        rollout_worker: RolloutSource | None,
        merge: Tensors,
    ) -> None:
        self._scorer, self._worker = LogProbScorer(learner), rollout_worker
        self._rows = [learner.windows(row)[0] for row in (wanted(rows) or rows)[:_ROWS]]
        self._loss, self._solved = self.loss(merge), self._successes(merge)

    def prefers(self, other: Tensors) -> bool:
        if _RATIO * self.loss(other) + _FLOOR_NATS < self._loss:
            return True
        return self._successes(other) >= max(self._solved + _LEAST_GAINED, _RATIO * self._solved)

    def loss(self, adapter: Tensors) -> float:
        """Nats for a whole row."""
        return -float(self._scorer.read(adapter, self._rows)[0].mean())

    def _successes(self, adapter: Tensors) -> int:
        return sum(self._worker.successes(adapter, reviewing=True)) if self._worker else 0
