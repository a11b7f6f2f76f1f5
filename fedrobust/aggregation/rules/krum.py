"""Krum and Multi-Krum: Blanchard et al., 2017, https://arxiv.org/abs/1703.02757."""

import numpy as np

from fedrobust.aggregation.steps import Array, Rule, Updates


class Krum(Rule):
    """Take the update with the least squared distance to its ``n − f − 2`` nearest others.

    Needs ``n ≥ 2f + 3``. If the honest updates are close, the result points the way they do.
    """

    def minimum(self, f: int) -> int:
        return 2 * f + 3

    def __call__(self, updates: Updates) -> Array:
        ranking = krum_ranking(updates.squared_distances, updates.gram.diagonal(), updates.f)
        return updates.uniform([ranking[0]])


class MultiKrum(Krum):
    """Average the ``n − f`` updates that Krum scores best. Needs ``n ≥ 2f + 3``."""

    def __call__(self, updates: Updates) -> Array:
        ranking = krum_ranking(updates.squared_distances, updates.gram.diagonal(), updates.f)
        return updates.uniform(ranking[: updates.n - updates.f])


def krum_ranking(squared_distances: Array, squared_norms: Array, f: int) -> Array:
    """The updates' indices in the order of their Krum scores, best first.

    Two mutual neighbours can tie. The shorter then wins, so the members' order does not matter.
    """
    neighbour_count = max(1, len(squared_norms) - f - 2)
    nearest_first = np.sort(squared_distances, axis=1)  # column 0 is each update itself
    scores = nearest_first[:, 1 : 1 + neighbour_count].sum(axis=1)
    return np.lexsort((squared_norms, scores))  # the last key sorts first
