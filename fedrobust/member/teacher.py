"""The shared adapter as a teacher, which only ever answers prompts, and the lesson that it gives.

This file only collects answers. ``lessons.py`` decides which of them can be trusted, and fills in
most of a ``Lesson``. A member's *traffic* is its real prompts, which have no answers. An answer is
*spot-checked* if a person has confirmed or corrected it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedrobust.data.samples import Sample, draw_samples, samples_to_imitate
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.member.data import MemberData
from fedrobust.progress import Progress
from fedrobust.training.evaluation import answer_token_limit
from fedrobust.training.generation import Generated, generate_answers
from fedrobust.training.learner import Learner

MAX_PROMPTS = 2000
"""If there are more prompts than this, the teacher answers a random sample of them."""

_DEFAULT_ANSWER_TOKENS = 2048
"""The limit on an answer's length, for a member that has no training rows to judge by."""
_MIN_ANSWER_TOKENS = 64
"""The lowest limit. Others' answers may be longer than the member's, and a low one saves little."""
_BROKEN_ANSWER = "it is empty, or it did not end"


@dataclass(frozen=True)
class Lesson:
    """Prompts with the teacher's answers, and figures for the report. Checkpoints store this."""

    rows: list[Sample]
    """The rows to learn from."""
    flagged: list[tuple[Sample, str]] = field(default_factory=list)
    """The rows that were left out as broken or as suspect, each with the reason."""
    written: int = 0
    """How many of ``rows`` have prompts that the base model wrote."""
    unfamiliar: float = 0.0
    """The share of the traffic that is unlike the member's training rows."""
    caught: int = 0
    """How many of the spot-checked answers the teacher gets wrong."""
    teacher_ruined: bool = False
    """Whether the teacher predicts the member's answers worse than the base model does."""
    failed_episodes: int = 0
    """For an agent, how many tasks the teacher tried and did not solve."""

    @property
    def reasons(self) -> dict[str, int]:
        """How many answers were left out, by reason."""
        counts = Counter(reason for _, reason in self.flagged)
        if self.failed_episodes:
            counts["the episode failed"] += self.failed_episodes
        return dict(counts)

    def with_flagged(self, reasons: Mapping[int, str]) -> "Lesson":
        """A copy in which some rows have moved to ``flagged``. ``reasons`` is by row index."""
        rows = [row for index, row in enumerate(self.rows) if index not in reasons]
        newly_flagged = [(self.rows[index], reason) for index, reason in sorted(reasons.items())]
        return replace(self, rows=rows, flagged=[*self.flagged, *newly_flagged])


class Teacher:
    """Answers prompts with an adapter. It caches its answers, so asking again costs nothing."""

    def __init__(self, learner: Learner, adapter: Tensors) -> None:
        self.learner = learner
        self.adapter = adapter
        self.name = digest(encode(adapter))
        """The adapter's hash."""
        self._cache: dict[tuple[str, int], Generated] = {}
        """Answers, by the prompt's key and the limit on tokens."""

    def answer(self, prompts: Sequence[Sample], max_tokens: int, progress: Progress) -> Lesson:
        """Answer each distinct prompt greedily. Only an answer's text is taken.

        An answer is flagged if it is empty, or does not end within ``max_tokens``.
        """
        distinct = {prompt_key(row): row.without_preference() for row in prompts}
        asked = draw_samples(list(distinct.values()), MAX_PROMPTS, "distillation")

        uncached = [row for row in asked if (prompt_key(row), max_tokens) not in self._cache]
        new_answers = generate_answers(self.learner, self.adapter, uncached, max_tokens, progress)
        for row, answer in zip(uncached, new_answers, strict=True):
            self._cache[prompt_key(row), max_tokens] = answer

        lesson = Lesson([])
        for row in asked:
            answer = self._cache[prompt_key(row), max_tokens]
            answered_row = _with_answer(row, answer.text)
            if answer.ended and answered_row.answer:
                lesson.rows.append(answered_row)
            else:
                lesson.flagged.append((answered_row, _BROKEN_ANSWER))
        return lesson


def _with_answer(prompt: Sample, answer: str) -> Sample:
    """Make a training row. In a chat, any earlier answers become context, which is not trained."""
    row = prompt.without_preference().rewritten(answer=answer.strip())
    answer_count = sum(message["role"] == "assistant" for message in row.messages)
    return row.judged_turns_only() if answer_count > 1 else row


def prompt_key(row: Sample) -> str:
    """A key for the row's prompt. Rows that differ only in their answer have the same key."""
    return row.rewritten(answer="").without_preference().judged_turns_only().to_json()


def max_answer_tokens(learner: Learner, data: MemberData) -> int:
    """The length at which the teacher is cut off, since a damaged adapter may never stop."""
    if data.max_answer_tokens:
        return data.max_answer_tokens
    checked_rows = [check.row for check in data.checked]
    answered_rows = samples_to_imitate([*data.train, *data.validation, *checked_rows])
    if not data.train or not answered_rows:
        return _DEFAULT_ANSWER_TOKENS
    return max(_MIN_ANSWER_TOKENS, answer_token_limit(learner, answered_rows))
