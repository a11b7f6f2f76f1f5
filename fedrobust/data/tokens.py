"""Turn samples into token ids, and mark which of those the loss covers.

    encoder = Encoder(tokenizer)
    tokens = encoder.encode(sample)
    for window in tokens.windows(max_length):  # one window, unless the sample is too long
        ...  # train on window.ids, with a loss at the positions window.trained

``chat/`` renders a sample with the model's chat template, and finds the answers in that text.
"""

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

_MAX_CACHED_TOKENS = 1 << 19
"""Templates are slow, and the simulations of one comparison encode the same rows, so an encoder
caches samples up to this many tokens."""
_REQUEST_FRAMING_TOKENS = 10
"""About how many tokens a template puts around a user's request."""


@dataclass(frozen=True)
class Tokens:
    """One sequence to train on. Its last token is trained, and its first is not."""

    ids: tuple[int, ...]
    trained: tuple[int, ...]
    """The positions that the loss covers, in order."""
    request_start: int = field(default=0, compare=False)
    """In an agent's episode, roughly the position where the user's request begins. The tools'
    schemas come before it."""
    advantage: float | None = field(default=None, compare=False)
    """How much better an episode was than the others of its group. With None, it is imitated."""
    rejected: "Tokens | None" = field(default=None, compare=False, repr=False)
    """In a preference pair, the sequence to which this one was preferred."""
    good: bool | None = field(default=None, compare=False, repr=False)
    """In a labelled row, whether the answer is a good one."""
    left_out: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The parts of the sample that the template did not render, such as "the reasoning"."""

    @property
    def answer_start(self) -> int:
        """The position where the last unbroken run of trained tokens begins."""
        # From there on, as many trained positions remain as tokens.
        return next(
            position
            for index, position in enumerate(self.trained)
            if len(self.trained) - index == len(self.ids) - position
        )

    def windows(self, limit: int) -> Iterator["Tokens"]:
        """Split into sequences of at most ``limit`` tokens, which train each trained token once.

        A window that cannot begin at the start has two parts, with tokens dropped between them:

        - The head, a quarter of ``limit``, is the start of the conversation, where the instruction
          usually is. If an agent's tools and request do not both fit, the head holds the request.
        - The rest ends with the window's trained tokens. At least a quarter of ``limit`` comes
          right before the first of them.
        """
        head_length = limit // 4
        first = 0  # the window trains self.trained[first:stop]
        while first < len(self.trained):
            max_end = max(limit, self.trained[first] + limit // 2)
            stop = bisect_left(self.trained, max_end)
            end = self.trained[stop - 1] + 1

            dropped = max(0, end - limit)
            if dropped:
                head_start = max(0, min(dropped, self.request_start, self.trained[0] - head_length))
                head = self.ids[head_start : head_start + head_length]
                ids = head + self.ids[head_length + dropped : end]
            else:
                ids = self.ids[:end]
            trained = tuple(position - dropped for position in self.trained[first:stop])
            yield Tokens(ids, trained, advantage=self.advantage)
            first = stop

    def truncate(self, limit: int, prompt_limit: int) -> "Tokens":
        """Truncate to ``limit`` tokens, of which at most ``prompt_limit`` come before the answer.

        A long prompt loses its middle, and a long answer loses its end.
        """
        dropped = max(0, self.trained[0] - prompt_limit)
        head_length = prompt_limit // 4
        ids = self.ids[:head_length] + self.ids[head_length + dropped :]
        shifted = (position - dropped for position in self.trained)
        trained = tuple(position for position in shifted if position < limit)
        return replace(self, ids=ids[: trained[-1] + 1], trained=trained)


def template_notes(left_out: Counter[str]) -> list[str]:
    """Return notes for the user. ``left_out`` counts samples by their ``Tokens.left_out``."""
    return [
        f"The model's chat template does not render {part}, so in {count:,} sample(s) that is "
        "not trained."
        for part, count in sorted(left_out.items())
    ]


class Encoder:
    """Tokenises samples, so that every answer and its end token is trained, and nothing else.

    Args:
        tokenizer: A Hugging Face tokenizer.
        embeddings: How many tokens the model has, which may be fewer than its tokenizer has.
    """

    def __init__(self, tokenizer: Any, embeddings: float = math.inf) -> None:
        self.tokenizer = tokenizer
        self.chat = Chat(tokenizer)
        self._embedding_count = embeddings
        self._cache: dict[str, Tokens] = {}
        self._cached_token_count = 0

        adds_leading_space = tokenizer.decode(self._tokenise("a") + self._tokenise("b")) != "ab"
        self._newline_ids = self._tokenise("\n") if adds_leading_space else []

        self._template_end = self._tokenise(self.chat.framing.text_end)[-1]
        call_end = self._tokenise(self.chat.framing.call_end)[-1]
        self.stop_tokens = {tokenizer.eos_token_id, self._template_end, call_end}
        """The tokens at which generation ends."""
        self.answer_end = self._template_end
        """The token that is trained after a last answer."""

    def end_answers_with(self, token: int) -> None:
        """Train ``token`` after a last answer, and the template's own end token nowhere."""
        self.answer_end = token
        self._cache.clear()

    @cached_property
    def template_prefix_ids(self) -> tuple[int, ...]:
        """The tokens that the template puts before any first prompt, such as its system prompt."""
        sequences = [self.encode(Sample.of(prompt, "a")).ids for prompt in ("A", "?")]
        return tuple(os.path.commonprefix(sequences))  # noqa: RUF071 (these are not paths)

    def encode(self, sample: Sample) -> Tokens:
        """Tokenise a sample. Its prompt gets the tokens that it will have at inference."""
        key = sample.to_json()
        cached = self._cache.get(key)
        if cached is not None:
            return cached
        tokens = self._encode_uncached(sample)
        if self._cached_token_count + len(tokens.ids) <= _MAX_CACHED_TOKENS:
            self._cache[key] = tokens
            self._cached_token_count += len(tokens.ids)
        return tokens

    def encode_preference(self, sample: Sample, limit: int) -> Tokens:
        """Tokenise a pair or a labelled row, with only the answers that it judges trained.

        An answer is scored whole, so it is truncated and never split into windows. Both sides of
        a pair keep the same prompt, which may take at least half of ``limit``.
        """
        sides = [sample, sample.flipped()] if sample.rejected else [sample]
        if any(REASONING in side.messages[side.answer_index] for side in sides):
            sides = [side.with_thinking_on() for side in sides]  # or their prompts would differ
        encoded = [self.encode(side.judged_turns_only()) for side in sides]

        longest_answer = max(len(tokens.ids) - tokens.trained[0] for tokens in encoded)
        prompt_limit = max(limit - longest_answer, limit // 2)
        chosen = encoded[0].truncate(limit, prompt_limit)
        rejected = encoded[1].truncate(limit, prompt_limit) if sample.rejected else None
        return replace(chosen, rejected=rejected, good=sample.good)

    def _encode_uncached(self, sample: Sample) -> Tokens:
        pieces, left_out = self.chat.render(sample)
        ids: list[int] = []
        trained: list[int] = []
        first_piece_length = 0
        for piece in pieces:
            start = len(ids)
            if start == 0:
                ids += self._tokenise(piece.text)
                first_piece_length = len(ids)
            else:
                ids += self._tokenise_continuation(piece.text)
            if piece.trained:
                trained += range(max(1, start), len(ids))  # nothing predicts the first token

        self._require_embeddings(ids)
        if self.answer_end != self._template_end:
            if ids[-1] == self._template_end:
                ids[-1] = self.answer_end
            trained = [position for position in trained if ids[position] != self._template_end]
        request_start = self._request_start(sample, first_piece_length)
        return Tokens(tuple(ids), tuple(trained), request_start, left_out=left_out)

    def _request_start(self, sample: Sample, first_prompt_length: int) -> int:
        """Estimate ``Tokens.goal``: an agent's request is at the end of the first prompt."""
        uses_tools = sample.tools or any("tool_calls" in message for message in sample.messages)
        if not uses_tools:
            return 0
        user_turns = [message for message in sample.messages if message["role"] == "user"]
        request = user_turns[0]["content"] if user_turns else ""
        request_length = len(self._tokenise(request))
        return max(0, first_prompt_length - request_length - _REQUEST_FRAMING_TOKENS)

    def _require_embeddings(self, ids: list[int]) -> None:
        if max(ids) >= self._embedding_count:
            raise InputError(
                f"A row holds the token {quote(self.tokenizer.decode(max(ids)))}, which the model "
                f"lacks: its tokenizer has {len(self.tokenizer):,} tokens, and its embeddings "
                f"{self._embedding_count:,}. Take that token out of the tokenizer, or resize the "
                "model."
            )

    def _tokenise_continuation(self, text: str) -> list[int]:
        """Tokenise text that follows other text.

        SentencePiece puts a space before each text, which only the start of a sequence should
        have. So the text is tokenised after a newline, whose tokens are then removed.
        """
        if self._newline_ids:
            ids = self._tokenise(f"\n{text}")
            newline_length = len(self._newline_ids)
            if ids[:newline_length] == self._newline_ids:
                return ids[newline_length:]
        return self._tokenise(text)

    def _tokenise(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
