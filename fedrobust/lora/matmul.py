"""Fast float32 matrix products on a CPU. On other devices these are torch's usual products.

Torch's ``@`` calls MKL, which leaves AVX-512 unused on AMD processors, and so runs at half of
oneDNN's speed. Large products therefore go to oneDNN where that is available. The choice depends on
size and never on timing, so that results repeat.
"""

import math

import torch
from torch import Tensor

_SMALL_PRODUCT = 1 << 23
"""A product with at most this many multiplications uses ``@``."""
_BAND_ROWS = 80
_STRIP_COUNT = 16

# oneDNN is reached through a private operator, so only versions that the tests passed on use it.
_FIRST_TESTED_TORCH = "2.6"
_FIRST_UNTESTED_TORCH = "2.14"


def matmul(left: Tensor, right: Tensor, small: int = _SMALL_PRODUCT) -> Tensor:
    """``left @ right`` for two matrices or two stacks of them, without autograd.

    A product with at most ``small`` multiplications is left to ``@``.
    """
    multiplications = math.prod(left.shape[-2:]) * right.shape[-1]
    if multiplications <= small or not has_onednn(left):
        return left @ right
    if left.ndim > 2:
        return torch.stack([matmul(*pair, small) for pair in zip(left, right, strict=True)])
    # If the weight has gaps between its rows, oneDNN takes a kernel that is 400 times as slow.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")


def gram_of(rows: Tensor) -> Tensor:
    """``rows @ rows.mT``, for a matrix, or a stack of them, that is much wider than it is tall."""
    if not rows.is_cpu:
        return rows @ rows.mT
    row_count, width = rows.shape[-2:]
    if row_count > 2 * _BAND_ROWS:
        return _gram_by_bands(rows)
    can_cut_strips = rows.ndim == 2 and width % _STRIP_COUNT == 0 and rows.is_contiguous()
    if can_cut_strips and not has_onednn(rows):
        return _gram_by_strips(rows)
    return matmul(rows, rows.mT)


def has_onednn(like: Tensor) -> bool:
    """Whether oneDNN can be used for tensors with the device and dtype of ``like``."""
    return (
        like.is_cpu
        and like.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and _FIRST_TESTED_TORCH <= torch.__version__ < _FIRST_UNTESTED_TORCH
        and torch.backends.mkldnn.is_available()
    )


def _gram_by_bands(rows: Tensor) -> Tensor:
    """The result is symmetric, so compute its upper part in bands of rows, and mirror them."""
    row_count = rows.shape[-2]
    gram = rows.new_empty(*rows.shape[:-1], row_count)
    for start in range(0, row_count, _BAND_ROWS):
        end = start + _BAND_ROWS
        band = matmul(rows[..., start:end, :], rows[..., start:, :].mT)
        gram[..., start:end, start:] = band
        gram[..., start:, start:end] = band.mT
    return gram


def _gram_by_strips(rows: Tensor) -> Tensor:
    """One small result would use only one thread, so sum the results of strips of columns."""
    strips = rows.view(len(rows), _STRIP_COUNT, -1).transpose(0, 1)
    return torch.bmm(strips, strips.mT).sum(dim=0)
