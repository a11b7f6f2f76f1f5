"""Divide and conquer: Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021."""

import numpy as np

from fedrobust.aggregation.geometry import top_component
from fedrobust.aggregation.steps import Array, Rule, Updates


class DnC(Rule):
    """Drop the ``f`` updates farthest out along the top singular vector, and average the rest.

    Needs ``n ≥ 2f + 1``. The paper samples coordinates to afford the SVD. Here the Gram matrix
    gives the singular vector exactly, so all coordinates are used. The rule looks along one
    direction only, so attackers who do not collude can hide behind the largest of their updates.
    """

    def __call__(self, updates: Updates) -> Array:
        _, offsets = top_component(updates.squared_distances, updates.uniform())
        nearest_first = np.argsort(offsets**2, kind="stable")
        return updates.uniform(nearest_first[: updates.n - updates.f])
