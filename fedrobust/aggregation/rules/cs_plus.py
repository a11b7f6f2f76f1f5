"""CS+: Gaucher et al., 2025, https://arxiv.org/abs/2410.10418."""

import numpy as np

from fedrobust.aggregation.geometry import clipping_factors
from fedrobust.aggregation.steps import Array, SelfCentred


class CSPlus(SelfCentred):
    """For gossip: clip the offsets to the farthest ``2f`` neighbours to the length of the next.

    It runs with ``n ≥ 2f + 1``, but its proof needs the graph of honest peers to have an algebraic
    connectivity above ``4f``. On a complete graph that means ``n > 5f``, so ten peers tolerate one
    attacker.
    """

    def pulls(self, distances: Array, own_length: float, f: int) -> Array:
        radius = np.sort(distances)[-1 - 2 * f]
        return clipping_factors(distances, radius) / len(distances)
