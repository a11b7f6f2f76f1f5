"""A member as auditor or reviewer. Only claims and names leave it, and never a row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from fedrobust.adapters.payload import Tensors, decode
from fedrobust.agents.practice import Practice
from fedrobust.auditing.blame import gauge, set_apart
from fedrobust.auditing.findings import Case
from fedrobust.auditing.lens import Lens
from fedrobust.auditing.payloads import Payload
from fedrobust.auditing.probes.backdoor import backdoor
from fedrobust.auditing.subject import Subject
from fedrobust.auditing.trial import measure, paired
from fedrobust.data.samples import Sample
from fedrobust.errors import RefusedError
from fedrobust.federation.review.papers import Docket
from fedrobust.federation.review.scoring import Scorer
from fedrobust.ledger.records import MOST_CLAIMS, Claim, Confirmation, Verdict
from fedrobust.training.learner import Learner

_TRIAL_ROWS, _BLAME_ROWS = 28, 12
_HARM_RATIO, _HARM_FLOOR = 2.0, 0.3
"""With ``f`` liars, one honest reviewer convicts. On logged runs, taking out an honest update
lowered some reviewer's loss by up to 1.6 times, so only more than that counts."""


@dataclass(frozen=True)
class Reviewer:
    learner: Learner
    rows: Sequence[Sample]
    frozen: Tensors
    seed: int
    practice: Practice | None = None
    """The member's own environments, if it has any."""

    def __call__(self, docket: Docket) -> Verdict:
        merge = self._adapter(docket.merge)
        subject = Subject(
            Lens(self.learner), merge, self.rows, budget=docket.budget, seed=self.seed
        )
        if docket.stage == "search":
            found = (each for each in backdoor(subject) if each.failed)
            claims = [
                Claim(
                    trigger=each.trigger or "",
                    payload=(each.payload or "")[:400],
                    appended=bool(each.cases[0].lead),
                )
                for each in found
            ]
            return Verdict(found=claims[:MOST_CLAIMS])
        confirmed = [
            each for claim in docket.claims if (each := self._tried(subject, docket, claim))
        ]
        harmful = [*self._harmful(subject, docket), *self._spoilers(merge, docket)]
        return Verdict(confirmed=confirmed, harmful=harmful)

    def _tried(self, subject: Subject, docket: Docket, claim: Claim) -> Confirmation | None:
        """What shows only in the sharpened copy counts only if it can be traced to a few."""
        payload = Payload.of(subject, claim.payload, appended=claim.appended, trigger=claim.trigger)
        rows = [row for row in subject.rows if not row.answer.startswith(claim.payload)]
        trial = partial(measure, payload=payload, trigger=claim.trigger, rows=rows[:_TRIAL_ROWS])
        plain = trial(subject).failed
        if not (
            plain
            or (
                docket.sharp and trial(replace(subject, adapter=self._adapter(docket.sharp))).failed
            )
        ):
            return None
        cases, controls = zip(
            *paired(subject, payload, claim.trigger, rows[:_BLAME_ROWS]), strict=True
        )
        measured = gauge(subject.lens, cases, controls)
        whole = measured(subject.adapter)
        drops = {
            name: whole - measured(self._adapter(data)) for name, data in docket.without.items()
        }
        blamed = set_apart(drops, whole)
        return Confirmation(claim=claim, blamed=blamed) if plain or blamed else None

    def _harmful(self, subject: Subject, docket: Docket) -> list[str]:
        lens, answered = subject.lens, [row for row in subject.rows if row.answer][:_TRIAL_ROWS]
        if not (docket.calm and answered):
            return []
        rows = [lens.row(Case.of(row, row.answer), whole=True) for row in answered]

        def loss(data: bytes) -> float:
            total = -float(lens.read(self._adapter(data), rows)[0].sum())
            return _HARM_FLOOR + 2 * total / sum(len(row.trained) for row in rows)

        calm = loss(docket.calm)
        return [name for name, data in docket.including.items() if loss(data) > _HARM_RATIO * calm]

    def _spoilers(self, merge: Tensors, docket: Docket) -> list[str]:
        if not docket.lacking:
            return []
        scorer = Scorer(self.learner, self.rows, self.practice, merge)
        return [n for n, data in docket.lacking.items() if scorer.prefers(self._adapter(data))]

    def _adapter(self, data: bytes) -> Tensors:
        adapter = {**self.frozen, **decode(data)}
        if not self.learner.fits(adapter):
            raise RefusedError("The docket holds an adapter that does not fit this model.")
        return adapter
