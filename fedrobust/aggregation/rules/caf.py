"""The covariance-bound agnostic filter: Allouah et al., 2025, https://arxiv.org/abs/2505.01874."""

import numpy as np

from fedrobust.aggregation.geometry import top_component
from fedrobust.aggregation.steps import Array, Rule, Updates


class CAF(Rule):
    """Keep lowering the weights of updates that lie far out along the direction of most variance.

    Needs ``n ≥ 2f + 1``. Every update starts with a credit of 1, and the filter runs until ``2f``
    of credit is gone. Of the weightings that it met, it takes the one whose covariance has the
    least top eigenvalue. The error is bounded by the honest covariance's top eigenvalue rather than
    by its trace.
    """

    def __call__(self, updates: Updates) -> Array:
        credit = np.ones(updates.n)
        best_weights = updates.uniform()
        least_variance = np.inf
        while credit.sum() > updates.n - 2 * updates.f:
            weights = credit / credit.sum()
            variance, offsets = top_component(updates.squared_distances, weights)
            if variance < least_variance:
                best_weights, least_variance = weights, variance
            outlier_scores = np.where(credit > 0, offsets**2, 0)
            if not outlier_scores.any():
                break
            credit *= 1 - outlier_scores / outlier_scores.max()
        return best_weights
