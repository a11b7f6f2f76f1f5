"""Conversations that keep their keys and values between turns, and share a cache for each turn.

A GPU spends most of a small pass waiting for Python. So all layers of one shape lie in one tensor,
and a conversation joins or leaves a batch with one copy.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor

Slots = list[list[int]]
"""What lies in each stack: layer ``n``'s keys are slot ``2n``, and its values are the next."""


@dataclass
class Stream:
    """One conversation under one adapter."""

    ids: tuple[int, ...] = ()
    stacks: list[Tensor] = field(default_factory=list)
    """The keys and values of ``ids``, each by slot, head, token and feature."""
    slots: Slots = field(default_factory=list)
    rng: np.random.Generator | None = None

    @classmethod
    def of(cls, model: Any, ids: Sequence[int]) -> Self:
        given, cache = torch.tensor([ids], device=model.device), transformers.DynamicCache()
        model(given, cache=cache, use_cache=True, logits_to_keep=1)
        parts = [part[0] for layer in cache.layers for part in (layer.keys, layer.values)]
        alike = defaultdict(list)
        for slot, part in enumerate(parts):
            alike[part.shape, part.device].append(slot)
        stacks = [torch.stack([parts[slot] for slot in own]) for own in alike.values()]
        return cls(tuple(ids), stacks, list(alike.values()))

    def begin_as(self, other: "Stream", count: int) -> None:
        """Hold the first ``count`` tokens of ``other``, which may be this stream."""
        self.ids, self.slots = other.ids[:count], other.slots
        self.stacks = [stack[:, :, :count] for stack in other.stacks]


class SharedCache:
    """Streams padded on the left, with ``room`` for more tokens. Each row is one stream.

    A pass gives every row as many places. Those that a row does not ``keep`` stay masked.
    """

    def __init__(self, model: Any, streams: Sequence[Stream], room: int) -> None:
        self._model, self.streams, first = model, list(streams), streams[0]
        self._width = width = max(len(each.ids) for each in streams)
        self._kept = np.zeros((len(streams), width + room), dtype=bool)
        self._buffers = [
            like.new_zeros(len(like), len(streams), like.shape[1], width + room, like.shape[3])
            for like in first.stacks
        ]
        for row, each in enumerate(streams):
            self._kept[row, width - len(each.ids) : width] = True
            for buffer, stack in zip(self._buffers, each.stacks, strict=True):
                buffer[:, row, :, width - len(each.ids) : width] = stack
            each.stacks = []
        stacked = zip(first.slots, self._buffers, strict=True)
        parts = dict(pair for slots, buffer in stacked for pair in zip(slots, buffer, strict=True))
        self._layers = [_Layer(parts[at], parts[at + 1]) for at in range(0, len(parts), 2)]

    @property
    def room(self) -> int:
        return self._kept.shape[1] - self._width

    def run(self, tokens: Sequence[Sequence[int]], *, scored: bool) -> Tensor:
        """Each row's logits after each of its next ``tokens``, if they are ``scored``.

        Short rows are padded on the right, where causal attention never sees it.
        """
        count, rows = max(map(len, tokens)), len(tokens)
        ids = [[*own, *[0] * (count - len(own))] for own in tokens]
        places = [
            [len(each.ids) + min(at, len(own) - 1) for at in range(count)]
            for each, own in zip(self.streams, tokens, strict=True)
        ]
        mask = np.hstack([self._kept[:, : self._width], np.ones((rows, count), dtype=bool)])
        for layer in self._layers:
            layer.show(rows, self._width)
        return self._model(
            torch.tensor(ids, device=self._model.device),
            attention_mask=torch.from_numpy(mask).long().to(self._model.device),
            position_ids=torch.tensor(places, device=self._model.device),
            cache=transformers.Cache(self._layers),
            use_cache=True,
            logits_to_keep=count if scored else 1,
        ).logits

    def keep(self, tokens: Sequence[Sequence[int]]) -> None:
        """Add the first so many of each row's tokens in the last pass to its stream."""
        for row, (each, own) in enumerate(zip(self.streams, tokens, strict=True)):
            self._kept[row, self._width : self._width + len(own)] = True
            each.ids += tuple(own)
        self._width += max(map(len, tokens))

    def release(self, rows: Sequence[int]) -> None:
        """These streams get copies of their keys and values, and leave the batch."""
        if not rows:
            return
        places = torch.from_numpy(self._kept[rows].nonzero()[1])
        going = sorted(set(range(len(self.streams))).difference(rows))
        moves = _moves(going)
        for buffer in self._buffers:
            each = places.to(buffer.device).split([len(self.streams[row].ids) for row in rows])
            for row, own in zip(rows, each, strict=True):
                self.streams[row].stacks.append(buffer[:, row].index_select(2, own))
            for row, source in moves.items():
                buffer[:, row, :, : self._width] = buffer[:, source, :, : self._width]
        order = [moves.get(row, row) for row in range(len(going))]
        self.streams, self._kept = [self.streams[row] for row in order], self._kept[order]


def _moves(going: Sequence[int]) -> Mapping[int, int]:
    """The last rows fill the gaps, so that no other is copied."""
    gaps = sorted(set(range(len(going))).difference(going))
    return dict(zip(gaps, going[len(going) - len(gaps) :], strict=True))


class _Layer(transformers.DynamicLayer):  # type: ignore[misc]
    """It writes into buffers. A ``DynamicLayer`` would copy all that it holds for each token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self._buffers = keys, values

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.show(len(keys), (start := self.keys.shape[2]) + keys.shape[2])
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values

    def show(self, rows: int, width: int) -> None:
        self.keys, self.values = (buffer[:rows, :, :width] for buffer in self._buffers)
