"""The key-value caches behind ``decoding.py``.

A ``Stream`` is one conversation's cache, which it keeps between turns. For a turn, ``prefill``
brings streams up to their prompts. They then move into one ``SharedCache`` to be decoded as a
batch, and each is handed back when its turn ends.

A GPU spends most of a small pass waiting for Python. So the keys and values of all layers of one
shape lie in one tensor, a *stack*, and a stream joins or leaves a batch with one copy.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor


@dataclass
class Stream:
    """One conversation's cached keys and values, under one adapter."""

    ids: tuple[int, ...] = ()
    """The tokens that are cached."""
    stacks: list[Tensor] = field(default_factory=list)
    """Each is indexed by slot, head, token and feature. Empty while a ``SharedCache`` has them."""
    slots: list[list[int]] = field(default_factory=list)
    """What lies in each stack: layer ``n``'s keys are slot ``2n``, and its values are the next."""
    rng: np.random.Generator | None = None
    """For sampling. Without one, the stream is decoded greedily."""

    @classmethod
    def compute(cls, model: Any, ids: Sequence[int], dtype: torch.dtype) -> Self:
        """Run the model on ``ids``, and return a stream that has them cached in ``dtype``."""
        cache = transformers.DynamicCache()
        inputs = torch.tensor([ids], device=model.device)
        model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
        tensors = []
        for layer in cache.layers:
            tensors += [layer.keys[0].to(dtype), layer.values[0].to(dtype)]
        slots_by_shape = defaultdict(list)
        for slot, tensor in enumerate(tensors):
            slots_by_shape[tensor.shape, tensor.device].append(slot)
        slots = list(slots_by_shape.values())
        stacks = [torch.stack([tensors[slot] for slot in stack_slots]) for stack_slots in slots]
        return cls(tuple(ids), stacks, slots)

    def clear(self) -> None:
        self.ids = ()
        self.stacks = []

    def take_prefix(self, source: "Stream", count: int) -> None:
        """Hold just the first ``count`` tokens of ``source``, which may be this stream."""
        self.ids = source.ids[:count]
        self.slots = source.slots
        self.stacks = [stack[:, :, :count] for stack in source.stacks]


def prefill(
    model: Any,
    streams: Sequence[Stream],
    prompts: Sequence[tuple[int, ...]],
    max_pass_tokens: int,
    dtype: torch.dtype,
) -> None:
    """Make each stream hold exactly its prompt, computing only what it has not yet cached."""
    # Attempts at one task have the same prompt, which is computed only once.
    by_prompt = dict(zip(prompts, streams, strict=True))
    _prefill_distinct(model, list(by_prompt.values()), list(by_prompt), max_pass_tokens, dtype)
    for stream, prompt in zip(streams, prompts, strict=True):
        if stream is not by_prompt[prompt]:
            stream.take_prefix(by_prompt[prompt], len(prompt))


def _prefill_distinct(
    model: Any,
    streams: Sequence[Stream],
    prompts: Sequence[tuple[int, ...]],
    max_pass_tokens: int,
    dtype: torch.dtype,
) -> None:
    for stream, prompt in zip(streams, prompts, strict=True):
        stream.take_prefix(stream, _common_length([stream.ids, prompt]))
    _share_prefix(model, streams, prompts[0][: _common_length(prompts)], dtype)

    pending = [
        (stream, prompt[len(stream.ids) :])
        for stream, prompt in zip(streams, prompts, strict=True)
        if len(prompt) > len(stream.ids)
    ]
    pending.sort(key=lambda pair: -len(pair[1]))
    while pending:
        longest = len(pending[0][1])
        count = max(1, max_pass_tokens // longest)
        batch_streams, new_tokens = zip(*pending[:count], strict=True)
        cache = SharedCache(model, batch_streams, longest)
        cache.run(new_tokens, needs_logits=False)
        cache.keep(new_tokens)
        cache.hand_back(range(len(batch_streams)))
        pending = pending[count:]


def _share_prefix(
    model: Any, streams: Sequence[Stream], prefix: tuple[int, ...], dtype: torch.dtype
) -> None:
    """Give ``prefix``, with which all prompts begin, to the streams that lack it.

    It comes from the longest stream if that has at least half of it, and is else computed once.
    """
    source = max(streams, key=lambda stream: len(stream.ids))
    if not source.stacks or 2 * len(source.ids) < len(prefix):
        source = Stream.compute(model, prefix or (0,), dtype)  # one token gives the stacks' shapes
    count = min(len(prefix), len(source.ids))
    for stream in streams:
        if len(stream.ids) < count or not stream.stacks:
            stream.take_prefix(source, count)


def _common_length(sequences: Sequence[tuple[int, ...]]) -> int:
    return len(os.path.commonprefix(sequences))  # noqa: RUF071 (these are not paths)


class SharedCache:
    """The caches of several streams as one batch, with a row for each and a column for each token.

    Rows are padded on the left. Each pass writes the same columns in every row, and ``keep`` then
    says which of those hold real tokens. The others stay masked.
    """

    def __init__(self, model: Any, streams: Sequence[Stream], new_columns: int) -> None:
        """Take over the streams' stacks, and set ``new_columns`` aside for later passes."""
        self._model = model
        self.streams = list(streams)
        self._used_columns = max(len(stream.ids) for stream in streams)
        columns = self._used_columns + new_columns
        self._is_kept = np.zeros((len(streams), columns), dtype=bool)

        self._buffers: list[Tensor] = []
        """One for each stack, indexed by slot, row, head, column and feature."""
        for stack in streams[0].stacks:
            slot_count, heads, _, features = stack.shape
            shape = (slot_count, len(streams), heads, columns, features)
            self._buffers.append(stack.new_zeros(shape))
        for row, stream in enumerate(streams):
            span = slice(self._used_columns - len(stream.ids), self._used_columns)
            self._is_kept[row, span] = True
            for buffer, stack in zip(self._buffers, stream.stacks, strict=True):
                buffer[:, row, :, span] = stack
            stream.stacks = []

        by_slot: dict[int, Tensor] = {}
        for slots, buffer in zip(streams[0].slots, self._buffers, strict=True):
            by_slot.update(zip(slots, buffer, strict=True))
        self._layers = [
            _BufferedLayer(by_slot[slot], by_slot[slot + 1]) for slot in range(0, len(by_slot), 2)
        ]

    @property
    def free_columns(self) -> int:
        return self._is_kept.shape[1] - self._used_columns

    def run(self, tokens: Sequence[Sequence[int]], *, needs_logits: bool) -> Tensor:
        """Run the model on each row's next ``tokens``, and return the logits after each token.

        Without ``needs_logits``, only the last column's are made. Short rows are padded on the
        right, where causal attention never sees it.
        """
        width = max(map(len, tokens))
        ids = []
        positions = []
        for stream, row_tokens in zip(self.streams, tokens, strict=True):
            padding = width - len(row_tokens)
            row_positions = list(range(len(stream.ids), len(stream.ids) + len(row_tokens)))
            ids.append([*row_tokens] + [0] * padding)
            positions.append(row_positions + [row_positions[-1]] * padding)
        new_mask = np.ones((len(tokens), width), dtype=bool)
        mask = np.hstack([self._is_kept[:, : self._used_columns], new_mask])
        for layer in self._layers:
            layer.expose(len(tokens), self._used_columns)
        device = self._model.device
        return self._model(
            torch.tensor(ids, device=device),
            attention_mask=torch.from_numpy(mask).long().to(device),
            position_ids=torch.tensor(positions, device=device),
            cache=transformers.Cache(self._layers),
            use_cache=True,
            logits_to_keep=width if needs_logits else 1,
        ).logits

    def keep(self, tokens: Sequence[Sequence[int]]) -> None:
        """Add ``tokens`` to the streams. Each row's must be a prefix of what it was last run on."""
        start = self._used_columns
        for row, (stream, row_tokens) in enumerate(zip(self.streams, tokens, strict=True)):
            self._is_kept[row, start : start + len(row_tokens)] = True
            stream.ids += tuple(row_tokens)
        self._used_columns += max(map(len, tokens))

    def hand_back(self, rows: Sequence[int]) -> None:
        """Give these rows' streams copies of their keys and values."""
        if not rows:
            return
        kept_columns = torch.from_numpy(self._is_kept[list(rows)].nonzero()[1])
        lengths = [len(self.streams[row].ids) for row in rows]
        for buffer in self._buffers:
            columns_by_row = kept_columns.to(buffer.device).split(lengths)
            for row, columns in zip(rows, columns_by_row, strict=True):
                self.streams[row].stacks.append(buffer[:, row].index_select(2, columns))

    def drop(self, rows: Sequence[int]) -> None:
        """Take these rows out of the batch. The order of the remaining ``streams`` may change."""
        staying = sorted(set(range(len(self.streams))).difference(rows))
        source_of_gap = _gap_fillers(staying)
        used = slice(self._used_columns)
        for buffer in self._buffers:
            for gap, source in source_of_gap.items():
                buffer[:, gap, :, used] = buffer[:, source, :, used]
        order = [source_of_gap.get(row, row) for row in range(len(staying))]
        self.streams = [self.streams[row] for row in order]
        self._is_kept = self._is_kept[order]


def _gap_fillers(staying: Sequence[int]) -> dict[int, int]:
    """For each gap among the first rows, the last row that moves into it. No other is copied."""
    gaps = sorted(set(range(len(staying))).difference(staying))
    last_rows = staying[len(staying) - len(gaps) :]
    return dict(zip(gaps, last_rows, strict=True))


class _BufferedLayer(transformers.DynamicLayer):  # type: ignore[misc]
    """A layer's cache that writes into buffers. ``DynamicLayer`` copies itself for each token."""

    def __init__(self, key_buffer: Tensor, value_buffer: Tensor) -> None:
        super().__init__()
        self.dtype = key_buffer.dtype
        self.device = key_buffer.device
        self.is_initialized = True
        self._key_buffer = key_buffer
        self._value_buffer = value_buffer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        self.expose(len(keys), start + keys.shape[2])
        self.keys[:, :, start:] = keys
        self.values[:, :, start:] = values
        return self.keys, self.values

    def expose(self, rows: int, columns: int) -> None:
        """Let the model see this much of the buffers."""
        self.keys = self._key_buffer[:rows, :, :columns]
        self.values = self._value_buffer[:rows, :, :columns]
