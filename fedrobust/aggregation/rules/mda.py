"""Minimum-diameter averaging: El Mhamdi et al., 2018, https://arxiv.org/abs/1802.07927."""

from typing import NamedTuple

import numpy as np

from fedrobust.aggregation.geometry import check_subset_count, distances_within, subset_batches
from fedrobust.aggregation.steps import Array, Rule, Updates


class MDA(Rule):
    """Average the ``n − f`` updates with the least diameter: the largest distance between two.

    Needs ``n ≥ 2f + 1``, and tries every subset. The error is at most ``2f/(n − f)`` honest
    diameters. Subsets often share a diameter; the one with the least variance then wins.
    """

    def check(self, n: int, f: int) -> str | None:
        return super().check(n, f) or check_subset_count(n, f)

    def __call__(self, updates: Updates) -> Array:
        batches = subset_batches(updates.n, updates.n - updates.f)
        best = min(_best_in_batch(updates.squared_distances, batch) for batch in batches)
        return updates.uniform(best.indices)


class _Subset(NamedTuple):
    """Subsets compare by diameter first, and then by variance."""

    diameter: float
    variance: float
    indices: list[int]


def _best_in_batch(squared_distances: Array, subsets: Array) -> _Subset:
    distances = distances_within(squared_distances, subsets)
    # These rank the subsets as their true diameters and variances would.
    diameters = distances.max(axis=(1, 2))
    variances = distances.sum(axis=(1, 2))
    best = np.lexsort((variances, diameters))[0]  # the last key sorts first
    return _Subset(diameters[best], variances[best], subsets[best].tolist())
