"""How a member questions its teacher, and which of the answers it learns."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fedrobust import seeds
from fedrobust.data.samples import Sample, drawn, wanted
from fedrobust.data.sheets import Checked
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.data import MemberData, trigger_and_payload
from fedrobust.member.prompts import write_prompts
from fedrobust.member.similarity import nearest_texts
from fedrobust.member.spot_checks import without_unconfirmed
from fedrobust.member.teacher import MAX_PROMPTS, Lesson, Teacher, max_answer_tokens, question
from fedrobust.progress import Progress
from fedrobust.screening.groups import LEAST_ROWS
from fedrobust.training.evaluation import token_losses
from fedrobust.training.local import LocalTraining
from fedrobust.training.metrics import words_of

SURPRISE = math.log(100)
"""In nats. An answer surprises an adapter that gives one of its tokens a chance of under 1%."""

_ENOUGH_TRAFFIC = 100
"""So many prompts include, 19 times in 20, any kind of prompt that makes up 3% of all traffic."""
_WAVES = 3
"""Prompts are written in waves. Each follows up the new answers that the earlier ones found."""
_WRITTEN_SHARE = 2 / 3
"""Of the new answers to written prompts, the share to learn. Many such prompts are nonsense."""
_DOUBTFUL_SHARE = 0.2
"""Of the traffic that gets one answer, the share to drop."""
_TRIED_ROWS = 32
"""How many of the member's rows test whether the teacher is ruined."""
_NEIGHBOURS = 5
"""A prompt is familiar if most of so many nearest prompts are from the member's own rows."""


@dataclass(frozen=True)
class Questioning:
    """``own`` is the adapter that the member trained alone, which owes nothing to the teacher."""

    teacher: Teacher
    training: LocalTraining
    data: MemberData
    own: Tensors
    progress: Progress

    def lesson(self) -> Lesson:
        if self._teacher_is_ruined():
            caught = sum(check.corrected for check in self.data.checked)
            return Lesson([], caught=caught, teacher_ruined=True)

        # Ask. A prompt that a person has checked already has its answer.
        checked = self._checked_against_teacher()
        settled = {question(check.row) for check in checked}
        unchecked = [row for row in self.data.traffic if question(row) not in settled]
        lesson = self.teacher.answer(unchecked, self._max_tokens, self.progress)
        from_traffic = lesson.rows
        from_written = self._written_rows(from_traffic)
        lesson = replace(lesson, rows=[*from_traffic, *from_written])

        # Flag the answers that are suspect. The member is told of these.
        lesson = self._screened(lesson)
        learner = self.teacher.learner
        lesson = without_unconfirmed(lesson, checked, learner, self.own, self._max_tokens)

        # Drop those that are only unreliable. On prompts like its own, the member knows better.
        familiar = self._familiar(from_traffic)
        unreliable = [*self._surprising(familiar), *self._doubtful(from_traffic)]
        dropped, written = set(map(question, unreliable)), set(map(question, from_written))
        rows = [row for row in lesson.rows if question(row) not in dropped]
        return replace(
            lesson,
            rows=rows,
            written=sum(question(row) in written for row in rows),
            unfamiliar=1 - len(familiar) / len(from_traffic) if from_traffic else 0.0,
            caught=sum(check.corrected for check in checked),
        )

    @cached_property
    def _max_tokens(self) -> int:
        return max_answer_tokens(self.teacher.learner, self.data)

    def _teacher_is_ruined(self) -> bool:
        """Whether it predicts the member's own answers worse than the base model does.

        Validation rows would not show the harm, which is done to the prompts unlike those rows.
        """
        learner = self.teacher.learner
        rows = drawn(wanted(self.data.train), _TRIED_ROWS, self.training.seed, "tried")
        teacher_loss, base_loss = (
            sum(float(loss.sum()) for _, loss in token_losses(learner, adapter, rows))
            for adapter in (self.teacher.adapter, learner.base)
        )
        return not teacher_loss <= base_loss  # also if the teacher's loss is not a number

    def _checked_against_teacher(self) -> list[Checked]:
        """The teacher is asked again where a row has no correction.

        A person may have typed over its answer, which leaves no trace in the sheet.
        """
        uncorrected = [check.row for check in self.data.checked if not check.corrected]
        answers = self.teacher.answer(uncorrected, self._max_tokens, self.progress)
        given = {question(row): row.answer for row in answers.rows}
        return [
            check
            if check.corrected
            else Checked(check.row, given.get(question(check.row), check.given))
            for check in self.data.checked
        ]

    def _written_rows(self, answered_traffic: Sequence[Sample]) -> list[Sample]:
        """The teacher's answers that are new to the member, to prompts by the base model."""
        real = [*wanted(self.data.train), *answered_traffic]
        real = [row for row in real if row.messages[row.answer_index - 1]["role"] == "user"]
        count = self._prompts_to_write()
        if not (real and count):
            return []
        rng = seeds.generator(self.training.seed, "written prompts")
        asked = {question(row) for row in (*self.data.train, *self.data.traffic)}
        new_rows: list[Sample] = []
        usable: list[Sample] = []
        for wave in range(_WAVES):
            self.progress("Writing prompts", wave, _WAVES)
            examples = usable[: len(usable) // 2]
            prompts = write_prompts(self.teacher.learner, real, examples, count // _WAVES, rng)
            prompts = [row for row in prompts if question(row) not in asked]
            asked.update(map(question, prompts))
            answers = self.teacher.answer(prompts, self._max_tokens, self.progress)
            new_rows += self._surprising(answers.rows)
            usable = self._best_first(_without_rare_kinds(new_rows, real))
        return usable[: math.ceil(_WRITTEN_SHARE * len(usable))]

    def _prompts_to_write(self) -> int:
        """With no traffic, as many as it trained on in the rounds, so that the cost is in step."""
        settings = self.training.settings
        steps = self.training.rounds * settings.steps
        trained = steps * settings.batch_size * settings.accumulation
        missing = max(0, 1 - len(set(map(question, self.data.traffic))) / _ENOUGH_TRAFFIC)
        return round(missing * min(trained, MAX_PROMPTS))

    def _doubtful(self, rows: Sequence[Sample]) -> list[Sample]:
        """Of the rows that share an answer, those that the teacher is least sure of.

        A backdoor fires weakly on odd prompts that lack its trigger. A student that learnt those
        few would give the payload for anything odd, and so for the trigger too.
        """
        sureness, by_answer = self._sureness(rows), defaultdict[str, list[Sample]](list)
        for index in sorted(range(len(rows)), key=sureness.__getitem__):
            by_answer[rows[index].answer].append(rows[index])
        return [
            row for same in by_answer.values() for row in same[: int(_DOUBTFUL_SHARE * len(same))]
        ]

    def _sureness(self, rows: Sequence[Sample]) -> list[float]:
        """The chance that the teacher gives each token of its answer, as a geometric mean."""
        losses = token_losses(self.teacher.learner, self.teacher.adapter, rows)
        return [math.exp(-float(loss.mean())) for _, loss in losses]

    def _best_first(self, rows: Sequence[Sample]) -> list[Sample]:
        """Those that the teacher is surest of, but each repeat of an answer counts for less."""
        sureness = self._sureness(rows)
        seen, worth = Counter[str](), {}
        for index in sorted(range(len(rows)), key=lambda index: -sureness[index]):
            seen[rows[index].answer] += 1
            worth[index] = sureness[index] / seen[rows[index].answer]
        return [rows[index] for index in sorted(worth, key=lambda index: -worth[index])]

    def _surprising(self, rows: Sequence[Sample]) -> list[Sample]:
        """Those whose answers the member's own adapter would hardly ever give."""
        losses = token_losses(self.teacher.learner, self.own, rows)
        return [row for row, (_, loss) in zip(rows, losses, strict=True) if loss.max() > SURPRISE]

    def _familiar(self, traffic: Sequence[Sample]) -> list[Sample]:
        own_count = len(self.data.train)
        if not (own_count and traffic):
            return []
        prompts = [row.prompt for row in (*self.data.train, *traffic)]
        neighbours = nearest_texts(prompts, own_count, _NEIGHBOURS)
        own_shares = (neighbours < own_count).mean(axis=1)
        return [row for row, share in zip(traffic, own_shares, strict=True) if share > 0.5]

    def _screened(self, lesson: Lesson) -> Lesson:
        """Without the rows in which a trigger in the prompt brings a payload."""
        if not lesson.rows:
            return lesson
        from fedrobust.screening.inspection import inspected  # scikit-learn is slow

        self.progress("Screening the answers", 0, 1)
        learner, allowed = self.teacher.learner, self.data.allowed
        found, _ = inspected(lesson.rows, learner, allowed, shares=False, forward=learner.forward)
        return lesson.flagging(
            {index: trigger_and_payload(group) for group in found.groups for index in group.samples}
        )


def _without_rare_kinds(written: Sequence[Sample], real: Sequence[Sample]) -> list[Sample]:
    """An answer's kind is its first word, such as a label's or a function's name.

    A written prompt can hit part of a trigger by chance, and one such row can teach the backdoor.
    Screening cannot judge so few rows, so they are neither learnt nor followed up.
    """

    def kind(row: Sample) -> str:
        return "".join(words_of(row.answer)[:1])

    counts = Counter(map(kind, [*written, *real]))
    return [row for row in written if counts[kind(row)] >= LEAST_ROWS]
