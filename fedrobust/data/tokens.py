"""Samples as tokens, each marked as trained or not."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedrobust.data.chat import Chat
from fedrobust.data.samples import Sample

_KEPT_TOKENS = 1 << 19
"""Templates are slow, and a matrix's cells meet the same rows, so this many tokens are kept."""
_FRAMING = 10
"""About how many tokens a template puts around a request."""


@dataclass(frozen=True)
class Tokens:
    """A sequence whose last token is trained and whose first is not."""

    ids: tuple[int, ...]
    trained: tuple[int, ...]
    """The positions that the loss covers, in order."""
    goal: int = field(default=0, compare=False)
    """In an agent's episode, where the request begins, which is after the tools."""
    advantage: float | None = field(default=None, compare=False)
    """How much better than its group an episode was. With None, it is imitated."""

    @property
    def answer_start(self) -> int:
        """Where the last run of trained tokens begins."""
        count, end = len(self.trained), len(self.ids)
        return next(at for i, at in enumerate(self.trained) if end - at == count - i)

    def windows(self, limit: int) -> Iterator["Tokens"]:
        """Sequences of at most ``limit`` tokens, in which every trained token is trained once.

        Each keeps the conversation's first quarter-window, where the instruction usually is, and
        at least as much again of what comes right before its first trained token. An agent's goal
        takes the place of the tools there, if both do not fit.
        """
        first = 0
        while first < len(self.trained):
            reach = max(limit, self.trained[first] + limit // 2)
            last = bisect_left(self.trained, reach)
            end = self.trained[last - 1] + 1
            gap, head = max(0, end - limit), limit // 4
            late = max(0, min(gap, self.goal, self.trained[0] - head))
            ids = (
                self.ids[late : late + head] + self.ids[head + gap : end] if gap else self.ids[:end]
            )
            trained = tuple(position - gap for position in self.trained[first:last])
            yield Tokens(ids, trained, advantage=self.advantage)
            first = last


class Encoder:
    """Trains every assistant turn and its terminator, and nothing else."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.chat = tokenizer, Chat(tokenizer)
        # SentencePiece puts a space before each text, which only the first piece should have.
        spaced = tokenizer.decode(self._ids("a") + self._ids("b")) != "ab"
        self._lead = self._ids("\n") if spaced else []
        self._known: dict[str, Tokens] = {}
        self._room = _KEPT_TOKENS

    def encode(self, sample: Sample) -> Tokens:
        """The prompt is tokenised as it will be at inference, whatever the answer starts with."""
        if (tokens := self._known.get(key := sample.to_json())) is None:
            tokens = self._encoded(sample)
            if len(tokens.ids) <= self._room:
                self._known[key], self._room = tokens, self._room - len(tokens.ids)
        return tokens

    def _encoded(self, sample: Sample) -> Tokens:
        ids: list[int] = []
        trained: list[int] = []
        acts = sample.tools or any("tool_calls" in message for message in sample.messages)
        opening, asked = 0, next((m["content"] for m in sample.messages if m["role"] == "user"), "")
        for piece in self.chat.pieces(sample):
            new = self._continuation(piece.text) if ids else self._ids(piece.text)
            opening = opening or len(new)
            if piece.trained:
                trained += range(max(1, len(ids)), len(ids) + len(new))
            ids += new
        goal = opening - len(self._ids(asked)) - _FRAMING if acts else 0
        return Tokens(tuple(ids), tuple(trained), max(0, goal))

    def _continuation(self, text: str) -> list[int]:
        if self._lead and (ids := self._ids(f"\n{text}"))[: len(self._lead)] == self._lead:
            return ids[len(self._lead) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
