"""Centred clipping: Karimireddy et al., 2021, https://arxiv.org/abs/2012.10333."""

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.aggregation.geometry import clipping_factors
from fedrobust.aggregation.steps import Rule, Updates


@dataclass(frozen=True)
class CentredClipping(Rule):
    """Start at last round's merge, and move by the mean of the clipped offsets to the updates.

    Needs ``n ≥ 2f + 1``. In each of the ``iterations``, attackers move the result by at most
    ``f/n`` of the radius, which is the median distance to the updates unless ``radius`` is given.
    """

    radius: PositiveFloat | None = None
    iterations: PositiveInt = 3

    anchor = "previous"

    def __call__(self, updates: Updates) -> Updates:
        n = updates.n
        points = updates.with_anchor()  # the updates, then last round's merged update
        centre = points.uniform([n])  # kept as weights over those points
        for _ in range(self.iterations):
            distances = points.distances_to(centre)[:n]
            radius = self.radius or float(np.median(distances))
            pulls = clipping_factors(distances, radius) / n
            centre = (1 - pulls.sum()) * centre + np.append(pulls, 0)
        return points.mixed(centre)
