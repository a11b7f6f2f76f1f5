"""``Grader``: call a metric with what it asks for, and check what it returns.

A metric's parameters say what it needs:

    def same_length(answer, expected): ...
    def refuses(answer): ...                 # it can score prompts that have no answers
    def judge(prompt, answer, strict=True): ...   # it sees the prompt, and has an option
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fedrobust.errors import FedrobustError, InputError, first_line, quote
from fedrobust.training.corpus_metrics import CorpusMetric
from fedrobust.training.metrics import AUTO, PREFERENCE_ACCURACY, metric

_ANSWER = "answer"
_EXPECTED = "expected"
_PROMPT = "prompt"
_ROLES = (_ANSWER, _EXPECTED, _PROMPT)

_ROUNDING = 1e-6
"""A score may lie this far outside 0 to 1, as a cosine in float32 can."""


@dataclass(frozen=True)
class Grades:
    """One metric's verdict on a model's answers to some rows."""

    answers: list[str]
    by_row: list[float]
    score: float
    """The mean of ``by_row``, except that BLEU and chrF are computed over all rows at once."""


def needs_expected_answers(metric_names: Sequence[str]) -> bool:
    """Whether any of these metrics needs rows with answers. It also checks each of them."""
    needs = [
        name in (AUTO, PREFERENCE_ACCURACY) or Grader(name).needs_expected for name in metric_names
    ]
    return any(needs)


class Grader:
    """A metric, by its name. Raises ``InputError`` if there is none, or it cannot be called."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.function = metric(name)
        self._by_position, self._by_keyword = self._find_roles()

    @property
    def needs_expected(self) -> bool:
        """Whether the rows must have answers."""
        return _EXPECTED in (*self._by_position, *self._by_keyword)

    def grade(
        self, prompts: Sequence[str], answers: Sequence[str], references: Sequence[Sequence[str]]
    ) -> Grades:
        """Score each answer. ``references`` has each row's right answers, and the best counts."""
        if isinstance(self.function, CorpusMetric):
            by_row = list(map(self._checked, self.function.row_scores(answers, references)))
            score = self._checked(self.function.corpus_score(answers, references))
            return Grades(list(answers), by_row, score)

        by_row = []
        for prompt, answer, accepted in zip(prompts, answers, references, strict=True):
            tried = accepted if self.needs_expected else [""]
            by_row.append(max(self._call(prompt, answer, expected) for expected in tried))
        return Grades(list(answers), by_row, fmean(by_row))

    def _call(self, prompt: str, answer: str, expected: str) -> float:
        texts = {_PROMPT: prompt, _ANSWER: answer, _EXPECTED: expected}
        arguments = [texts[role] for role in self._by_position]
        keywords = {role: texts[role] for role in self._by_keyword}
        try:
            value = self.function(*arguments, **keywords)
        except FedrobustError:
            raise
        except Exception as error:
            raise InputError(
                f"The metric {self.name!r} failed on the answer {quote(answer)} to "
                f"{quote(prompt)}: {type(error).__name__}: {first_line(error)}. Mend it."
            ) from error
        return self._checked(value)

    def _checked(self, value: Any) -> float:
        try:
            score = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            score = math.nan
        if not -_ROUNDING <= score <= 1 + _ROUNDING:
            raise InputError(
                f"The metric {self.name!r} returned {quote(value)}. Make it return a number from 0 "
                "to 1. A percentage must be divided by 100."
            )
        return min(max(score, 0.0), 1.0)

    def _find_roles(self) -> tuple[list[str], list[str]]:
        """What to pass by position, and what by keyword.

        A required parameter with some other name gets the answer, and a second the expected one.
        """
        try:
            parameters = inspect.signature(self.function).parameters
        except ValueError:  # a function that is written in C
            return [_ANSWER, _EXPECTED], []
        unclaimed = [role for role in (_ANSWER, _EXPECTED) if role not in parameters]
        by_position: list[str] = []
        by_keyword: list[str] = []
        for name, parameter in parameters.items():
            is_required = parameter.default is parameter.empty
            is_positional = is_required and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            if parameter.kind == parameter.VAR_POSITIONAL:
                by_position += unclaimed
            elif name in _ROLES:
                (by_position if is_positional else by_keyword).append(name)
            elif is_positional and unclaimed:
                by_position.append(unclaimed.pop(0))
            elif is_required and parameter.kind != parameter.VAR_KEYWORD:
                raise InputError(
                    f"The metric {self.name!r} needs {name!r}. A metric is given only `answer`, "
                    f"`expected` and `prompt`, so give {name!r} a default, or set it as an option."
                )
        if _ANSWER not in (*by_position, *by_keyword):
            raise InputError(f"The metric {self.name!r} does not take `answer`. Add it.")
        return by_position, by_keyword
