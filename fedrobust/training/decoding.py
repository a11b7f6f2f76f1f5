"""Decode turns until each is over, in batches that fit in memory.

``decode`` is the way in. There are two loops behind it:

- ``_decode_batch`` is ours, for models whose layers are all attention. It keeps their caches in
  ``streams.py``. A turn leaves the batch when it is over, and a half-empty batch is filled again.
  Each pass also checks a guess at the next few tokens, which saves passes and keeps the text.
- ``_decode_plainly`` is transformers' own, which knows every architecture's cache. It serves
  models with recurrent layers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedrobust.training.batches import left_padded
from fedrobust.training.budget import PASS_TOKENS
from fedrobust.training.learner import Learner
from fedrobust.training.memory import CACHE_COPIES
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
_FIRST_STEPS = 64
"""A batch's cache is set aside in advance, so a batch runs for this many tokens, or as many as its
longest turn has generated. A high limit on tokens then costs no memory that answers do not use."""
_MAX_BATCH_ROWS = 512
_MAX_GUESS_TOKENS = 12
_MAX_LOOKUP_TOKENS = 4
"""A guess is found by looking up at most this many of the last tokens."""


class _Batch(NamedTuple):
    """Turns that are decoded together for a while."""

    turns: list[Turn]
    steps: int
    """The most tokens that any of them gains."""
    refill_below: int
    """The batch ends early once fewer turns than this are left, so that waiting ones can join."""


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

    def decode_next_batch() -> None:
        batch = _next_batch(learner, _unfinished(turns), keeps_caches=keeps_caches)
        if not keeps_caches:  # a turn that has lost its place is prefilled again later
            _clear_caches(set(turns).difference(batch.turns))
        try:
            if _can_share_cache(learner, batch.turns[0], batch.steps):
                _decode_batch(learner, batch, keeps_caches=keeps_caches)
            else:
                _decode_plainly(learner, batch)
        except RuntimeError:  # if memory ran out, the budget has a smaller batch made
            _clear_caches(batch.turns)
            raise

    with learner.forward.linears.mixed_precision():
        while _unfinished(turns):
            before_batch()
            learner.budget.retrying(decode_next_batch)


def _unfinished(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if not turn.is_over]


def _clear_caches(turns: Iterable[Turn]) -> None:
    for turn in turns:
        turn.stream.clear()


def _next_batch(learner: Learner, waiting: Sequence[Turn], *, keeps_caches: bool) -> _Batch:
    """The longest turn, and as many of the next longest as fit in memory with it.

    So turns that have begun go on before new ones do.
    """
    first, *others = sorted(waiting, key=lambda turn: -turn.length)
    steps = max(_FIRST_STEPS, len(first.tokens))  # so a long answer doubles with each batch
    steps = min(steps, max(turn.tokens_left for turn in waiting))
    candidates = [first, *(turn for turn in others if _can_batch(learner, first, turn, steps))]

    budget = learner.budget
    cache_bytes = budget.cache_bytes
    if not keeps_caches:  # kept caches are held anyway, so smaller batches would save little
        cache_bytes = min(cache_bytes, _limits(learner).cache_bytes)
    token_bytes = budget.footprint.cache_token_bytes(learner.forward.cache_dtype)
    row_bytes = CACHE_COPIES * (first.length + steps) * token_bytes
    max_rows = min(cache_bytes / row_bytes, budget.decoding_tokens, _MAX_BATCH_ROWS)
    if not _can_share_cache(learner, first, steps):  # transformers prefills a batch in one pass
        max_rows = min(max_rows, budget.scoring_tokens / first.length)

    turns = candidates[: max(1, math.floor(max_rows))]
    refill_below = len(turns) // 2 if len(turns) < len(candidates) else 0
    return _Batch(turns, steps, refill_below)


def _can_batch(learner: Learner, first: Turn, other: Turn, steps: int) -> bool:
    """Whether ``other`` gives the same text when it is padded to the length of ``first``."""
    if first.length + min(steps, other.tokens_left) > learner.context_length:
        return False  # GPT-Neo's mask is no wider than its context
    if _may_switch_rope(learner, first, steps) or _may_switch_rope(learner, other, steps):
        return False
    if _can_share_cache(learner, first, steps) or other.length == first.length:
        return True
    return learner.forward.ignores_left_padding


def _may_switch_rope(learner: Learner, turn: Turn, steps: int) -> bool:
    """Whether the turn can grow so long that the model changes its rotary frequencies."""
    return turn.length + steps > learner.forward.rope_switch


def _can_share_cache(learner: Learner, turn: Turn, steps: int) -> bool:
    """Whether the turn's cache can be cut and joined, which a recurrent layer's state cannot.

    A layer with a sliding window keeps all of its keys here, and the model's mask hides old ones.
    """
    return learner.forward.is_all_attention and not _may_switch_rope(learner, turn, steps)


def _decode_batch(learner: Learner, batch: _Batch, *, keeps_caches: bool) -> None:
    """Prefill the turns, and decode them together. A turn leaves the batch when it is over.

    A turn that is not over when the batch ends takes its cache along to the next batch.
    """
    # A turn's last token is left for the first decoding pass, which needs its logits.
    streams = [turn.stream for turn in batch.turns]
    prefill(
        learner.model,
        streams,
        [turn.context[:-1] for turn in batch.turns],
        min(_limits(learner).prefill_tokens, learner.budget.scoring_tokens),
        learner.forward.cache_dtype,
    )
    cache = SharedCache(learner.model, streams, batch.steps)
    turn_of_stream = {id(turn.stream): turn for turn in batch.turns}

    while cache.free_columns and len(cache.streams) >= max(1, batch.refill_below):
        active = [turn_of_stream[id(stream)] for stream in cache.streams]
        guess_length = min(_guess_length(learner, active), cache.free_columns - 1)
        inputs = [(turn.last_token, *_guess(turn, guess_length)) for turn in active]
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
    cache.hand_back(range(len(cache.streams)))


def _guess_length(learner: Learner, turns: Sequence[Turn]) -> int:
    """How many tokens each turn may guess. Guesses fill the tokens that a pass takes for free."""
    # A wrong guess leaves a gap in the cache. Only models that go by position ids allow that.
    if not learner.forward.can_join(learner.context_length):
        return 0
    budget = learner.budget
    idle_tokens = _limits(learner).idle_features // budget.footprint.width
    free_tokens = min(idle_tokens, budget.decoding_tokens)
    spare_context = learner.context_length - max(turn.length for turn in turns)
    return min(_MAX_GUESS_TOKENS, free_tokens // len(turns) - 1, spare_context)


def _guess(turn: Turn, count: int) -> Sequence[int]:
    """Guess up to ``count`` next tokens: those that followed the last few, when they last came.

    This pays because an agent mostly repeats and quotes. Prompt lookup: Saxena, 2023,
    https://github.com/apoorvumang/prompt-lookup-decoding.
    """
    if count <= 0:
        return ()
    ids = turn.context
    text = "".join(map(chr, ids))  # one character for each token, so that rfind can search
    for length in range(min(_MAX_LOOKUP_TOKENS, len(text)), 0, -1):
        start = text.rfind(text[-length:], 0, -1)
        if start >= 0:
            return ids[start + length : start + length + count]
    return ()


def _decode_plainly(learner: Learner, batch: _Batch) -> None:
    """Decode in transformers' own loop. The tokens are still chosen here, and forced on it."""
    model = learner.model
    turns = batch.turns
    _clear_caches(turns)
    ids, mask = left_padded([turn.context for turn in turns], model.device)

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
        max_new_tokens=batch.steps,
        logits_processor=[force_chosen_tokens],
        stopping_criteria=[are_over],
    )


def _limits(learner: Learner) -> _DeviceLimits:
    return _GPU_LIMITS if learner.on_gpu else _CPU_LIMITS
