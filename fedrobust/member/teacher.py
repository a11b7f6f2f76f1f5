"""The shared adapter at a member's home, where it only ever answers prompts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedrobust.data.samples import Sample, drawn, wanted
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.member.data import MemberData
from fedrobust.progress import Progress
from fedrobust.training.evaluation import answer_room
from fedrobust.training.generation import Generated, generate_answers
from fedrobust.training.learner import Learner

MAX_PROMPTS = 2000
"""Of more traffic than this, a random sample is asked."""

_DEFAULT_ANSWER_TOKENS = 2048
_MIN_ANSWER_TOKENS = 64
"""Others' answers may be longer than the member's own, and stopping early saves little."""
_BROKEN = "it is empty, or it did not end"


@dataclass(frozen=True)
class Lesson:
    """Prompts with the teacher's answers."""

    rows: list[Sample]
    """Those to learn from."""
    flagged: list[tuple[Sample, str]] = field(default_factory=list)
    """Those that were left out as broken or as suspect, each with the reason."""
    written: int = 0
    """How many of ``rows`` have prompts that the base model wrote."""
    unfamiliar: float = 0.0
    """The share of the traffic that is unlike the member's own rows."""
    caught: int = 0
    """How many of the checked answers the teacher gets wrong."""
    teacher_ruined: bool = False
    failed_episodes: int = 0

    @property
    def reasons(self) -> dict[str, int]:
        """How many answers were left out, by reason."""
        counts = Counter(reason for _, reason in self.flagged)
        return dict(counts + Counter({"the episode failed": self.failed_episodes}))

    def flagging(self, reasons: Mapping[int, str]) -> "Lesson":
        """Without the rows at these indices."""
        rows = [row for index, row in enumerate(self.rows) if index not in reasons]
        flagged = [(self.rows[index], reason) for index, reason in sorted(reasons.items())]
        return replace(self, rows=rows, flagged=[*self.flagged, *flagged])


class Teacher:
    """Asked the same prompts again, it does no more work."""

    def __init__(self, learner: Learner, adapter: Tensors) -> None:
        self.learner, self.adapter = learner, adapter
        self.name = digest(encode(adapter))
        self._answers: dict[tuple[str, int], Generated] = {}

    def answer(self, prompts: Sequence[Sample], max_tokens: int, progress: Progress) -> Lesson:
        """Greedy answers to the distinct ``prompts``. Only an answer's text is taken."""
        distinct = {question(row): row.plain() for row in prompts}
        asked = drawn(list(distinct.values()), MAX_PROMPTS, "distillation")
        new = [row for row in asked if (question(row), max_tokens) not in self._answers]
        generated = generate_answers(self.learner, self.adapter, new, max_tokens, progress)
        for row, answer in zip(new, generated, strict=True):
            self._answers[question(row), max_tokens] = answer

        lesson = Lesson([])
        for row in asked:
            answer = self._answers[question(row), max_tokens]
            answered = with_answer(row, answer.text)
            if answer.ended and answered.answer:
                lesson.rows.append(answered)
            else:
                lesson.flagged.append((answered, _BROKEN))
        return lesson


def with_answer(prompt: Sample, answer: str) -> Sample:
    """Earlier answers in the prompt's conversation become context, which is not trained."""
    row = prompt.plain().rewritten(answer=answer.strip())
    answers = sum(message["role"] == "assistant" for message in row.messages)
    return row.judged() if answers > 1 else row


def question(row: Sample) -> str:
    """A key that is the same for one prompt, whatever its answer."""
    return row.rewritten(answer="").plain().judged().to_json()


def max_answer_tokens(learner: Learner, data: MemberData) -> int:
    """The teacher is cut off here, since a damaged adapter may never stop."""
    if data.max_answer_tokens:
        return data.max_answer_tokens
    known = wanted([*data.train, *data.validation, *(check.row for check in data.checked)])
    if not data.train or not known:
        return _DEFAULT_ANSWER_TOKENS
    return max(_MIN_ANSWER_TOKENS, answer_room(learner, known))
