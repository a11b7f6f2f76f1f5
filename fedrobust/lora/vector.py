"""Adapters and updates as vectors, which can be added, scaled and measured.

A ``Vector`` holds ordinary tensors, and a ``Product`` for each LoRA module. A product stands for
the matrix ``scale·B·A`` but keeps only its factors, so that large matrix is rarely formed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

AxisMap = Callable[[Tensor, int], Tensor]
"""A linear map applied along one axis of a tensor."""


@dataclass(frozen=True, eq=False)
class Product:
    """The matrix ``scale · b @ a``, kept as its factors.

    For truncation, ``b`` and ``a`` may also be stacks of matrices.
    """

    b: Tensor
    a: Tensor
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the multiplied-out matrix."""
        return self.b.shape[-2], self.a.shape[-1]

    def matrix(self) -> Tensor:
        """Multiply the factors out."""
        return (self.b * self.scale) @ self.a

    def dot(self, other: Product) -> float:
        """The two matrices' inner product, in float64: ``⟨B₁A₁, B₂A₂⟩ = Σ (B₁ᵀB₂) ∘ (A₁A₂ᵀ)``."""
        b_dots = self.b.double().T @ other.b.double()
        a_dots = self.a.double() @ other.a.double().T
        return self.scale * other.scale * float((b_dots * a_dots).sum())


@dataclass(frozen=True, eq=False)
class Vector:
    """A model or a step between models. It adds, subtracts and scales like any vector.

    A sum of products joins their factors, so it is exact and its rank is the sum of the ranks.
    """

    dense: Mapping[str, Tensor]
    """The ordinary tensors. In the flat space, these include the LoRA factors."""
    products: Mapping[str, Product] = field(default_factory=dict)
    """The LoRA modules, each under the key of its ``A``."""

    __array_ufunc__ = None  # so that a numpy scalar times a Vector reaches __rmul__

    def __add__(self, other: Vector) -> Vector:
        return combination([self, other], [1.0, 1.0])

    def __sub__(self, other: Vector) -> Vector:
        return combination([self, other], [1.0, -1.0])

    def __mul__(self, factor: float) -> Vector:
        return combination([self], [factor])

    __rmul__ = __mul__

    def __neg__(self) -> Vector:
        return self * -1.0

    def dot(self, other: Vector) -> float:
        """The inner product, in float64."""
        dense_part = sum(
            float((tensor.double() * other.dense[key]).sum()) for key, tensor in self.dense.items()
        )
        product_part = sum(
            product.dot(other.products[key]) for key, product in self.products.items()
        )
        return dense_part + product_part

    def norm(self) -> float:
        return math.sqrt(max(self.dot(self), 0.0))

    def size(self) -> int:
        """The number of coordinates, with every product multiplied out."""
        product_size = sum(math.prod(product.shape) for product in self.products.values())
        return product_size + sum(tensor.numel() for tensor in self.dense.values())

    def map_axes(self, transform: AxisMap) -> Vector:
        """Apply a linear map along every axis. A product needs it only on its two outer axes."""
        dense = {}
        for key, tensor in self.dense.items():
            if tensor.numel() > 0:
                for axis in range(tensor.ndim):
                    tensor = transform(tensor, axis)
            dense[key] = tensor
        products = {
            key: Product(transform(product.b, 0), transform(product.a, 1), product.scale)
            for key, product in self.products.items()
        }
        return Vector(dense, products)

    def pack(self, prefix: str) -> dict[str, Tensor]:
        """Convert to plain tensors under ``prefix``, which a rule can keep in its state."""
        packed = {f"{prefix}/dense/{key}": tensor for key, tensor in self.dense.items()}
        for key, product in self.products.items():
            packed[f"{prefix}/b/{key}"] = product.b * product.scale
            packed[f"{prefix}/a/{key}"] = product.a
        return packed

    @staticmethod
    def unpack(packed: Mapping[str, Tensor], prefix: str) -> Vector | None:
        """Read back the vector that :meth:`pack` put under ``prefix``. None if there is none."""
        dense = with_prefix_removed(packed, f"{prefix}/dense/")
        b = with_prefix_removed(packed, f"{prefix}/b/")
        a = with_prefix_removed(packed, f"{prefix}/a/")
        if not dense and not a:
            return None
        return Vector(dense, {key: Product(b[key], a[key]) for key in a})


def combination(vectors: Sequence[Vector], weights: Sequence[float]) -> Vector:
    """The linear combination ``Σ weightᵢ · vectorᵢ``."""
    dense = weighted_sum([vector.dense for vector in vectors], weights)
    products = {
        key: _sum_products([vector.products[key] for vector in vectors], weights)
        for key in vectors[0].products
    }
    return Vector(dense, products)


def weighted_sum(
    models: Sequence[Mapping[str, Tensor]], weights: Sequence[float]
) -> dict[str, Tensor]:
    """The weighted sum of several state dicts, in float32 or a wider dtype."""
    total = {
        key: torch.zeros_like(tensor, dtype=at_least_float32(tensor.dtype))
        for key, tensor in models[0].items()
    }
    for model, weight in zip(models, weights, strict=True):
        if weight != 0 and total:
            terms = [model[key] for key in total]
            torch._foreach_add_(list(total.values()), terms, alpha=float(weight))
    return total


def _sum_products(products: Sequence[Product], weights: Sequence[float]) -> Product:
    """The weighted sum of products, as one product of their factors side by side."""
    b = torch.cat([product.b for product in products], dim=1)
    a = torch.cat([product.a for product in products])
    dtype = at_least_float32(torch.promote_types(b.dtype, a.dtype))
    scales = [
        float(weight) * product.scale for product, weight in zip(products, weights, strict=True)
    ]
    column_scales = torch.from_numpy(np.repeat(scales, [product.rank for product in products]))
    return Product(b.to(dtype) * column_scales.to(b.device, dtype), a.to(dtype))


def with_prefix_removed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Select the tensors whose keys start with ``prefix``, in sorted order, and drop the prefix."""
    return {
        key.removeprefix(prefix): tensors[key] for key in sorted(tensors) if key.startswith(prefix)
    }


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """float32 in place of a half-precision dtype. float64 stays."""
    return torch.promote_types(dtype, torch.float32)
