"""A filter for organisations that are secretly one, or that copy another's update.

The idea is FoolsGold's (Fung et al., 2020) and SybilWall's (Werthenbach and Pouwelse, 2023). Those
methods lower a weight for any similarity, and so punish honest members with similar data. But
members who really train differ by their batches and their optimiser's noise. So this filter acts
only on a pair of updates that is far closer than the rest.

The method is empirical: colluders who add as much noise as honest training has will pass.
"""

from itertools import combinations, product

import numpy as np
import torch

from fedrobust.aggregation.steps import Array, UpdateFilter, Updates

_DUPLICATE_DISTANCE = 0.35
"""Two updates are duplicates if they are closer than this fraction of the typical distance."""
_REMEMBERED_DISTANCE = 0.7
"""A pair's running mean is stored only while it is under this fraction of the typical distance."""


class Duplicates(UpdateFilter):
    """Replace updates that are nearly the same by their mean, which counts as one update.

    The members of such a group share one place before the rule. Nothing tells a copy from its
    original, so neither is dropped. Each update in a place must be close to every other one, so
    attackers cannot chain honest members together.
    """

    def __call__(self, updates: Updates) -> Array:
        if not updates.spare:
            return np.ones(updates.n)
        places = _group_into_places(_close_pairs(updates), updates.n, max_joins=updates.spare)
        rows = [updates.uniform(place) for place in places]
        for place, row in zip(places, rows, strict=True):
            reason = f"it shares one place with {len(place) - 1} twin(s) of its update"
            updates.explain(row > 0, reason)
        return np.array(rows)


def _group_into_places(
    close_pairs: dict[tuple[int, int], float], n: int, max_joins: int
) -> list[list[int]]:
    """Start with one place for each update, and join places, from the closest pair on."""
    places = [[index] for index in range(n)]

    def place_of(index: int) -> list[int]:
        return next(place for place in places if index in place)

    for i, j in sorted(close_pairs, key=close_pairs.__getitem__):
        if n - len(places) >= max_joins:
            break
        first, second = place_of(i), place_of(j)
        if first is second:
            continue
        if all((min(pair), max(pair)) in close_pairs for pair in product(first, second)):
            places.remove(second)
            first.extend(second)
    return places


def _close_pairs(updates: Updates) -> dict[tuple[int, int], float]:
    """The relative distance of each pair that is close, in this round or in its running mean.

    This also advances the running means in ``updates.state``.
    """
    distances = _relative_distances(updates)
    close_pairs = {}
    for i, j in combinations(range(updates.n), 2):
        pair = updates.pair(i, j)
        current = float(distances[i, j])
        previous = float(updates.state.pop(pair, current))
        running_mean = (current + previous) / 2
        if running_mean < _REMEMBERED_DISTANCE:
            updates.state[pair] = torch.tensor(running_mean)
        distance = min(current, running_mean)
        if distance < _DUPLICATE_DISTANCE:
            close_pairs[i, j] = distance
    return close_pairs


def _relative_distances(updates: Updates) -> Array:
    """Each pair's distance, divided by the smaller of the two updates' typical distances.

    An update's typical distance is that to its ``n − f − 1``-th nearest neighbour. For an honest
    update this is at most the honest diameter, so attackers cannot stretch it until all look alike.
    """
    distances = np.sqrt(updates.squared_distances)
    typical = np.sort(distances, axis=1)[:, updates.n - updates.f - 1]
    scale = np.minimum.outer(typical, typical)
    return np.divide(distances, scale, out=np.ones_like(scale), where=scale > 0)
