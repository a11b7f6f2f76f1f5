"""Nearest-neighbour mixing: Allouah et al., 2023, https://arxiv.org/abs/2302.01772."""

import numpy as np

from fedrobust.aggregation.steps import Array, Mixer, Updates


class NNM(Mixer):
    """Replace each update by the mean of its ``n − f`` nearest, itself included.

    Needs ``n ≥ 2f + 1``. It shrinks the honest variance by a factor of order ``f/n``, which is what
    rules need when members' data differ.
    """

    def __call__(self, updates: Updates) -> Array:
        nearest_first = np.argsort(updates.squared_distances, axis=1, kind="stable")
        neighbourhoods = nearest_first[:, : updates.n - updates.f]
        return np.array([updates.uniform(neighbours) for neighbours in neighbourhoods])
