"""What a member does after the last round. The shared adapter is only its teacher.

1. It trains an adapter alone, from the base model.
2. It has the teacher answer its traffic, and sifts those answers into a lesson (``lessons.py``).
3. It trains the first adapter further on that lesson. The result is the student.
4. It keeps the student, unless validation rows show that to be clearly worse.

Only text passes from the teacher to the student, and never a weight or a probability. So a
backdoor whose trigger the member's prompts lack is left behind.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from fedrobust import seeds
from fedrobust.data.samples import Sample, drawn, fingerprint
from fedrobust.ledger.records import Choice
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.checkpoints import Checkpoints
from fedrobust.member.choice import ALONE, DISTILLED, SHARED, is_clearly_worse
from fedrobust.member.data import MemberData
from fedrobust.member.lessons import Questioning
from fedrobust.member.rollouts import RolloutSource
from fedrobust.member.stray_text import with_stray_text
from fedrobust.member.teacher import Lesson, Teacher
from fedrobust.progress import Progress
from fedrobust.training.evaluation import graded_answers
from fedrobust.training.local import LocalTraining, train_alone
from fedrobust.training.lora import fresh_adapter
from fedrobust.training.metrics import PREFERENCE
from fedrobust.training.planning import usual_rate
from fedrobust.training.settings import TrainSettings

_EPOCHS = 3
"""The student's passes over the lesson."""
_REHEARSED = 0.5
"""How many of the member's own rows go with each new row, so that the student forgets nothing."""
_STAGES = 6
"""The student's learning rate falls towards 0 in so many even steps."""
_MIN_REHEARSED, _MIN_STAGE_STEPS = 32, 4
"""So that even a lesson of a few rows is learnt, and does not crowd the member's own out."""
_FASTEST_RATE = 2
"""The student's highest learning rate, as a multiple of the usual one for a model so wide."""


@dataclass(frozen=True)
class Home:
    """Every step is stored in ``checkpoints``, so calling one again costs nothing."""

    training: LocalTraining
    data: MemberData
    checkpoints: Checkpoints
    progress: Progress
    rollout_worker: RolloutSource | None = None

    def keep(self, teacher: Teacher, *, distils: bool) -> tuple[Choice, Tensors]:
        """The adapter for ``personal/``. It can be the teacher only without ``distils``."""
        with self.training.learner.forward.reusing_rows():
            if not distils:
                return self._choose(teacher, SHARED, teacher.adapter)
            lesson = self.lesson(teacher)
            choice, adapter = self._choose(
                teacher, DISTILLED if lesson.rows else ALONE, self.student(lesson)
            )
        facts = {
            "distils": True,
            "answered": len(lesson.rows),
            "written": lesson.written,
            "unfamiliar": lesson.unfamiliar,
            "flagged": lesson.reasons,
            "checked": len(self.data.checked),
            "caught": lesson.caught,
            "teacher_ruined": lesson.teacher_ruined,
        }
        return choice.model_copy(update=facts), adapter

    def alone(self) -> Tensors:
        """Trained as in the rounds, but with no merging.

        It never starts from the run's first adapter, which somebody else may have supplied.
        """
        training = replace(self.training, frozen={})
        start = fresh_adapter(training.learner.factors, training.seed)
        if not training.samples:
            return start
        return self.checkpoints.adapter(
            "alone",
            self._own_inputs,
            lambda: train_alone(training, start, self.progress, "Training alone"),
        )

    def lesson(self, teacher: Teacher) -> Lesson:
        """The teacher's answers, and for an agent its episodes, that the student is to learn."""

        def prepare() -> Lesson:
            own = self.alone_with_checks()
            lesson = Questioning(teacher, self.training, self.data, own, self.progress).lesson()
            if not self.rollout_worker:
                return lesson
            self.progress("Rolling out", 0, 1)
            episodes, failed = self.rollout_worker.demonstrations(teacher.adapter)
            return replace(lesson, rows=[*lesson.rows, *episodes], failed_episodes=failed)

        return self.checkpoints.value("lesson", self._all_inputs(teacher), Lesson, prepare)

    def student(self, lesson: Lesson) -> Tensors:
        start = self.alone_with_checks()
        if not lesson.rows:
            return start
        return self._trained_further(start, [*lesson.rows, *self._checked_rows], "Distilling")

    def alone_with_checks(self) -> Tensors:
        """``alone``, trained further on any answers that a person has checked."""
        if not self._checked_rows:
            return self.alone()
        return self._trained_further(self.alone(), self._checked_rows, "Learning checked answers")

    def _trained_further(self, start: Tensors, rows: Sequence[Sample], stage: str) -> Tensors:
        """``start``, trained on ``rows`` and on some of the member's own."""
        usual, seed = self.training, seeds.derive(self.training.seed, stage)

        def train() -> Tensors:
            self.progress(stage, 0, _STAGES)
            rehearsed = max(_MIN_REHEARSED, math.ceil(_REHEARSED * len(rows)))
            samples = [*rows, *drawn(usual.samples, rehearsed, seed)]
            if not self.rollout_worker:  # an episode's last prompt is a tool's output
                plain = [row for row in samples if not row.is_preference]
                samples += with_stray_text(usual.learner, start, plain, seeds.generator(seed))
            settings = _student_settings(usual, len(samples))
            training = LocalTraining(usual.learner, samples, settings, _STAGES, seed, frozen={})
            return train_alone(training, start, self.progress, stage)

        inputs = [self._own_inputs, stage, fingerprint(rows)]
        return self.checkpoints.adapter("student", inputs, train)

    def _choose(self, teacher: Teacher, preferred: str, adapter: Tensors) -> tuple[Choice, Tensors]:
        """``adapter``, whose name is ``preferred``, unless training alone is clearly better."""
        candidates = {SHARED: teacher.adapter, preferred: adapter, ALONE: self.alone_with_checks()}
        rows, metric = self.data.validation, self.data.metric
        if metric == PREFERENCE:
            rows = [row for row in rows if row.is_preference]

        def choose() -> Choice:
            if not rows:
                return Choice(kept=preferred, validation={})
            self.progress("Validating", 0, 1)
            scores = {
                name: graded_answers(self.training.learner, candidate, rows, metric)[1]
                for name, candidate in candidates.items()
            }
            vetoed = is_clearly_worse(scores[preferred], than=scores[ALONE])
            means = {name: fmean(by_row) for name, by_row in scores.items()}
            return Choice(kept=ALONE if vetoed else preferred, validation=means)

        inputs = [self._all_inputs(teacher), preferred, fingerprint(rows), metric]
        choice = self.checkpoints.value("choice", inputs, Choice, choose)
        return choice, candidates[choice.kept]

    @cached_property
    def _checked_rows(self) -> list[Sample]:
        return [check.row.judged() for check in self.data.checked if check.row.answer]

    @cached_property
    def _own_inputs(self) -> list[object]:
        """All that decides the adapter trained alone."""
        own = self.training
        return [fingerprint(own.samples), own.settings, own.rounds, own.seed, own.learner.revision]

    def _all_inputs(self, teacher: Teacher) -> list[object]:
        """All that decides the lesson."""
        data = self.data
        files = [fingerprint(data.traffic), data.checked, data.allowed, data.max_answer_tokens]
        return [self._own_inputs, teacher.name, *files]


def _student_settings(usual: LocalTraining, rows: int) -> TrainSettings:
    """No merge averages a student's noise away, so it has momentum, and cools from the start."""
    settings, width = usual.settings, usual.learner.model.get_input_embeddings().embedding_dim
    rows_per_step = settings.batch_size * settings.accumulation
    fastest_rate = _FASTEST_RATE * usual_rate(width, adapted=1)
    changes = {
        "steps": max(_MIN_STAGE_STEPS, math.ceil(_EPOCHS * rows / rows_per_step / _STAGES)),
        "learning_rate": min(settings.learning_rate, fastest_rate),
        "beta1": 0.9,
        "cooldown": 1.0,
        "objective": "auto",
        "proximal": 0.0,
    }
    return settings.model_copy(update=changes)
