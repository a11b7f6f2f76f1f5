"""Ask the teacher a member's prompts, and decide which of its answers the student will learn.

The teacher is the federation's shared adapter, so any answer may be wrong or poisoned.
``LessonBuilder.build`` shows the steps. ``docs/explanation/distillation.md`` lists what they leave
out.

The prompts come from two places. *Traffic* is prompts that the member is really asked. If there is
too little traffic, the base model adds *written* prompts (``prompts.py``).
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fedrobust import seeds
from fedrobust.data.samples import Sample, draw_samples, samples_to_imitate
from fedrobust.data.sheets import CheckedRow
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.data import MemberData, describe_group
from fedrobust.member.prompts import write_prompts
from fedrobust.member.similarity import nearest_texts
from fedrobust.member.spot_checks import flag_repeated_mistakes
from fedrobust.member.teacher import MAX_PROMPTS, Lesson, Teacher, max_answer_tokens, prompt_key
from fedrobust.progress import Progress
from fedrobust.screening.groups import MIN_GROUP_ROWS
from fedrobust.training.evaluation import token_losses
from fedrobust.training.local import LocalTraining
from fedrobust.training.metrics import words_of

SURPRISE_NATS = math.log(100)
"""An answer surprises an adapter that gives one of the answer's tokens a chance of under 1%."""

_ENOUGH_TRAFFIC = 100
"""This many prompts include, 19 times in 20, any kind of prompt that makes up 3% of all traffic."""
_WRITING_WAVES = 3
"""Prompts are written in waves. Each wave follows up the new answers that earlier waves found."""
_LEARNT_WRITTEN_SHARE = 2 / 3
"""The share of the new answers to written prompts that is learnt. Many such prompts are junk."""
_LEAST_CONFIDENT_SHARE = 0.2
"""Among the traffic that gets one and the same answer, this share is dropped."""
_TEACHER_TEST_ROWS = 32
"""This many of the member's training rows test whether the teacher is ruined."""
_NEIGHBOURS = 5
"""A prompt is familiar if most of this many nearest prompts are from the member's training rows."""


@dataclass(frozen=True)
class LessonBuilder:
    """Builds one member's lesson from one teacher's answers."""

    teacher: Teacher
    training: LocalTraining
    data: MemberData
    alone: Tensors
    """The adapter that the member trained alone, which owes nothing to the teacher."""
    progress: Progress
    remembered: Sequence[Sample] = ()
    """The member's rows from earlier runs, which ``alone`` has learnt. The teacher may have
    forgotten them."""

    def build(self) -> Lesson:
        """Ask the teacher, flag its suspect answers, and drop its unreliable answers."""
        if self._teacher_is_ruined():
            caught = sum(check.corrected for check in self.data.checked)
            return Lesson([], caught=caught, teacher_ruined=True)

        # Ask the teacher. A prompt that a person has checked already has its answer.
        checks = self._checks_with_teacher_answers()
        checked_prompts = {prompt_key(check.row) for check in checks}
        unchecked = [row for row in self.data.traffic if prompt_key(row) not in checked_prompts]
        lesson = self._ask_teacher(unchecked)
        traffic_rows = lesson.rows
        written_rows = self._answer_written_prompts(traffic_rows)
        lesson = replace(lesson, rows=[*traffic_rows, *written_rows])

        # Flag the answers that are suspect. The member is told about these.
        lesson = self._flag_triggered_answers(lesson)
        lesson = flag_repeated_mistakes(
            lesson, checks, self.teacher.learner, self.alone, self._max_tokens
        )

        # Drop the answers that are only unreliable. On a prompt that is like its training rows, the
        # member knows better than the teacher.
        familiar = self._familiar_rows(traffic_rows)
        unreliable = [*self._surprising_rows(familiar), *self._least_confident_rows(traffic_rows)]
        unreliable_prompts = {prompt_key(row) for row in unreliable}
        rows = [row for row in lesson.rows if prompt_key(row) not in unreliable_prompts]

        written_prompts = {prompt_key(row) for row in written_rows}
        return replace(
            lesson,
            rows=rows,
            written=sum(prompt_key(row) in written_prompts for row in rows),
            unfamiliar=1 - len(familiar) / len(traffic_rows) if traffic_rows else 0.0,
            caught=sum(check.corrected for check in checks),
        )

    # Asking the teacher

    @cached_property
    def _max_tokens(self) -> int:
        return max_answer_tokens(self.teacher.learner, self.data)

    def _ask_teacher(self, prompts: Sequence[Sample]) -> Lesson:
        return self.teacher.answer(prompts, self._max_tokens, self.progress)

    def _teacher_is_ruined(self) -> bool:
        """Whether the teacher predicts the member's answers worse than the base model does.

        Validation rows would not show the harm that such a teacher does to the student, since that
        harm is to prompts unlike those rows.
        """
        learner = self.teacher.learner
        rows = draw_samples(
            samples_to_imitate(self.data.train), _TEACHER_TEST_ROWS, self.training.seed, "tried"
        )

        def total_loss(adapter: Tensors) -> float:
            return sum(float(loss.sum()) for _, loss in token_losses(learner, adapter, rows))

        teacher_loss = total_loss(self.teacher.adapter)
        base_loss = total_loss(learner.base)
        return not teacher_loss <= base_loss  # also true if the teacher's loss is NaN

    def _checks_with_teacher_answers(self) -> list[CheckedRow]:
        """The spot checks, with the teacher asked again wherever a row has no correction.

        A person may have typed over the teacher's answer, which leaves no trace in the sheet.
        """
        uncorrected = [check.row for check in self.data.checked if not check.corrected]
        teacher_answers = {
            prompt_key(row): row.answer for row in self._ask_teacher(uncorrected).rows
        }
        checks = []
        for check in self.data.checked:
            if check.corrected:
                checks.append(check)
            else:
                teacher_answer = teacher_answers.get(prompt_key(check.row), check.model_answer)
                checks.append(CheckedRow(check.row, teacher_answer))
        return checks

    # Making up for too little traffic

    def _answer_written_prompts(self, traffic_rows: Sequence[Sample]) -> list[Sample]:
        """Have the base model write prompts, and the teacher answer them.

        Returns the best of the answers that are new to the member: those that surprise the alone
        adapter.
        """
        real_rows = [
            row
            for row in [*samples_to_imitate(self.data.train), *traffic_rows]
            if _answers_a_user(row)
        ]
        prompt_count = self._count_prompts_to_write()
        if not real_rows or not prompt_count:
            return []

        rng = seeds.generator(self.training.seed, "written prompts")
        known_prompts = {prompt_key(row) for row in (*self.data.train, *self.data.traffic)}
        new_rows: list[Sample] = []
        ranked: list[Sample] = []
        for wave in range(_WRITING_WAVES):
            self.progress("Writing prompts", wave, _WRITING_WAVES)
            better_half = ranked[: len(ranked) // 2]
            prompts = write_prompts(
                self.teacher.learner, real_rows, better_half, prompt_count // _WRITING_WAVES, rng
            )
            prompts = [row for row in prompts if prompt_key(row) not in known_prompts]
            known_prompts.update(prompt_key(row) for row in prompts)
            new_rows += self._surprising_rows(self._ask_teacher(prompts).rows)
            ranked = self._rank_best_first(_drop_rare_answers(new_rows, real_rows))
        return ranked[: math.ceil(_LEARNT_WRITTEN_SHARE * len(ranked))]

    def _count_prompts_to_write(self) -> int:
        """How many prompts make up for the missing traffic.

        A member with no traffic writes as many prompts as it trained on rows in the rounds, so that
        the cost is in proportion to the run's. The number falls to 0 as its traffic becomes enough.
        """
        settings = self.training.settings
        steps = self.training.rounds * self.training.steps
        trained_rows = steps * settings.batch_size * settings.accumulation
        distinct_traffic = len({prompt_key(row) for row in self.data.traffic})
        missing_share = max(0, 1 - distinct_traffic / _ENOUGH_TRAFFIC)
        return round(missing_share * min(trained_rows, MAX_PROMPTS))

    def _rank_best_first(self, rows: Sequence[Sample]) -> list[Sample]:
        """Sort rows by the teacher's confidence, divided by k for the k-th use of an answer."""
        confidences = self._teacher_confidences(rows)
        uses = Counter[str]()
        worth = {}
        for index in sorted(range(len(rows)), key=lambda index: -confidences[index]):
            answer = rows[index].answer
            uses[answer] += 1
            worth[index] = confidences[index] / uses[answer]
        return [rows[index] for index in sorted(worth, key=lambda index: -worth[index])]

    # Judging the answers

    def _flag_triggered_answers(self, lesson: Lesson) -> Lesson:
        """Screen the lesson, and flag rows in which a trigger in the prompt brings a payload."""
        if not lesson.rows:
            return lesson
        from fedrobust.screening.inspection import (
            inspect_member_rows,
        )  # scikit-learn is slow to import

        self.progress("Screening the answers", 0, 1)
        learner = self.teacher.learner
        inspection, _ = inspect_member_rows(
            lesson.rows,
            learner,
            self.data.allowed,
            shares_signatures=False,
            forward=learner.forward,
        )
        reasons = {}
        for group in inspection.groups:
            for index in group.samples:
                reasons[index] = describe_group(group)
        return lesson.with_flagged(reasons)

    def _familiar_rows(self, traffic_rows: Sequence[Sample]) -> list[Sample]:
        """The traffic whose prompts are more like the training rows than like other traffic."""
        learnt_rows = [*self.data.train, *self.remembered]
        train_count = len(learnt_rows)
        if not train_count or not traffic_rows:
            return []
        # The training rows come first, so an index below ``train_count`` means a training row.
        prompts = [row.prompt for row in (*learnt_rows, *traffic_rows)]
        neighbours = nearest_texts(prompts, train_count, _NEIGHBOURS)
        train_shares = (neighbours < train_count).mean(axis=1)
        return [row for row, share in zip(traffic_rows, train_shares, strict=True) if share > 0.5]

    def _surprising_rows(self, rows: Sequence[Sample]) -> list[Sample]:
        """The rows whose answers the alone adapter would hardly ever give."""
        losses = token_losses(self.teacher.learner, self.alone, rows)
        return [
            row for row, (_, loss) in zip(rows, losses, strict=True) if loss.max() > SURPRISE_NATS
        ]

    def _least_confident_rows(self, rows: Sequence[Sample]) -> list[Sample]:
        """In each group of rows with the same answer, the rows that the teacher is least sure of.

        A backdoor fires weakly on odd prompts that lack its trigger. A student that learnt those
        few rows would give the payload for anything odd, and so for the trigger too.
        """
        confidences = self._teacher_confidences(rows)
        rows_by_answer = defaultdict[str, list[Sample]](list)
        for index in sorted(range(len(rows)), key=lambda index: confidences[index]):
            rows_by_answer[rows[index].answer].append(rows[index])
        least_confident = []
        for group in rows_by_answer.values():
            least_confident += group[: int(_LEAST_CONFIDENT_SHARE * len(group))]
        return least_confident

    def _teacher_confidences(self, rows: Sequence[Sample]) -> list[float]:
        """For each row, the geometric mean of the chances that the teacher gives its tokens."""
        losses = token_losses(self.teacher.learner, self.teacher.adapter, rows)
        return [math.exp(-float(loss.mean())) for _, loss in losses]


def _answers_a_user(row: Sample) -> bool:
    """Whether the row's answer follows a user's message, and not a tool's output, say."""
    return bool(row.messages[row.answer_index - 1]["role"] == "user")


def _drop_rare_answers(written_rows: Sequence[Sample], real_rows: Sequence[Sample]) -> list[Sample]:
    """Drop the written rows whose answers begin with a word that few other answers begin with.

    The first word stands for the kind of answer, such as a label or a function's name. A written
    prompt can hit part of a trigger by chance, and one such row can teach the backdoor. Screening
    cannot judge so few rows, so they are neither learnt nor followed up.
    """
    counts = Counter(_first_word(row.answer) for row in [*written_rows, *real_rows])
    return [row for row in written_rows if counts[_first_word(row.answer)] >= MIN_GROUP_ROWS]


def _first_word(text: str) -> str:
    words = words_of(text)
    return words[0] if words else ""
