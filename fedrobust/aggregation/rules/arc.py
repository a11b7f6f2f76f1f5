"""Adaptive robust clipping: Allouah et al., 2025, https://arxiv.org/abs/2405.14432."""

import numpy as np

from fedrobust.aggregation.geometry import clipping_factors
from fedrobust.aggregation.steps import Array, Mixer, Updates


class ARC(Mixer):
    """Clip the ``⌊2f(n − f)/n⌋`` longest updates to the length of the next.

    Needs ``n ≥ 2f + 1``. Unlike clipping to a fixed radius, this keeps the guarantee of the rule
    that follows it.
    """

    def __call__(self, updates: Updates) -> Array:
        n, f = updates.n, updates.f
        clipped_count = 2 * f * (n - f) // n
        radius = np.sort(updates.norms)[n - 1 - clipped_count]
        return np.diag(clipping_factors(updates.norms, radius))
