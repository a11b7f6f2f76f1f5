"""Tensor routines for the rules that read coordinates.

The first half computes order statistics, such as medians and trimmed means. It works on a chunk: a
matrix with one row for each update and one column for each coordinate. The second half has linear
maps along one axis of a tensor, for ``Updates.transformed``.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.lora.vector import at_least_float32

_MIN_NETWORK_WIDTH = 512
"""A chunk with fewer columns is sorted by ``torch.sort``, and not by a sorting network."""


def mean_of_middle(chunk: Tensor, drop: int) -> tuple[Tensor, Tensor]:
    """Average each column without its ``drop`` smallest and ``drop`` largest values.

    Returns the means, and each row's share of the values that were averaged.
    """
    kept = sort_columns(chunk)[drop : len(chunk) - drop]
    return torch.stack(kept).mean(dim=0), _row_shares(chunk, kept[0], kept[-1])


def mean_around_median(chunk: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """Average the ``keep`` values of each column that are nearest its median.

    Returns the means, and each row's share of the values that were averaged.
    """
    n = len(chunk)
    ordered = torch.stack(sort_columns(chunk))
    twice_median = ordered[(n - 1) // 2] + ordered[n // 2]
    # The kept values are a window of the sorted column. The window moves up by one for as long as
    # the value that enters it is nearer the median than the value that leaves it.
    window_start = (ordered[: n - keep] + ordered[keep:] < twice_median).sum(dim=0)
    kept = ordered.gather(0, window_start + torch.arange(keep, device=chunk.device)[:, None])
    return kept.mean(dim=0), _row_shares(chunk, kept[0], kept[-1])


def sort_columns(chunk: Tensor) -> list[Tensor]:
    """Sort every column of ``chunk``, and return the rows of the result.

    On a CPU, ``torch.sort`` sorts one short column at a time. A sorting network instead takes the
    minimum and maximum of whole rows, which vectorises.
    """
    if not chunk.is_cpu or chunk.shape[1] < _MIN_NETWORK_WIDTH:
        return list(chunk.sort(dim=0).values)
    rows = list(chunk.clone())
    scratch = torch.empty_like(chunk[0])
    for i, j in _sorting_network(len(rows)):
        torch.minimum(rows[i], rows[j], out=scratch)
        torch.maximum(rows[i], rows[j], out=rows[j])
        rows[i], scratch = scratch, rows[i]
    return rows


def _sorting_network(n: int) -> Iterator[tuple[int, int]]:
    """The pairs of positions that Batcher's odd-even merge sort compares, for any ``n``."""
    run_length = 1  # each pass merges pairs of sorted runs of this length
    while run_length < n:
        gap = run_length
        while gap:
            for start in range(gap % run_length, n - gap, 2 * gap):
                for i in range(start, min(start + gap, n - gap)):
                    in_same_merge = i // (2 * run_length) == (i + gap) // (2 * run_length)
                    if in_same_merge:
                        yield i, i + gap
            gap //= 2
        run_length *= 2


def _row_shares(chunk: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Each row's share of a column's values from ``low`` to ``high``, averaged over the columns.

    Equal values get equal shares.
    """
    in_range = chunk.clamp(low, high).eq_(chunk)  # 1.0 or 0.0
    return in_range @ in_range.sum(dim=0).reciprocal_() / chunk.shape[1]


def low_frequencies(tensor: Tensor, axis: int, share: float) -> Tensor:
    """The lowest ``share`` of the DCT coefficients along ``axis``."""
    return dct(tensor, axis, math.ceil(tensor.shape[axis] * share))


def dct(tensor: Tensor, axis: int, count: int) -> Tensor:
    """At most the first ``count`` coefficients of the orthonormal DCT-II along ``axis``.

    They come from an FFT of the signal, padded with zeros to twice its length.
    """
    signal = tensor.to(at_least_float32(tensor.dtype)).movedim(axis, -1)
    length = signal.shape[-1]
    frequencies = torch.arange(min(count, length)).to(signal)
    spectrum = torch.fft.rfft(signal, n=2 * length)[..., : len(frequencies)]
    normalisation = (torch.where(frequencies == 0, 1.0, 2.0).to(signal) / length).sqrt()
    phase = -math.pi * frequencies / (2 * length)
    coefficients = (spectrum * torch.polar(normalisation, phase)).real
    return coefficients.movedim(-1, axis).contiguous()


def count_sketch(tensor: Tensor, axis: int, width: int) -> Tensor:
    """Fold a long axis into ``width`` buckets with fixed random signs.

    Inner products are kept in expectation. An axis no longer than ``width`` is left alone.
    """
    signal = tensor.to(at_least_float32(tensor.dtype)).movedim(axis, -1)
    length = signal.shape[-1]
    if length <= width:
        return tensor
    signs = torch.from_numpy(seeds.generator("sketch", axis, length).choice([-1.0, 1.0], length))
    padded = torch.nn.functional.pad(signal * signs.to(signal), (0, -length % width))
    return padded.unflatten(-1, (-1, width)).sum(dim=-2).movedim(-1, axis)
