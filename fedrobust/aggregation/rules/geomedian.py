"""The geometric median by smoothed Weiszfeld: Pillutla et al., https://arxiv.org/abs/1912.13445."""

import numpy as np

from fedrobust.aggregation.steps import Array, Rule, Updates

_MAX_STEPS = 500
_SMOOTHING = 1e-6
_TOLERANCE = 1e-10


class GeoMedian(Rule):
    """The point with the least total distance to the updates.

    Needs ``n ≥ 2f + 1``. It stays within ``2(n − f)/(n − 2f)`` honest radii of the honest centre.
    One Weiszfeld step costs only ``n²`` operations, so the iteration runs to convergence.
    """

    def __call__(self, updates: Updates) -> Array:
        # Start at the mean of the tightest majority, so that no outlier can slow convergence.
        squared_radii = np.sort(updates.squared_distances, axis=1)[:, updates.n // 2]
        centre = squared_radii.argmin()
        weights = updates.uniform(updates.squared_distances[centre] <= squared_radii[centre])

        # Smoothing keeps distances away from zero. It is relative to the scale of the updates.
        scale = max(np.sqrt(squared_radii[centre]), 0.1 * updates.norms[centre])
        min_distance = _SMOOTHING * scale
        if min_distance == 0:
            min_distance = 1e-100

        for _ in range(_MAX_STEPS):
            previous = weights
            inverse_distances = 1 / updates.distances_to(weights).clip(min_distance)
            weights = inverse_distances / inverse_distances.sum()
            if np.abs(weights - previous).max() < _TOLERANCE:
                break
        return weights
