"""Bulyan: El Mhamdi et al., 2018, https://arxiv.org/abs/1802.07927."""

from functools import partial

import numpy as np

from fedrobust.aggregation.kernels import mean_around_median
from fedrobust.aggregation.rules.krum import krum_ranking
from fedrobust.aggregation.steps import Coordinatewise, Rule, Updates


class Bulyan(Rule):
    """Pick ``n − 2f`` updates by repeated Krum, then average each coordinate's central ``n − 4f``.

    Needs ``n ≥ 4f + 3``. Unlike Krum, it leaves no room to hide a large error in one coordinate.
    """

    def minimum(self, f: int) -> int:
        return 4 * f + 3

    def __call__(self, updates: Updates) -> Coordinatewise:
        n, f = updates.n, updates.f
        remaining = list(range(n))
        picked = []
        for _ in range(n - 2 * f):
            squared_distances = updates.squared_distances[np.ix_(remaining, remaining)]
            squared_norms = updates.gram.diagonal()[remaining]
            best = krum_ranking(squared_distances, squared_norms, f)[0]
            picked.append(remaining.pop(best))
        picked_updates = updates.mixed(np.eye(n)[picked])
        return Coordinatewise(partial(mean_around_median, keep=n - 4 * f), picked_updates)
