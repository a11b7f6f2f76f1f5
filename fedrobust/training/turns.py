"""A ``Turn`` is one prompt and the tokens generated after it. ``choose_tokens`` picks the next
ones.

Both ways of decoding, in ``decoding.py``, go through these, so they give the same text.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedrobust.training.scoring import likeliest_tokens
from fedrobust.training.streams import Stream

Prompt = tuple[int, ...]
"""The tokens that a turn is generated from."""


class Sampling(NamedTuple):
    """How to draw each next token."""

    temperature: float
    min_p: float
    """No token is drawn whose chance is under this share of the likeliest token's: Nguyen et al.,
    https://arxiv.org/abs/2407.01082."""


GREEDY = Sampling(temperature=0, min_p=0)


class Turn:
    """One prompt, and the tokens that have been generated after it so far.

    Each position's random number is drawn in advance, so guesses do not change what is sampled.
    """

    def __init__(
        self,
        prompt: Prompt,
        stream: Stream,
        max_new_tokens: int,
        stops: Collection[int],
        sampling: Sampling = GREEDY,
        banned: Collection[int] = (),
    ) -> None:
        """A token in ``stops`` ends the turn, and one in ``banned`` is never chosen."""
        self.prompt = prompt
        self.stream = stream
        self.tokens: list[int] = []
        self.temperature = sampling.temperature if stream.rng else 0
        self.min_p = sampling.min_p
        self.banned = banned
        self._stops = stops
        self._max_new_tokens = max_new_tokens
        self._draws = np.zeros(0)
        if stream.rng and self.temperature:
            self._draws = stream.rng.random(max(0, max_new_tokens))

    @property
    def context(self) -> Prompt:
        """The prompt and the tokens so far."""
        return (*self.prompt, *self.tokens)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else self.prompt[-1]

    @property
    def tokens_left(self) -> int:
        return self._max_new_tokens - len(self.tokens)

    @property
    def has_stopped(self) -> bool:
        """Whether the model ended the turn by itself."""
        return bool(self.tokens) and self.tokens[-1] in self._stops

    @property
    def is_over(self) -> bool:
        return self.tokens_left <= 0 or self.has_stopped

    def next_draws(self, count: int) -> list[float]:
        """The random numbers of the next ``count`` positions. Where it has none, they are 0."""
        draws = list(self._draws[len(self.tokens) : len(self.tokens) + count])
        return draws + [0.0] * (count - len(draws))

    def accept(self, chosen: Sequence[int], guess: Sequence[int]) -> int:
        """Append the model's ``chosen`` tokens, up to the first that differs from ``guess``.

        Those after it were chosen from a wrong guess. Returns how many were appended.
        """
        length_before = len(self.tokens)
        for token, guessed_token in zip(chosen, [*guess, None], strict=False):
            self.tokens.append(token)
            if self.is_over or token != guessed_token:
                break
        return len(self.tokens) - length_before


def choose_tokens(logits: Tensor, turns: Sequence[Turn]) -> list[list[int]]:
    """Choose a token for each turn and position of ``logits``: the likeliest, or a drawn one.

    The turns of one batch have the same settings, except that some may be greedy.
    """
    logits = logits.float().nan_to_num_()
    if turns[0].banned:
        logits[..., list(turns[0].banned)] = -math.inf
    tokens = likeliest_tokens(logits)[..., None]
    temperature = max(turn.temperature for turn in turns)
    if temperature:
        top_logits = logits.gather(2, tokens)
        if turns[0].min_p:
            logits = logits.masked_fill(logits < top_logits + math.log(turns[0].min_p), -math.inf)
        cumulative = ((logits - top_logits) / temperature).softmax(dim=2).cumsum(dim=2)
        draws = cumulative.new_tensor([turn.next_draws(logits.shape[1]) for turn in turns])
        drawn = torch.searchsorted(cumulative, draws[..., None] * cumulative[..., -1:], right=True)
        drawn = drawn.clamp_max(logits.shape[2] - 1)
        is_sampled = tokens.new_tensor([bool(turn.temperature) for turn in turns]).bool()
        tokens = torch.where(is_sampled[:, None, None], drawn, tokens)
    return tokens[..., 0].tolist()
