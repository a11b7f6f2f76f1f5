"""A sample: one conversation, whatever shape its file had."""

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
"""``role`` and ``content``, both text, and perhaps ``tool_calls``, ``tool_call_id`` or ``name``.

An assistant turn may have ``reasoning_content``. With ``weight`` 0 it is context, and not trained.
"""
REASONING = "reasoning_content"
ALSO_ACCEPTED = "also_accepted"
UNANSWERED = "?"
"""Stands where the answer would be, since a sample always has one."""


@dataclass(frozen=True, slots=True)
class Sample:
    """A conversation with at least one assistant turn."""

    messages: Sequence[Message]
    tools: Sequence[Any] = ()
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row that it came from, by tidied column name."""
    rejected: Sequence[Message] = ()
    """In a preference pair, the whole conversation to which ``messages`` was preferred."""
    good: bool | None = None
    """In a labelled row, whether the last answer is a good one."""
    also_accepted: Sequence[str] = ()
    """Other right answers. They count when an answer is scored, and are not trained."""

    @staticmethod
    def of(prompt: str, answer: str) -> Sample:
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
    def answer_index(self) -> int:
        backwards = range(len(self.messages) - 1, -1, -1)
        return next(i for i in backwards if self.messages[i]["role"] == "assistant")

    @property
    def is_preference(self) -> bool:
        return bool(self.rejected) or self.good is not None

    def plain(self) -> Sample:
        """The conversation alone, with no rejected answer or label."""
        return replace(self, rejected=(), good=None)

    def flipped(self) -> Sample:
        """The opposite preference."""
        if self.rejected:
            return replace(self, messages=self.rejected, rejected=self.messages)
        return self if self.good is None else replace(self, good=not self.good)

    def judged(self) -> Sample:
        """The conversation, with only the turns that the preference is about left to train."""
        pairs = enumerate(zip(self.messages, self.rejected, strict=False))
        fork = next((at for at, (own, other) in pairs if own != other), self.answer_index)
        context = [{**message, "weight": 0} for message in self.messages[:fork]]
        return Sample([*context, *self.messages[fork:]], self.tools)

    def thinking(self) -> Sample:
        """A copy for which a hybrid model is asked to reason, even if the answer has not."""
        messages, last = list(self.messages), self.answer_index
        messages[last] = {REASONING: "", **messages[last]}
        return replace(self, messages=messages)

    def rewritten(self, *, prompt: str | None = None, answer: str | None = None) -> Sample:
        """A copy with another prompt or another answer."""
        messages, last = list(self.messages), self.answer_index
        rejected, also_accepted = self.rejected, self.also_accepted
        if prompt is not None:
            messages[last - 1] = {**messages[last - 1], "content": prompt}
            if list(rejected[:last]) == list(self.messages[:last]):
                rejected = [*messages[:last], *rejected[last:]]
        if answer is not None:
            messages[last], also_accepted = turn("assistant", answer), ()
        return replace(self, messages=messages, rejected=rejected, also_accepted=also_accepted)

    def to_json(self) -> str:
        """One line, as ``data convert`` writes it."""
        row: dict[str, object] = {"messages": self.messages}
        if self.rejected:
            row = {"chosen": self.messages, "rejected": self.rejected}
        row |= {"tools": self.tools} if self.tools else {}
        row |= {} if self.good is None else {"label": self.good}
        row |= {ALSO_ACCEPTED: self.also_accepted} if self.also_accepted else {}
        return json.dumps(row, ensure_ascii=False)


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def tool_call(name: str, arguments: object, identifier: str = "c00000000") -> dict[str, Any]:
    """An entry of ``tool_calls``. Mistral's template insists on an id of nine characters."""
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def wanted(rows: Iterable[Sample]) -> list[Sample]:
    """The conversations to imitate: a pair's chosen side, and no row that is labelled bad."""
    return [row.plain() if row.is_preference else row for row in rows if row.good is not False]


def drawn(rows: Sequence[Sample], count: int, *purpose: str | int) -> list[Sample]:
    """``count`` of ``rows``, in a random order that depends on ``purpose`` alone."""
    return [rows[i] for i in seeds.generator(*purpose).permutation(len(rows))[:count]]


def question_hash(sample: Sample) -> bytes:
    """Of all that comes before the answer, whatever its letter case and spacing."""
    before = sample.messages[: sample.answer_index]
    words = [message["content"].casefold().split() for message in before]
    return hashlib.blake2b(json.dumps(words).encode(), digest_size=12).digest()


def fingerprint(samples: Iterable[Sample]) -> str:
    """A hash of what the samples say. It does not depend on how their file was saved."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(sample.to_json().encode())
    return digest.hexdigest()


def require_json_lines_name(path: Path) -> None:
    """Samples are only ever written as JSON Lines, so a name must not promise another format."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".html"):
        raise InputError(f"{path} would hold plain JSON Lines. End its name in .jsonl.")
