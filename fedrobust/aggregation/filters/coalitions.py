"""A filter for a few organisations that keep leaving the others in the same direction.

Attackers who plant one backdoor each train on their own rows, so no two updates are alike, and a
rule that sees one round often passes them. What they share shows in the running mean of the cosines
between members' departures from the mean. This is empirical, and honest members who alone hold some
kind of row look the same. So it stands down where the others fall into groups too, unless
theirs are less than half as tight.
"""

from heapq import nlargest
from itertools import combinations

import numpy as np
import torch

from fedrobust.aggregation.geometry import clipping
from fedrobust.aggregation.steps import Array, UpdateFilter, Updates

_KEPT = 0.7
"""How much of a pair's running mean is kept from one merge to the next."""
_LEAST_COHESION, _LEAST_COSINE = 1.3, 0.15
_GROUPED = 1.3
_LONGEST = 2.0
"""Times the median. A longer update would drag the mean, and all others would seem aligned."""
_DIRECTIONS = 2
_REMEMBERED_PAIRS = 5000
"""All the pairs of 100 members. Of more, the most alike are remembered."""


class Coalitions(UpdateFilter):
    """Set aside two to ``f`` members who act together. One, however unusual, is no coalition."""

    def __call__(self, updates: Updates) -> Array:
        shares, most = np.ones(updates.n), min(updates.f, updates.spare)
        compared = np.flatnonzero(updates.comparable()).tolist() if updates.comparable else []
        if most < 2 or len(compared) < 4:
            return shares
        cosines = _running_cosines(updates, compared)
        cohesion, group = _tightest(cosines, most)
        rest = [at for at in range(len(compared)) if at not in group]
        apart = cohesion >= max(_LEAST_COHESION, 1 + _LEAST_COSINE * (len(group) - 1))
        alone = _tightest(cosines[np.ix_(rest, rest)], most)[0] < max(_GROUPED, cohesion / 2)
        found = [compared[at] for at in group]
        if apart and alone and not any(updates.own in updates.senders(at) for at in found):
            shares[found] = 0
            updates.explain(shares == 0, f"in a coalition of {len(found)}")
        return shares


def _running_cosines(updates: Updates, compared: list[int]) -> Array:
    """Between the departures of the ``compared`` from their mean."""
    gram, norms = updates.gram[np.ix_(compared, compared)], updates.norms[compared]
    shrunk = clipping(norms, _LONGEST * float(np.median(norms)))
    centred = _centred(gram * shrunk * shrunk[:, None])
    lengths = np.sqrt(centred.diagonal().clip(1e-300))
    cosines = (centred / lengths / lengths[:, None]).clip(-1, 1)
    np.fill_diagonal(cosines, 1)
    means = {}
    for i, j in combinations(range(len(compared)), 2):
        pair, now = updates.pair(compared[i], compared[j]), float(cosines[i, j])
        means[pair] = round(_KEPT * float(updates.state.pop(pair, now)) + (1 - _KEPT) * now, 4)
        cosines[i, j] = cosines[j, i] = means[pair]
    for pair in nlargest(_REMEMBERED_PAIRS, means, key=means.__getitem__):
        updates.state[pair] = torch.tensor(means[pair])
    return cosines


def _centred(gram: Array) -> Array:
    return gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()


def _tightest(cosines: Array, most: int) -> tuple[float, list[int]]:
    """A group, and the variance between it and the rest, over what chance would give.

    The groups that are tried are the ends of the first principal components. Every pair in one
    must be more alike than chance, or an outlier would take whoever is next to it along.
    """
    n, centred = len(cosines), _centred(cosines)
    chance = centred.trace() / max(1, n - 1)
    vectors = torch.linalg.eigh(torch.from_numpy(centred))[1][:, -_DIRECTIONS:].numpy()
    orders = [np.argsort(side * vector).tolist() for vector in vectors.T for side in (1, -1)]
    groups = [order[:size] for order in orders for size in range(2, min(most, n // 2) + 1)]
    groups = [group for group in groups if cosines[np.ix_(group, group)].min() > -1 / (n - 1)]
    scores = (centred[np.ix_(g, g)].sum() / (len(g) * (1 - len(g) / n)) for g in groups)
    scored = zip((float(score / chance) for score in scores), groups, strict=True)
    return max(scored, default=(0.0, [])) if chance > 1e-9 else (0.0, [])
