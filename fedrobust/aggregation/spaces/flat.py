"""The flat space, in which every tensor entry is one coordinate of an update.

Models can be large, so the space reads them in chunks. A chunk is a matrix with one row for each
update and one column for each of some coordinates.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from fedrobust.lora.matmul import gram_of
from fedrobust.lora.vector import Vector, weighted_sum

Array = npt.NDArray[Any]
Reducer = Callable[[Tensor], Tensor]
"""Turns an ``n × c`` chunk of coordinates into the ``c`` merged ones."""

_Piece = tuple[str, slice | None]
"""A tensor's key, and the part of its flattened entries to read. None reads them all."""

MAX_CHUNK_VALUES = 1 << 21

_SMALL_VALUES = 1 << 21
"""Updates with at most this many values in all are always measured in float64."""
_FLOAT32_RESOLUTION = 1e-3
"""Float32 can be trusted with a squared distance of at least this fraction of the squared norms."""


class FlatSpace:
    """The updates ``model − base``, where no base means zero. Inputs are never copied whole."""

    def __init__(self, models: Sequence[Vector], base: Vector | None) -> None:
        self.models = models
        self.base = base

    def gram(self) -> Array:
        """The ``n × n`` inner products of the updates, in float64. They are computed once."""
        return self._gram

    def norms(self) -> Array:
        """The updates' lengths. Large dense float32 ones are measured without the Gram matrix."""
        dtypes = {tensor.dtype for vector in self._vectors for tensor in vector.dense.values()}
        is_dense_float32 = not self.models[0].products and dtypes == {torch.float32}
        if is_dense_float32 and self._count_values() > _SMALL_VALUES:
            return np.array([self._update_norm(model.dense) for model in self.models])
        return np.sqrt(self._gram.diagonal().clip(0))

    def combine(self, weights: Array) -> Vector:
        """The model ``base + Σ weightᵢ · updateᵢ``."""
        tensors = [vector.dense for vector in self._vectors]
        return Vector(weighted_sum(tensors, self._vector_weights(weights)))

    def spread(self, weights: Array, may_count: Array) -> Array:
        """The weights nearest to these that ``combine`` takes. Only hidden updates limit them."""
        return weights

    def whole_models(self) -> Sequence[Vector]:
        """The models, for a rule that reads more of them than the Gram matrix."""
        return self.models

    def coordinates(self) -> Iterator[Tensor]:
        """The updates' coordinates, in ``n × c`` chunks."""
        return self._dense_chunks()

    def reduce(self, reducer: Reducer) -> Vector:
        """Merge each chunk with ``reducer``, and return the base plus that merged update."""
        template = self.models[0].dense
        merged_chunks = [reducer(chunk) for chunk in self._dense_chunks()]
        if not merged_chunks:
            return Vector(template)
        sizes = [tensor.numel() for tensor in template.values()]
        steps = torch.cat(merged_chunks).split(sizes)
        dense = {}
        for key, step in zip(template, steps, strict=True):
            start = 0 if self.base is None else self.base.dense[key]
            dense[key] = step.view(template[key].shape) + start
        return Vector(dense)

    @property
    def _vectors(self) -> list[Vector]:
        """The models and, last, any base."""
        return [*self.models] if self.base is None else [*self.models, self.base]

    def _vector_weights(self, weights: Array) -> list[float]:
        """Turn weights over the updates into weights over ``_vectors``."""
        return [*weights] if self.base is None else [*weights, 1 - weights.sum()]

    def _subtract_base(self, chunk: Tensor) -> Tensor:
        """Turn a chunk with a row for each of ``_vectors`` into the updates' chunk, in place."""
        return chunk if self.base is None else chunk[:-1].sub_(chunk[-1])

    @cached_property
    def _gram(self) -> Array:
        # Float32 is faster, so large updates try it first. Its result is kept unless the distances
        # between close updates would be lost in its round-off.
        if self._count_values() > _SMALL_VALUES:
            gram, magnitude = self._inner_products(torch.float32)
            squares = gram.diagonal()
            squared_distances = squares[:, None] + squares - 2 * gram
            pairs = squared_distances[np.triu_indices(len(gram), 1)]
            if pairs.size and np.quantile(pairs, 0.25) > _FLOAT32_RESOLUTION * magnitude:
                return gram
        gram, _ = self._inner_products(torch.float64)
        return gram

    def _inner_products(self, dtype: torch.dtype) -> tuple[Array, float]:
        """Compute the Gram matrix in ``dtype``.

        Also returns the typical size of the numbers that are subtracted to get a squared distance.
        Round-off is in proportion to that size.
        """
        total = np.zeros((len(self.models), len(self.models)))
        for chunk in self._dense_chunks(dtype):
            total += gram_of(chunk).cpu().numpy()
        return (total + total.T) / 2, float(np.median(total.diagonal()))

    def _update_norm(self, model: Mapping[str, Tensor]) -> float:
        tensors = list(model.values())
        if self.base is not None:
            tensors = list(torch._foreach_sub(tensors, [self.base.dense[key] for key in model]))
        return torch.stack(torch._foreach_norm(tensors)).cpu().double().norm().item()

    def _count_values(self) -> int:
        """How many numbers the models hold in all."""
        return len(self.models) * sum(tensor.numel() for tensor in self.models[0].dense.values())

    def _dense_chunks(self, dtype: torch.dtype = torch.float32) -> Iterator[Tensor]:
        """The coordinates of the updates' dense tensors, in ``dtype`` or a wider one.

        One chunk may span several tensors, so that many small tensors cost no more calls.
        """
        sizes = {key: tensor.numel() for key, tensor in self.models[0].dense.items()}
        width = max(1, MAX_CHUNK_VALUES // len(self.models))
        for pieces in _plan_chunks(sizes, width):
            parts = []
            for vector in self._vectors:
                for key, span in pieces:
                    entries = vector.dense[key].ravel()
                    parts.append(entries if span is None else entries[span])
            chunk = torch.cat(parts).view(len(self._vectors), -1)
            chunk = chunk.to(torch.promote_types(dtype, chunk.dtype))
            yield self._subtract_base(chunk)


def _plan_chunks(sizes: Mapping[str, int], width: int) -> Iterator[list[_Piece]]:
    """Divide tensors of these ``sizes`` into lists of pieces, each of at most ``width`` entries."""
    pieces: list[_Piece] = []
    filled = 0
    for key, size in sizes.items():
        for start in range(0, size, width):
            length = min(width, size - start)
            if filled + length > width:
                yield pieces
                pieces = []
                filled = 0
            span = None if length == size else slice(start, start + length)
            pieces.append((key, span))
            filled += length
    if pieces:
        yield pieces
