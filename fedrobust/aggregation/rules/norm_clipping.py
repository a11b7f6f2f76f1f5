"""Norm clipping: Sun et al., 2019, https://arxiv.org/abs/1911.07963."""

import numpy as np
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from fedrobust.aggregation.geometry import clipping_factors
from fedrobust.aggregation.steps import Array, Mixer, Updates


@dataclass(frozen=True)
class NormClipping(Mixer):
    """Clip every update to ``radius``, or to the median norm if none is given.

    The median needs ``n ≥ 2f + 1``. If the mean follows this step, attackers move the result by at
    most ``f/n`` of the radius.
    """

    radius: PositiveFloat | None = None

    def __call__(self, updates: Updates) -> Array:
        radius = self.radius or float(np.median(updates.norms))
        return np.diag(clipping_factors(updates.norms, radius))
