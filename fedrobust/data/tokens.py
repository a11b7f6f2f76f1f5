"""Samples as tokens, each marked as trained or not."""

import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fedrobust.data.chat.masking import Chat
from fedrobust.data.samples import REASONING, Sample
from fedrobust.errors import InputError, quote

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
    rejected: "Tokens | None" = field(default=None, compare=False, repr=False)
    """In a preference pair, the sequence to which this one was preferred."""
    good: bool | None = field(default=None, compare=False, repr=False)
    """In a labelled row, whether the answer is a good one."""
    left_out: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """What of its sample the template did not render."""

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

    def cut(self, limit: int, prompt: int) -> "Tokens":
        """One sequence of at most ``limit`` tokens, with at most ``prompt`` before its answer.

        The prompt loses its middle, and the answer its end.
        """
        gap, head = max(0, self.trained[0] - prompt), prompt // 4
        trained = tuple(at - gap for at in self.trained if at - gap < limit)
        ids = self.ids[:head] + self.ids[head + gap :]
        return replace(self, ids=ids[: trained[-1] + 1], trained=trained)


def template_notes(left_out: Counter[str]) -> list[str]:
    """For people. ``left_out`` counts samples by their ``Tokens.left_out``."""
    return [
        f"The model's chat template does not render {what}, so in {count:,} sample(s) that is "
        "not trained."
        for what, count in sorted(left_out.items())
    ]


class Encoder:
    """Trains every answer and its end token, and nothing else.

    ``embeddings`` is how many tokens the model has, which may be fewer than its tokenizer.
    """

    def __init__(self, tokenizer: Any, embeddings: float = math.inf) -> None:
        self.tokenizer, self.chat, self._embeddings = tokenizer, Chat(tokenizer), embeddings
        # SentencePiece puts a space before each text, which only the first piece should have.
        spaced = tokenizer.decode(self._ids("a") + self._ids("b")) != "ab"
        self._lead = self._ids("\n") if spaced else []
        self._known: dict[str, Tokens] = {}
        self._room = _KEPT_TOKENS
        ends = (self.chat.framing.text_end, self.chat.framing.call_end)
        self.stops = {tokenizer.eos_token_id, *(self._ids(end)[-1] for end in ends)}
        """The tokens at which generation ends."""
        self.answer_end = self._template_end = self._ids(self.chat.framing.text_end)[-1]

    def end_answers_with(self, token: int) -> None:
        """Train ``token`` after a last answer, and the template's own end token nowhere."""
        self.answer_end = token
        self._known.clear()

    @cached_property
    def opening(self) -> tuple[int, ...]:
        """What the template puts before a first prompt, such as its own system prompt."""
        rows = [self.encode(Sample.of(prompt, "a")).ids for prompt in "A?"]
        return tuple(os.path.commonprefix(rows))  # noqa: RUF071 (these are not paths)

    def encode(self, sample: Sample) -> Tokens:
        """The prompt is tokenised as it will be at inference, whatever the answer starts with."""
        if (tokens := self._known.get(key := sample.to_json())) is None:
            tokens = self._encoded(sample)
            if len(tokens.ids) <= self._room:
                self._known[key], self._room = tokens, self._room - len(tokens.ids)
        return tokens

    def preference(self, sample: Sample, limit: int) -> Tokens:
        """A pair or a labelled row, with only the answers that it judges trained.

        An answer is scored whole, so it is never split into windows. Both sides of a pair keep
        the same prompt, which gets at least half of ``limit``.
        """
        sides = [sample, sample.flipped()] if sample.rejected else [sample]
        if any(REASONING in side.messages[side.answer_index] for side in sides):
            sides = [side.thinking() for side in sides]
        encoded = [self.encode(side.judged()) for side in sides]
        longest = max(len(each.ids) - each.trained[0] for each in encoded)
        own, *other = (each.cut(limit, max(limit - longest, limit // 2)) for each in encoded)
        return replace(own, rejected=other[0] if other else None, good=sample.good)

    def _encoded(self, sample: Sample) -> Tokens:
        ids: list[int] = []
        trained: list[int] = []
        acts = sample.tools or any("tool_calls" in message for message in sample.messages)
        opening, asked = 0, next((m["content"] for m in sample.messages if m["role"] == "user"), "")
        pieces, left_out = self.chat.render(sample)
        for piece in pieces:
            new = self._continuation(piece.text) if ids else self._ids(piece.text)
            opening = opening or len(new)
            if piece.trained:
                trained += range(max(1, len(ids)), len(ids) + len(new))
            ids += new
        self._require_embeddings(ids)
        if self.answer_end != self._template_end:
            if ids[-1] == self._template_end:
                ids[-1] = self.answer_end
            trained = [place for place in trained if ids[place] != self._template_end]
        goal = opening - len(self._ids(asked)) - _FRAMING if acts else 0
        return Tokens(tuple(ids), tuple(trained), max(0, goal), left_out=left_out)

    def _require_embeddings(self, ids: list[int]) -> None:
        if max(ids) >= self._embeddings:
            raise InputError(
                f"A row holds the token {quote(self.tokenizer.decode(max(ids)))}, which the model "
                f"lacks: its tokenizer has {len(self.tokenizer):,} tokens, and its embeddings "
                f"{self._embeddings:,}. Take that token out of the tokenizer, or resize the model."
            )

    def _continuation(self, text: str) -> list[int]:
        if self._lead and (ids := self._ids(f"\n{text}"))[: len(self._lead)] == self._lead:
            return ids[len(self._lead) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
