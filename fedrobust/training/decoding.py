"""Decode turns until each is over, in batches that fit in memory.

``decode`` is the way in. There are two loops behind it:

- ``_decode_batch`` is ours, for models whose layers are all attention. It keeps their caches in
  ``streams.py``, and a turn leaves the batch when it is over. Each pass also checks a guess at the
  next few tokens, which saves passes and never changes the text.
- ``_decode_plainly`` is transformers' own, which knows every architecture's cache. It serves
  models with recurrent layers.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedrobust.training.batches import left_padded
from fedrobust.training.budget import PASS_TOKENS
from fedrobust.training.learner import Learner
from fedrobust.training.streams import SharedCache, prefill
from fedrobust.training.turns import Turn, choose_tokens


class _DeviceLimits(NamedTuple):
    prefill_tokens: int
    """The most prompt tokens in one forward pass."""
    cache_bytes: int
    """For the keys and values of one batch of answers, if that much is free."""
    idle_features: int
    """Tokens times width, up to which a pass takes little longer than for one token."""


_CPU_LIMITS = _DeviceLimits(prefill_tokens=512, cache_bytes=1280 << 20, idle_features=1 << 12)
_GPU_LIMITS = _DeviceLimits(prefill_tokens=PASS_TOKENS, cache_bytes=8 << 30, idle_features=1 << 20)
_CACHE_COPIES = 2
"""A prompt's keys are in its stream and in the batch, and an answer has spare columns for
guesses."""
_MAX_BATCH_ROWS = 512
_MAX_GUESS_TOKENS = 12
_MAX_LOOKUP_TOKENS = 4
"""A guess is found by looking up at most this many of the last tokens."""


@torch.no_grad()
def decode(
    learner: Learner,
    turns: Sequence[Turn],
    *,
    keeps_caches: bool = False,
    before_batch: Callable[[], None] = lambda: None,
) -> None:
    """Generate with the loaded adapter until every turn is over.

    With ``keeps_caches``, each turn's stream ends up holding its conversation, for the next turn.
    """
    learner.set_checkpointing(on=False)
    if not keeps_caches:  # a conversation has too many short turns to measure before each
        learner.budget.measure()
    waiting = sorted(turns, key=lambda turn: -len(turn.prompt))

    def decode_next_batch() -> None:
        batch = _next_batch(learner, waiting, keeps_caches=keeps_caches)
        try:
            if _can_share_cache(learner, batch[0]):
                _decode_batch(learner, batch, keeps_caches=keeps_caches)
            else:
                _decode_plainly(learner, batch)
        except RuntimeError:  # if memory ran out, the budget has the batch made again
            for turn in batch:
                turn.restart()
            raise

    while True:
        waiting = [turn for turn in waiting if not turn.is_over]
        if not waiting:
            return
        before_batch()
        learner.budget.retrying(decode_next_batch)


def _next_batch(learner: Learner, waiting: Sequence[Turn], *, keeps_caches: bool) -> list[Turn]:
    """The first turn, whose prompt is the longest, and as many others as fit in memory with it."""
    first = waiting[0]
    batch = [turn for turn in waiting if turn is first or _can_batch(learner, first, turn)]
    row_tokens = len(first.prompt) + max(turn.tokens_left for turn in batch)
    row_bytes = _CACHE_COPIES * row_tokens * learner.budget.cache_token_bytes

    budget = learner.budget
    cache_bytes = budget.cache_bytes
    if not keeps_caches:  # kept caches are held anyway, so smaller batches would save little
        cache_bytes = min(cache_bytes, _limits(learner).cache_bytes)
    max_rows = min(cache_bytes / row_bytes, budget.decoding_tokens, _MAX_BATCH_ROWS)
    if not _can_share_cache(learner, first):  # transformers prefills a whole batch in one pass
        max_rows = min(max_rows, budget.scoring_tokens / len(first.prompt))
    return batch[: max(1, math.floor(max_rows))]


def _can_batch(learner: Learner, first: Turn, other: Turn) -> bool:
    """Whether ``other`` gives the same text when it is padded to the length of ``first``."""
    if len(first.prompt) + other.tokens_left > learner.context_length:
        return False  # GPT-Neo's mask is no wider than its context
    if _may_switch_rope(learner, first) or _may_switch_rope(learner, other):
        return False
    if _can_share_cache(learner, first) or len(other.prompt) == len(first.prompt):
        return True
    return learner.forward.ignores_left_padding


def _may_switch_rope(learner: Learner, turn: Turn) -> bool:
    """Whether the turn can grow so long that the model changes its rotary frequencies."""
    return len(turn.prompt) + turn.tokens_left + _MAX_GUESS_TOKENS > learner.forward.rope_switch


def _can_share_cache(learner: Learner, turn: Turn) -> bool:
    """Whether the turn's cache can be cut and joined, which a recurrent layer's state cannot.

    A layer with a sliding window keeps all of its keys here, and the model's mask hides old ones.
    """
    return learner.forward.is_all_attention and not _may_switch_rope(learner, turn)


def _decode_batch(learner: Learner, turns: Sequence[Turn], *, keeps_caches: bool) -> None:
    """Prefill the turns, and decode them together. A turn leaves the batch when it is over."""
    # A prompt's last token is left for the first decoding pass, which needs its logits.
    streams = [turn.stream for turn in turns]
    prefill_tokens = min(_limits(learner).prefill_tokens, learner.budget.scoring_tokens)
    prefill(learner.model, streams, [turn.prompt[:-1] for turn in turns], prefill_tokens)

    # Guesses fill the tokens that a pass can take for free. A wrong guess leaves a gap in the
    # cache, and only models that go by position ids allow that.
    free_tokens = 0
    if learner.forward.can_join(learner.context_length):
        width = learner.model.config.get_text_config().hidden_size
        free_tokens = min(_limits(learner).idle_features // width, learner.budget.decoding_tokens)
    max_new_tokens = max(turn.tokens_left for turn in turns)
    columns = 2 * max_new_tokens if free_tokens else max_new_tokens
    cache = SharedCache(learner.model, streams, columns)
    turn_of_stream = {id(turn.stream): turn for turn in turns}

    while cache.streams:
        active = [turn_of_stream[id(stream)] for stream in cache.streams]
        spare_columns = cache.free_columns - max(turn.tokens_left for turn in active)
        spare_context = (
            learner.context_length - max(len(stream.ids) for stream in cache.streams) - 1
        )
        guess_length = min(
            _MAX_GUESS_TOKENS, free_tokens // len(active) - 1, spare_columns, spare_context
        )
        inputs = [
            (turn.last_token, *_guess((*turn.stream.ids, turn.last_token), guess_length))
            for turn in active
        ]
        choices = choose_tokens(cache.run(inputs, needs_logits=True), active)
        valid_inputs = []
        for turn, row_inputs, chosen in zip(active, inputs, choices, strict=True):
            accepted = turn.accept(chosen, guess=row_inputs[1:])
            valid_inputs.append(row_inputs[:accepted])
        cache.keep(valid_inputs)
        finished_rows = [row for row, turn in enumerate(active) if turn.is_over]
        if keeps_caches:
            cache.hand_back(finished_rows)
        cache.drop(finished_rows)


def _guess(ids: Sequence[int], count: int) -> Sequence[int]:
    """Guess up to ``count`` next tokens: those that followed the last few, when they last came.

    This pays because an agent mostly repeats and quotes. Prompt lookup: Saxena, 2023,
    https://github.com/apoorvumang/prompt-lookup-decoding.
    """
    if count <= 0:
        return ()
    text = "".join(map(chr, ids))  # one character for each token, so that rfind can search
    for length in range(min(_MAX_LOOKUP_TOKENS, len(text)), 0, -1):
        start = text.rfind(text[-length:], 0, -1)
        if start >= 0:
            return ids[start + length : start + length + count]
    return ()


def _decode_plainly(learner: Learner, turns: Sequence[Turn]) -> None:
    """Decode in transformers' own loop. The tokens are still chosen here, and forced on it."""
    model = learner.model
    ids, mask = left_padded([turn.prompt for turn in turns], model.device)

    def force_chosen_tokens(_ids: Tensor, logits: Tensor) -> Tensor:
        choices = choose_tokens(logits[:, None], turns)
        for turn, chosen in zip(turns, choices, strict=True):
            if not turn.is_over:
                turn.accept(chosen, guess=())
        return torch.zeros_like(logits).scatter(1, ids.new_tensor(choices), 1)

    def are_over(*_: object, **__: object) -> Tensor:
        return ids.new_tensor([turn.is_over for turn in turns]).bool()

    model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max(turn.tokens_left for turn in turns),
        logits_processor=[force_chosen_tokens],
        stopping_criteria=[are_over],
    )


def _limits(learner: Learner) -> _DeviceLimits:
    return _GPU_LIMITS if learner.on_gpu else _CPU_LIMITS
