"""Smallest maximum eigenvalue averaging: Allouah et al., 2023, https://arxiv.org/abs/2302.04787."""

import numpy as np

from fedrobust.aggregation.geometry import check_subset_count, distances_within, subset_batches
from fedrobust.aggregation.steps import Array, Rule, Updates


class SMEA(Rule):
    """Average the ``n − f`` updates whose covariance has the least top eigenvalue.

    Needs ``n ≥ 2f + 1``, and tries every subset. The error is bounded by the honest covariance's
    top eigenvalue.
    """

    def check(self, n: int, f: int) -> str | None:
        return super().check(n, f) or check_subset_count(n, f)

    def __call__(self, updates: Updates) -> Array:
        size = updates.n - updates.f
        centring = np.eye(size) - 1 / size
        batch_winners = []
        for subsets in subset_batches(updates.n, size):
            distances = distances_within(updates.squared_distances, subsets)
            # Up to a common factor, this matrix has the eigenvalues of a subset's covariance.
            top_eigenvalues = np.linalg.eigvalsh(-centring @ distances @ centring)[:, -1]
            best = top_eigenvalues.argmin()
            batch_winners.append((top_eigenvalues[best], subsets[best].tolist()))
        _, best_subset = min(batch_winners)
        return updates.uniform(best_subset)
