"""Write an update as a list of numbers, so that the sum of such lists is the sum of the updates.

LoRA's factors will not do, since a sum of products is not the product of the sums. The product
``ΔW`` itself is far too large. So each module's ``ΔW`` is rotated, until the shared adapter's ``B``
spans its first ``r`` rows, and ``A`` its first ``r`` columns:

          r
        ┌───────────────┐
      r │###############│    The kept entries (#) are about as many as the factors have. They
        │###┌───────────┤    hold every change of B alone, and every change of A alone.
        │###│           │
        │###│  left out │    The rest is what is new in both factors at once.
        │###│           │
        └───┴───────────┘

A rotation keeps lengths and angles, so those of the lists are those that the model sees.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.lora.truncation import Shape, truncate_product
from fedrobust.lora.vector import Product, Vector

_TILT = 1e-4
"""A factor with too few directions, such as a first ``B`` of zeros, is tilted this far towards the
axes. Otherwise round-off would choose its rotation, and differently on each machine."""


class Coordinates:
    """The coordinates of steps from the adapter ``base``. Other tensors stay whole."""

    def __init__(self, base: Vector) -> None:
        self._shapes = {key: tensor.shape for key, tensor in base.dense.items()}
        self._modules = {key: _Module(product) for key, product in base.products.items()}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self._sizes += [module.size for module in self._modules.values()]
        self.size = sum(self._sizes)

    def split(self, step: Vector) -> tuple[Array, Vector]:
        """The coordinates of ``step`` in float32, and what they leave out, at the base's rank."""
        parts = [step.dense[key].cpu().float().flatten() for key in self._shapes]
        left_out = {}
        for key, module in self._modules.items():
            entries, left_out[key] = module.split(step.products[key])
            parts.append(entries)
        zeros = {key: torch.zeros(shape) for key, shape in self._shapes.items()}
        return torch.cat(parts).numpy(), Vector(zeros, left_out)

    def step(self, coordinates: Array) -> Vector:
        """The step that has these coordinates, and nothing that they leave out."""
        parts = iter(torch.from_numpy(coordinates.astype(np.float32)).split(self._sizes))
        dense = {key: next(parts).view(shape) for key, shape in self._shapes.items()}
        products = {key: module.product(next(parts)) for key, module in self._modules.items()}
        return Vector(dense, products)


class _Module:
    """The kept entries of one LoRA module: its first columns, and the rest of its first rows."""

    def __init__(self, base: Product) -> None:
        self._rows, self._columns = base.shape
        self._rank = min(base.rank, *base.shape)
        self._left = _Rotation(base.b)
        self._right = _Rotation(base.a.T)
        self.size = self._rank * (self._rows + self._columns - self._rank)

    def split(self, step: Product) -> tuple[Tensor, Product]:
        rank = self._rank
        b = self._left.apply(step.b * step.scale)
        a = self._right.apply(step.a.T).T
        first_columns = b @ a[:, :rank]
        first_rows = b[:rank] @ a[:, rank:]
        entries = torch.cat([first_columns.flatten(), first_rows.flatten()])

        b[:rank] = 0
        a[:, :rank] = 0
        return entries, self._rotated_back(truncate_product(Product(b, a), Shape(rank)))

    def product(self, entries: Tensor) -> Product:
        rank, rows, columns = self._rank, self._rows, self._columns
        first_columns = entries[: rows * rank].view(rows, rank)
        first_rows = entries[rows * rank :].view(rank, columns - rank)
        b = torch.cat([first_columns, torch.eye(rows, rank)], dim=1)
        a = torch.cat([torch.eye(rank, columns), torch.nn.functional.pad(first_rows, (rank, 0))])
        return self._rotated_back(Product(b, a))

    def _rotated_back(self, product: Product) -> Product:
        return Product(self._left.undo(product.b), self._right.undo(product.a.T).T)


class _Rotation:
    """Turns the columns of ``factor`` onto the first axes, by Householder reflections."""

    def __init__(self, factor: Tensor) -> None:
        factor = factor.cpu().double()
        tilt = (_TILT * float(factor.norm())) or 1.0
        reflections = torch.geqrf(factor + tilt * torch.eye(*factor.shape))
        self._reflections = reflections.a.float(), reflections.tau.float()

    def apply(self, matrix: Tensor) -> Tensor:
        return torch.ormqr(*self._reflections, matrix.cpu().float(), transpose=True)

    def undo(self, matrix: Tensor) -> Tensor:
        return torch.ormqr(*self._reflections, matrix)
