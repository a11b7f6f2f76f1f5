"""Truncate a matrix ``M`` to the nearest rank-``r`` adapter, from which training can go on.

A sum of adapters has the sum of their ranks, so every merge ends here. ``truncate_product`` takes
``M`` as two factors, and ``truncate_matrix`` takes it dense. Each also takes a stack of matrices of
one shape, so that a GPU gets many in one call.

Both find the leading right singular vectors ``V``, and return the exact projection ``M·V·Vᵀ``. So
an error in ``V`` loses a little of ``M``, and never adds anything to it.

The result's ``A`` is ``Vᵀ/√3``, the scale at which PEFT draws a fresh ``A``, and its ``B`` carries
the singular values. A member's learning rate therefore means the same in every round.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrobust.lora.matmul import matmul
from fedrobust.lora.vector import Product, at_least_float32

MAX_EXACT_SIZE = 640
"""The largest eigenproblem that is solved exactly. The cost is cubic, so larger ones iterate."""

_KRYLOV_DEPTH = 6
_KRYLOV_EXTRA_COLUMNS = 8
_ROW_NORM = 1 / math.sqrt(3)
"""The length of each row of a truncated ``A``."""

_LinearMap = Callable[[Tensor], Tensor]
"""Multiplies a block of column vectors by a matrix, which need never be formed."""


@dataclass(frozen=True, eq=False)
class Shape:
    """What a truncation must produce."""

    rank: int
    spare: Tensor | None = None
    """Rows that fill ``A`` if the matrix has fewer than ``rank`` directions: the base's ``A``."""


def truncate_product(
    product: Product, shape: Shape, grams: tuple[Tensor, Tensor] | None = None
) -> Product:
    """Truncate a factored matrix. ``grams`` are ``bᵀb`` and ``aaᵀ``, if the caller has them."""
    a = product.a
    b = product.b if product.scale == 1 else product.b * product.scale
    if product.rank <= MAX_EXACT_SIZE:
        if grams is None:
            grams = b.double().mT @ b.double(), a.double() @ a.double().mT
        coefficients = _singular_vector_coefficients(*grams, shape.rank)
        directions = matmul(coefficients.to(a).mT, a).mT
    elif min(product.shape) <= MAX_EXACT_SIZE:
        return truncate_matrix(b @ a, shape)
    else:
        directions = _krylov_directions(
            lambda v: b @ (a @ v), lambda u: a.mT @ (b.mT @ u), a, shape.rank
        )

    def multiply(vectors: Tensor) -> Tensor:
        return matmul(matmul(a, vectors).mT, b.mT).mT  # b @ a @ vectors

    return _project(multiply, directions, shape)


def truncate_matrix(matrix: Tensor, shape: Shape) -> Product:
    """Truncate a dense matrix."""
    matrix = matrix.to(at_least_float32(matrix.dtype))
    rows, columns = matrix.shape[-2:]
    if min(rows, columns) > MAX_EXACT_SIZE:
        directions = _krylov_directions(matrix.matmul, matrix.mT.matmul, matrix, shape.rank)
    else:
        precise = matrix.double()
        if rows < columns:  # solve the smaller of the two eigenproblems
            directions = precise.mT @ _leading_eigenvectors(precise @ precise.mT, shape.rank)
        else:
            directions = _leading_eigenvectors(precise.mT @ precise, shape.rank)
    return _project(matrix.matmul, directions.to(matrix), shape)


def balance_factors(product: Product) -> Product:
    """Rescale the factors so that no column of ``scale·b`` is longer than its row of ``a``.

    The matrix stays the same. This is needed after a server step above 1. AdamW moves ``A`` by a
    fixed amount, which changes the product in proportion to ``B``. So if ``B`` carries the singular
    values, members' noise multiplies them in every round. A mean damps that growth, but a longer
    server step undoes the damping, and the adapter would blow up.
    """
    ratio = product.b.norm(dim=0) * abs(product.scale) / product.a.norm(dim=1)
    stretch = ratio.nan_to_num(1, posinf=1).sqrt().clamp(min=1)
    return Product(product.b / stretch, product.a * stretch[:, None], product.scale)


def _singular_vector_coefficients(gram_b: Tensor, gram_a: Tensor, rank: int) -> Tensor:
    """The leading right singular vectors of ``b @ a``, as combinations of the rows of ``a``.

    With ``bᵀb = LLᵀ``, the coefficients are ``L·u`` for the leading eigenvectors ``u`` of
    ``Lᵀ(aaᵀ)L``. Nothing is inverted, so the jitter in ``L`` does no harm.
    """
    root = _cholesky_with_jitter(gram_b)
    core = root.mT @ gram_a.double() @ root
    core = core / core.amax((-2, -1), keepdim=True).clamp_min(1e-300)
    # Solving more finely than the Grams were computed would double the time and gain nothing.
    core = core.to(gram_b.dtype)
    coefficients = root @ _leading_eigenvectors(core, rank).double()
    return torch.nn.functional.normalize(coefficients, dim=-2, eps=1e-300)


def _cholesky_with_jitter(gram: Tensor) -> Tensor:
    """A float64 ``L`` with ``LLᵀ ≈ gram``, even if ``gram`` is singular.

    The matrix is scaled to a unit diagonal, and a small jitter is added to that diagonal. For each
    matrix of a stack, the jitter grows tenfold until the factorisation succeeds.
    """
    lengths = gram.diagonal(0, -2, -1).double().sqrt()[..., None]
    divisor = torch.where(lengths > 0, lengths, 1.0)
    cosines = gram.double() / divisor / divisor.mT
    identity = torch.eye(cosines.shape[-1]).to(cosines)
    jitter = torch.full_like(cosines[..., :1, :1], 16 * torch.finfo(gram.dtype).eps)
    while True:
        factor, error_codes = torch.linalg.cholesky_ex(cosines + jitter * identity)
        needs_retry = error_codes[..., None, None].bool() & (jitter < 1)
        if not needs_retry.any():
            return lengths * factor
        jitter = torch.where(needs_retry, 10 * jitter, jitter)


def _leading_eigenvectors(symmetric: Tensor, count: int) -> Tensor:
    """At most ``count`` eigenvectors, largest first. Those that are only round-off become zero."""
    values, vectors = torch.linalg.eigh(symmetric)
    is_significant = values > values[..., -1:].clamp_min(0) * 1e-14
    masked = vectors * is_significant[..., None, :]
    return masked[..., -count:].flip(-1)


def _krylov_directions(
    multiply: _LinearMap, multiply_transposed: _LinearMap, like: Tensor, rank: int
) -> Tensor:
    """Estimate the leading right singular vectors by block Krylov iteration, from a fixed start.

    The method is Musco and Musco's (2015). ``like`` gives the width, the dtype and the device.
    """
    block = _fixed_noise(like.shape[-1], rank + _KRYLOV_EXTRA_COLUMNS).to(like)
    blocks = []
    for _ in range(_KRYLOV_DEPTH):
        left_block = torch.linalg.qr(multiply(block)).Q
        block = torch.linalg.qr(multiply_transposed(left_block)).Q
        blocks.append(block)
    basis = torch.linalg.qr(torch.cat(blocks, dim=-1)).Q
    image = multiply(basis).double()
    return basis @ _leading_eigenvectors(image.mT @ image, rank).to(basis)


def _project(multiply: _LinearMap, directions: Tensor, shape: Shape) -> Product:
    """Project the matrix on the columns of ``directions``, and return the result's factors.

    If the matrix has too few directions, the last columns are zero or missing, and are filled in.
    """
    direction_count = directions.any(dim=-2, keepdim=True).sum(dim=-1, keepdim=True)
    is_deficient = bool((direction_count < shape.rank).any())
    spare = None if shape.spare is None else shape.spare.to(directions)
    if is_deficient:
        directions = _fill_directions(directions, direction_count, spare, shape.rank)

    basis = torch.linalg.qr(directions).Q
    # A singular vector's sign is arbitrary, so make each vector's largest entry positive.
    largest_entries = basis.gather(-2, basis.abs().argmax(-2, keepdim=True))
    basis = basis * largest_entries.sign()
    basis = torch.nn.functional.pad(basis, (0, shape.rank - basis.shape[-1]))
    b = multiply(basis) / _ROW_NORM
    a = basis.mT * _ROW_NORM

    if is_deficient and spare is not None and spare.shape == a.shape:
        # A matrix that is wholly zero gets a zero B, and keeps the spare rows unchanged as its A.
        is_nonzero = direction_count > 0
        return Product(torch.where(is_nonzero, b, 0), torch.where(is_nonzero, a, spare))
    return Product(b, a)


def _fill_directions(
    directions: Tensor, direction_count: Tensor, spare: Tensor | None, rank: int
) -> Tensor:
    """``rank`` columns: the non-zero directions, then the ``spare`` rows, and then fixed noise."""
    *stack, width, column_count = directions.shape
    sources = [directions]
    if spare is not None:
        sources.append(spare.mT)
    sources.append(_fixed_noise(width, rank).to(directions).expand(*stack, -1, -1))

    # Each matrix of a stack has its own count. From there on, skip its columns of zeros.
    positions = torch.arange(rank, device=direction_count.device)
    filler_positions = positions - direction_count + column_count
    chosen = torch.where(positions < direction_count, positions, filler_positions)
    return torch.cat(sources, dim=-1).take_along_dim(chosen, -1)


def _fixed_noise(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
