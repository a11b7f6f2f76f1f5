"""Environments with no tools, in which the agent answers questions in words."""

from collections.abc import Callable
from dataclasses import dataclass as plain_dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

from fedrobust.agents.environments.base import Environment, Script, pick
from fedrobust.data.reader import Columns, read_whole
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.errors import InputError

_HOW_TO_READ = (
    'Here, columns are named as prompts(prompt="Ticket", response="Team"). A file with no answers '
    "needs a check whose only parameters are `answer` and `prompt`."
)


@plain_dataclass(frozen=True)
class Question:
    """``Environment.structure`` holds a question out by its ``repr``, which is only the prompt."""

    prompt: str
    check: Callable[[str], float] = field(repr=False)
    """Gives an answer's reward."""
    answer: str | None = field(repr=False)
    kind: str = field(repr=False)


@dataclass(kw_only=True, config=ConfigDict(extra="forbid"))
class Questions(Environment):
    """An episode is ``length`` questions, asked one at a time. A subclass overrides ``draw``."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tools = {}
        self._has_answers = True
        """Whether the questions come with answers, which are then the expert."""

    @property
    def has_expert(self) -> bool:
        self.load()
        return self._has_answers

    def draw(self, rng: np.random.Generator) -> Question:
        raise NotImplementedError

    def begin(self, rng: np.random.Generator) -> str:
        self._questions = [self.structure(self.draw) for _ in range(self.length)]
        self.state["answers"] = []
        return self._questions[0].prompt

    def hear(self, text: str) -> str | None:
        self._pause()
        self.state["answers"].append(text.strip())
        remaining = self._questions[len(self.state["answers"]) :]
        return remaining[0].prompt if remaining else None

    def verify(self) -> dict[str, float]:
        rewards = [0.0] * self.length
        for index, answer in enumerate(self.state["answers"]):
            rewards[index] = self._questions[index].check(answer)
        return {f"question {number}": reward for number, reward in enumerate(rewards, 1)}

    def kind(self, subtask: int | None = None) -> str:
        return self._questions[len(self.state["answers"]) if subtask is None else subtask].kind

    def expert(self) -> Script:
        if not self.has_expert:
            yield from super().expert()
        for question in self._questions:
            yield question.answer or ""

    def steps_needed(self) -> int:
        return self.length


@dataclass(kw_only=True, config=ConfigDict(extra="forbid"))
class Prompts(Questions):
    """The prompts in a file, with a function that checks each answer."""

    source: str | None = None
    """A data file. It needs answers only if ``check`` takes them. It may have a column ``kind``."""
    check: Any = "auto"
    """A metric, by name or as a function. An answer that scores 1 is a success."""
    prompt: str | None = None
    response: str | None = None
    """The two columns, if their names are not usual ones."""

    def load(self) -> None:
        if self.material:
            return
        from fedrobust.training import graders, metrics  # these import much, and others need none

        if not self.source:
            raise InputError('prompts needs a file. Write prompts(source="rows.jsonl").')
        check = metrics.known_metric(self.check)
        self._has_answers = graders.needs_expected_answers([check])
        path = Path(self.source).expanduser()
        columns = Columns(prompt=self.prompt, response=self.response)
        try:
            self._rows, _ = read_whole(path, path, columns, answered=self._has_answers)
        except InputError as error:
            raise InputError(f"{error}\n{_HOW_TO_READ}") from None
        if any(row.answer_index > 1 for row in self._rows):
            raise InputError(
                f"{path} has system prompts or earlier turns, and prompts asks a single message. "
                "Put all that the agent must know in each row's prompt."
            )
        self._grader = graders.Grader(metrics.metric_for(check, self._rows))
        self.material = fingerprint(self._rows)

    def draw(self, rng: np.random.Generator) -> Question:
        row = pick(rng, self._rows)
        answer = row.answer if self._has_answers else None
        kind = str(row.columns.get("kind") or "")
        return Question(row.prompt, partial(self._grade, row), answer, kind)

    def _grade(self, row: Sample, answer: str) -> float:
        return self._grader.grade([row.prompt], [answer], [[row.answer, *row.also_accepted]]).score
