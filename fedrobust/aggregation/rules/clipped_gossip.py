"""ClippedGossip: He et al., 2022, https://arxiv.org/abs/2202.01545."""

import numpy as np

from fedrobust.aggregation.geometry import clipping_factors
from fedrobust.aggregation.steps import Array, SelfCentred


class ClippedGossip(SelfCentred):
    """For gossip: move by the mean of the clipped offsets to the neighbours.

    The radius is the paper's adaptive one: ``√(Σ d² / f)``, over the distances ``d`` to the
    ``n − f`` nearest updates. The paper's proof needs that sum to run over the truly honest
    neighbours, whom no peer can know. So this rule has no guarantee.
    """

    def pulls(self, distances: Array, own_length: float, f: int) -> Array:
        n = len(distances)
        nearest = np.sort(distances)[: n - f]
        radius = np.sqrt(nearest @ nearest / f) if f else np.inf
        return clipping_factors(distances, radius) / n
