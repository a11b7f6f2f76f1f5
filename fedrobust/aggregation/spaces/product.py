"""The product space, in which a LoRA module is the matrix ``scale·B·A`` that the model sees.

That matrix is far larger than its factors, so inner products and weighted sums are computed from
the factors alone. Only a rule that reads coordinates has the matrices multiplied out, a few rows at
a time. Modules of one shape are processed in batches, so that a GPU gets a few large calls.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.spaces.flat import MAX_CHUNK_VALUES, Array, FlatSpace, Reducer
from fedrobust.errors import InputError
from fedrobust.lora.matmul import gram_of, matmul
from fedrobust.lora.truncation import MAX_EXACT_SIZE, Shape, truncate_matrix, truncate_product
from fedrobust.lora.vector import Product, Vector, at_least_float32

MAX_COORDINATES = 1 << 28
"""The most coordinates that are multiplied out for one update."""

_MAX_CACHED_GRAM_BYTES = 1 << 29
_CPU_BATCH_VALUES = 1 << 21
"""The values in one batch of modules on a CPU: about what its cache holds."""
_GPU_BATCH_VALUES = 1 << 27
"""The values in one batch of modules on a GPU: enough to keep it busy."""

_Batch = tuple[str, ...]
"""The keys of some modules of one shape. Each member uses one rank for all of them."""


class ProductSpace(FlatSpace):
    """Updates that hold LoRA products. Their other tensors are treated as in the flat space.

    Inner products and merges are computed on ``device``, or else where the factors are. A merged
    model is always returned where the factors are.
    """

    def __init__(
        self,
        models: Sequence[Vector],
        base: Vector | None,
        rank: int | None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(models, base)
        self._rank = rank
        self._device = device
        self._factor_grams: dict[_Batch, tuple[Tensor, Tensor]] = {}
        """``BᵀB`` and ``AAᵀ`` of the stacked factors, kept from the Gram matrix for the merge."""

    def combine(self, weights: Array) -> Vector:
        """The model ``base + Σ weightᵢ · updateᵢ``, truncated to the adapter's rank."""
        vector_weights = self._vector_weights(weights)
        merged: dict[str, Product] = {}
        for batch in self._batches:
            merged |= self._merge_batch(batch, vector_weights)
        products = {key: merged[key] for key in self.models[0].products}  # in the models' order
        return Vector(super().combine(weights).dense, products)

    def coordinates(self) -> Iterator[Tensor]:
        check_dense_size(self.models[0])
        yield from super().coordinates()
        for key in self.models[0].products:
            yield from self._product_chunks(key)

    def reduce(self, reducer: Reducer) -> Vector:
        check_dense_size(self.models[0])
        dense = super().reduce(reducer).dense
        products = {}
        for key, example in self.models[0].products.items():
            merged_chunks = (reducer(chunk) for chunk in self._product_chunks(key))
            matrix = torch.cat(list(merged_chunks)).view(example.shape)
            if self.base is not None:
                matrix += self.base.products[key].matrix()
            products[key] = truncate_matrix(matrix, self._merged_shape(key))
        return Vector(dense, products)

    def _merged_shape(self, key: str) -> Shape:
        """A merged module has the rank asked for, or else the base's, or else the largest sent."""
        if self.base is not None:
            start = self.base.products[key]
            return Shape(self._rank or start.rank, start.a)
        return Shape(self._rank or max(model.products[key].rank for model in self.models))

    def _count_values(self) -> int:
        products = (product for model in self.models for product in model.products.values())
        factor_values = sum(product.rank * sum(product.shape) for product in products)
        return factor_values + super()._count_values()

    def _inner_products(self, dtype: torch.dtype) -> tuple[Array, float]:
        self._factor_grams.clear()
        gram = np.sum([self._batch_gram(batch, dtype) for batch in self._batches], axis=0)
        dense_gram, magnitude = super()._inner_products(dtype)
        magnitude += float(np.median(gram.diagonal()))
        if self.base is not None:  # ⟨x − base, y − base⟩, where the base is the last row and column
            gram = gram[:-1, :-1] - gram[:-1, -1:] - gram[-1:, :-1] + gram[-1, -1]
        return dense_gram + (gram + gram.T) / 2, magnitude

    @cached_property
    def _batches(self) -> list[_Batch]:
        keys_by_kind = defaultdict[Hashable, list[str]](list)
        for key, example in self.models[0].products.items():
            ranks = tuple(vector.products[key].rank for vector in self._vectors)
            keys_by_kind[example.shape, example.a.dtype, example.a.device, ranks].append(key)
        batches = []
        for keys in keys_by_kind.values():
            size = self._modules_per_batch(keys[0])
            batches += [tuple(keys[start : start + size]) for start in range(0, len(keys), size)]
        return batches

    def _modules_per_batch(self, key: str) -> int:
        """How many modules like ``key`` fit in one batch."""
        products = [vector.products[key] for vector in self._vectors]
        total_rank = sum(product.rank for product in products)
        # A module needs its stacked factors, and room for eight small square matrices as well.
        module_values = total_rank * (sum(products[0].shape) + 8 * total_rank)
        device = self._device or products[0].a.device
        batch_values = _CPU_BATCH_VALUES if device.type == "cpu" else _GPU_BATCH_VALUES
        return max(1, batch_values // module_values)

    def _batch_gram(self, batch: _Batch, dtype: torch.dtype) -> Array:
        """The inner products between all ``_vectors``, over the modules of one batch.

        ``⟨BᵢAᵢ, BⱼAⱼ⟩`` is the sum of the entries of ``(BᵢᵀBⱼ) ∘ (AᵢAⱼᵀ)``. The vectors are taken
        in groups, and each pair of groups fills one tile, so that memory stays bounded.
        """
        vectors = self._vectors
        max_rank = max(vector.products[batch[0]].rank for vector in vectors)
        group_size = max(1, MAX_EXACT_SIZE // max_rank)
        groups = [slice(start, start + group_size) for start in range(0, len(vectors), group_size)]
        stacks = [_StackedFactors(vectors[group], batch, dtype, self._device) for group in groups]

        gram = np.empty((len(vectors), len(vectors)))
        for i, left in enumerate(stacks):
            for j, right in enumerate(stacks[i:], start=i):
                if i == j:
                    gram_b, gram_a = gram_of(left.b.mT), gram_of(left.a)
                else:
                    gram_b, gram_a = matmul(left.b.mT, right.b), matmul(left.a, right.a.mT)
                terms = left.scales[..., None] * (gram_b * gram_a) * right.scales[:, None]
                tile = (left.owners.T @ terms.sum(dim=0) @ right.owners).cpu().numpy()
                gram[groups[i], groups[j]] = tile
                gram[groups[j], groups[i]] = tile.T

        # With a single tile, its two matrices cover all the vectors, and a merge can reuse them.
        cached_bytes = 2 * gram_b.nbytes * len(self._factor_grams)
        if len(stacks) == 1 and cached_bytes < _MAX_CACHED_GRAM_BYTES:
            self._factor_grams[batch] = gram_b, gram_a
        return gram

    def _merge_batch(self, batch: _Batch, vector_weights: list[float]) -> dict[str, Product]:
        """The weighted sum of ``_vectors`` for each module of one batch, truncated."""
        vectors = self._vectors
        used = [index for index, weight in enumerate(vector_weights) if abs(weight) > 0]
        if not used:
            used = [0]  # the sum is zero, and one vector is enough to give it a shape
        dtypes = (vectors[index].products[batch[0]].a.dtype for index in used)
        dtype = reduce(torch.promote_types, dtypes, torch.float32)

        # Side by side, and with B's columns weighted, the factors multiply to the exact sum.
        stack = _StackedFactors([vectors[index] for index in used], batch, dtype, self._device)
        used_weights = stack.owners.new_tensor(vector_weights)[used]
        column_weights = stack.scales * (stack.owners @ used_weights)
        grams = self._cached_grams(batch, used, column_weights)
        total = Product(stack.b.mul_(column_weights[:, None].to(dtype)), stack.a)
        truncated = truncate_product(total, self._batch_shape(batch), grams)

        device = self.models[0].products[batch[0]].a.device
        modules = zip(batch, truncated.b.to(device), truncated.a.to(device), strict=True)
        return {key: Product(b.clone(), a.clone()) for key, b, a in modules}

    def _cached_grams(
        self, batch: _Batch, used: list[int], column_weights: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """``BᵀB`` and ``AAᵀ`` of the weighted sum of the ``used`` vectors, if they are cached."""
        if batch not in self._factor_grams:
            return None
        ranks = [vector.products[batch[0]].rank for vector in self._vectors]
        is_used = np.isin(np.arange(len(ranks)), used)
        columns = np.flatnonzero(is_used.repeat(ranks)).tolist()
        gram_b, gram_a = (gram[:, columns][..., columns] for gram in self._factor_grams[batch])
        weighted_gram_b = gram_b * column_weights[:, None] * column_weights[..., None]
        return weighted_gram_b.to(gram_b.dtype), gram_a

    def _batch_shape(self, batch: _Batch) -> Shape:
        """The merged shapes of a batch's modules, as one shape for the whole stack."""
        shapes = [self._merged_shape(key) for key in batch]
        spare_rows = [shape.spare for shape in shapes if shape.spare is not None]
        return Shape(shapes[0].rank, torch.stack(spare_rows) if spare_rows else None)

    def _product_chunks(self, key: str) -> Iterator[Tensor]:
        """The multiplied-out updates of one module, a few rows of the matrix in each chunk."""
        products = [vector.products[key] for vector in self._vectors]
        dtype = at_least_float32(products[0].a.dtype)
        rank = max(product.rank for product in products)
        pad = torch.nn.functional.pad  # with zeros, so that factors of different ranks stack
        b = torch.stack([pad(p.b.to(dtype) * p.scale, (0, rank - p.rank)) for p in products])
        a = torch.stack([pad(p.a.to(dtype), (0, 0, 0, rank - p.rank)) for p in products])
        rows_per_chunk = max(1, MAX_CHUNK_VALUES // (len(products) * a.shape[2]))
        for b_rows in b.split(rows_per_chunk, dim=1):
            yield self._subtract_base(torch.bmm(b_rows, a).flatten(1))


class _StackedFactors:
    """A copy of several vectors' factors side by side, for each module of a batch.

    Attributes:
        b: ``modules × outputs × R``, where ``R`` is the sum of the vectors' ranks.
        a: ``modules × R × inputs``.
        scales: ``modules × R``, with the LoRA scale of each column of ``b``.
        owners: ``R × vectors``, with a 1 where a column of ``b`` belongs to a vector.
    """

    def __init__(
        self,
        vectors: Sequence[Vector],
        batch: _Batch,
        dtype: torch.dtype,
        device: torch.device | None,
    ) -> None:
        modules = [[vector.products[key] for vector in vectors] for key in batch]
        ranks = [product.rank for product in modules[0]]
        outputs, inputs = modules[0][0].shape
        device = device or modules[0][0].a.device

        self.a = torch.empty(len(batch), sum(ranks), inputs, dtype=dtype, device=device)
        self.b = self.a.new_empty(len(batch), sum(ranks), outputs).mT
        for products, b, a in zip(modules, self.b, self.a, strict=True):
            torch.cat([product.b.to(b).T for product in products], out=b.T)
            torch.cat([product.a.to(a) for product in products], out=a)

        scales = np.array([[product.scale for product in module] for module in modules], float)
        self.scales = torch.from_numpy(scales.repeat(ranks, axis=1)).to(device)
        self.owners = torch.from_numpy(np.eye(len(ranks)).repeat(ranks, axis=0)).to(device)


def check_dense_size(vector: Vector) -> None:
    """Raise ``InputError`` if the vector's products are too large to multiply out."""
    if vector.products and vector.size() > MAX_COORDINATES:
        raise InputError(
            f"This rule reads every coordinate, and these adapters multiply out to "
            f"{vector.size():,}, over the limit of {MAX_COORDINATES:,}. Choose a rule that needs "
            "only distances, such as 'caf', or put 'flat:' before the rule to run it on factors."
        )
