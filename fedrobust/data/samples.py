"""``Sample``: one conversation to train on, in the same form whichever file it came from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedrobust import seeds
from fedrobust.errors import InputError

Message = Mapping[str, Any]
"""One turn of a conversation.

It has ``role`` and ``content``, both text, and perhaps ``tool_calls``, ``tool_call_id`` or
``name``. An assistant turn may have ``reasoning_content``. An assistant turn with ``weight`` 0 is
context, and is not trained.
"""

REASONING = "reasoning_content"
"""The key of an assistant turn's reasoning."""
ALSO_ACCEPTED = "also_accepted"
"""The column that holds ``Sample.also_accepted`` in a file."""
UNANSWERED = "?"
"""The placeholder answer of a prompt that has none, since a sample always has an answer."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A conversation with at least one assistant turn.

    A sample may also state a preference, in one of two ways. A *preference pair* has a
    ``rejected`` conversation. A *labelled row* has ``good`` set to True or False.
    """

    messages: Sequence[Message]
    tools: Sequence[Any] = ()
    """The JSON schemas of the tools that the assistant may call."""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row that the sample came from, by normalised column name."""
    rejected: Sequence[Message] = ()
    """In a preference pair, the whole conversation to which ``messages`` was preferred."""
    good: bool | None = None
    """In a labelled row, whether the last answer is a good one."""
    also_accepted: Sequence[str] = ()
    """Other right answers. They count when an answer is scored, and are not trained."""

    @staticmethod
    def of(prompt: str, answer: str) -> Sample:
        """Make a sample of one user turn and one assistant turn."""
        return Sample([turn("user", prompt), turn("assistant", answer)])

    @property
    def answer(self) -> str:
        """The text of the last assistant turn."""
        return self.messages[self.answer_index]["content"]

    @property
    def prompt(self) -> str:
        """The text of the turn before the answer."""
        return self.messages[self.answer_index - 1]["content"]

    @property
    def follows_tool_result(self) -> bool:
        """Whether the message before the last one is a tool's result."""
        return bool(self.messages[-2]["role"] == "tool")

    @property
    def answer_index(self) -> int:
        """The position of the last assistant turn in ``messages``."""
        backwards = range(len(self.messages) - 1, -1, -1)
        return next(index for index in backwards if self.messages[index]["role"] == "assistant")

    @property
    def is_preference(self) -> bool:
        """Whether the sample is a preference pair or a labelled row."""
        return bool(self.rejected) or self.good is not None

    def without_preference(self) -> Sample:
        """Return a copy without the preference: no rejected conversation, and no label."""
        return replace(self, rejected=(), good=None)

    def flipped(self) -> Sample:
        """Return a copy with the opposite preference: the sides swapped, or the label inverted."""
        if self.rejected:
            return replace(self, messages=self.rejected, rejected=self.messages)
        if self.good is not None:
            return replace(self, good=not self.good)
        return self

    def judged_turns_only(self) -> Sample:
        """Return the conversation with only the turns that a preference judges left to train.

        In a pair, those turns begin where the two sides first differ. In any other sample, they
        begin at the last answer. Earlier turns get ``weight`` 0, and so become context.
        """
        first_judged = self.answer_index
        for index, (chosen, rejected) in enumerate(zip(self.messages, self.rejected, strict=False)):
            if chosen != rejected:
                first_judged = index
                break
        context = [{**message, "weight": 0} for message in self.messages[:first_judged]]
        return Sample([*context, *self.messages[first_judged:]], self.tools)

    def with_thinking_on(self) -> Sample:
        """Return a copy for which a hybrid model's chat template turns reasoning on.

        The template does that when the answer has a reasoning field, even an empty one.
        """
        messages = list(self.messages)
        index = self.answer_index
        messages[index] = {REASONING: "", **messages[index]}
        return replace(self, messages=messages)

    def rewritten(self, *, prompt: str | None = None, answer: str | None = None) -> Sample:
        """Return a copy with another prompt, another answer, or both.

        A rejected conversation that shares the prompt gets the new prompt too. A new answer
        replaces the whole assistant turn, and clears ``also_accepted``.
        """
        messages = list(self.messages)
        index = self.answer_index
        rejected = self.rejected
        also_accepted = self.also_accepted
        if prompt is not None:
            messages[index - 1] = {**messages[index - 1], "content": prompt}
            if list(rejected[:index]) == list(self.messages[:index]):
                rejected = [*messages[:index], *rejected[index:]]
        if answer is not None:
            messages[index] = turn("assistant", answer)
            also_accepted = ()
        return replace(self, messages=messages, rejected=rejected, also_accepted=also_accepted)

    def to_json(self) -> str:
        """Return one line of JSON, as ``data convert`` writes it.

        Fingerprints and hold-outs hash this text, so its keys and their order must not change.
        """
        row: dict[str, object]
        if self.rejected:
            row = {"chosen": self.messages, "rejected": self.rejected}
        else:
            row = {"messages": self.messages}
        if self.tools:
            row["tools"] = self.tools
        if self.good is not None:
            row["label"] = self.good
        if self.also_accepted:
            row[ALSO_ACCEPTED] = self.also_accepted
        return json.dumps(row, ensure_ascii=False)


def turn(role: str, content: str) -> dict[str, Any]:
    """Make a ``Message``."""
    return {"role": role, "content": content}


def tool_call(name: str, arguments: object, identifier: str = "c00000000") -> dict[str, Any]:
    """Make an entry of ``tool_calls``. Mistral's template insists on an id of nine characters."""
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def samples_to_imitate(rows: Iterable[Sample]) -> list[Sample]:
    """Return the conversations to imitate: a pair's chosen side, and no row labelled bad."""
    return [
        row.without_preference() if row.is_preference else row
        for row in rows
        if row.good is not False
    ]


def draw_samples(rows: Sequence[Sample], count: int, *purpose: str | int) -> list[Sample]:
    """Draw ``count`` of ``rows`` without replacement. ``purpose`` alone seeds the draw."""
    order = seeds.generator(*purpose).permutation(len(rows))
    return [rows[index] for index in order[:count]]


def question_hash(sample: Sample) -> bytes:
    """Hash the text of all turns before the answer, ignoring letter case and spacing."""
    earlier_turns = sample.messages[: sample.answer_index]
    words = [message["content"].casefold().split() for message in earlier_turns]
    return hashlib.blake2b(json.dumps(words).encode(), digest_size=12).digest()


def fingerprint(samples: Iterable[Sample]) -> str:
    """Hash the samples' content. The hash does not depend on how their file was saved."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample.to_json().encode())
    return digest.hexdigest()


def require_json_lines_name(path: Path) -> None:
    """Refuse an output name that promises another format. Samples are written as JSON Lines."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".html"):
        raise InputError(f"{path} would hold plain JSON Lines. End its name in .jsonl.")
