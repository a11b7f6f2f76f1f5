"""A filter for a few organisations that keep departing from the others in the same direction.

Attackers who plant one backdoor each train on their own rows. So no two of their updates are alike,
and a rule that sees only one round often passes them. What they share shows over several rounds.
This filter subtracts the mean update from each update, and keeps a running mean of the cosine
between every pair of those residuals. Then it looks for a small group with high cosines.

The method is empirical, and honest members who alone hold some kind of row look the same. So the
filter does nothing if the other members also form a group that is at least half as cohesive.
"""

from heapq import nlargest
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from fedrobust.aggregation.geometry import clipping_factors
from fedrobust.aggregation.steps import Array, UpdateFilter, Updates

_DECAY = 0.7
"""How much of a pair's running mean is kept from one merge to the next."""
_MIN_COHESION = 1.3
"""The cohesion from which some members count as a group at all."""
_MIN_COSINE = 0.15
"""A coalition's least cohesion is also 1, plus this much for each member beyond its first."""
_MAX_LENGTH = 2.0
"""Updates are clipped to this many times the median length. A longer update would drag the mean,
and all the others would then seem aligned."""
_PRINCIPAL_COMPONENTS = 2
"""How many principal components are searched for groups."""
_MAX_REMEMBERED_PAIRS = 5000
"""Enough for all the pairs of 100 members. Beyond that, the most similar pairs are remembered."""


class _Group(NamedTuple):
    cohesion: float
    """The variance between the group and the rest, as a multiple of what chance would give."""
    indices: list[int]


_NO_GROUP = _Group(cohesion=0.0, indices=[])


class Coalitions(UpdateFilter):
    """Set aside two to ``f`` members who act together. One, however unusual, is no coalition."""

    def __call__(self, updates: Updates) -> Array:
        shares = np.ones(updates.n)
        max_size = min(updates.f, updates.spare)
        compared = np.flatnonzero(updates.comparable()).tolist() if updates.comparable else []
        if max_size < 2 or len(compared) < 4:
            return shares

        cosines = _update_running_cosines(updates, compared)
        coalition = [compared[index] for index in _find_coalition(cosines, max_size)]
        # In gossip, the merging peer knows that it is honest.
        includes_own_peer = any(updates.own in updates.senders(index) for index in coalition)
        if coalition and not includes_own_peer:
            shares[coalition] = 0
            updates.explain(shares == 0, f"in a coalition of {len(coalition)}")
        return shares


def _find_coalition(cosines: Array, max_size: int) -> list[int]:
    """The indices of the most cohesive group, if it stands out. Otherwise an empty list."""
    group = _most_cohesive_group(cosines, max_size)
    required_cohesion = max(_MIN_COHESION, 1 + _MIN_COSINE * (len(group.indices) - 1))
    if group.cohesion < required_cohesion:
        return []
    rest = [index for index in range(len(cosines)) if index not in group.indices]
    runner_up = _most_cohesive_group(cosines[np.ix_(rest, rest)], max_size)
    if runner_up.cohesion >= max(_MIN_COHESION, group.cohesion / 2):
        return []
    return group.indices


def _update_running_cosines(updates: Updates, compared: list[int]) -> Array:
    """Add this round's cosines to the running means in ``updates.state``, and return the means."""
    cosines = _residual_cosines(updates, compared)
    running_means = {}
    for i, j in combinations(range(len(compared)), 2):
        pair = updates.pair(compared[i], compared[j])
        current = float(cosines[i, j])
        previous = float(updates.state.pop(pair, current))
        running_means[pair] = round(_DECAY * previous + (1 - _DECAY) * current, 4)
        cosines[i, j] = cosines[j, i] = running_means[pair]
    for pair in nlargest(_MAX_REMEMBERED_PAIRS, running_means, key=running_means.__getitem__):
        updates.state[pair] = torch.tensor(running_means[pair])
    return cosines


def _residual_cosines(updates: Updates, compared: list[int]) -> Array:
    """The cosines between the ``compared`` updates, once they are clipped and less their mean."""
    gram = updates.gram[np.ix_(compared, compared)]
    norms = updates.norms[compared]
    factors = clipping_factors(norms, _MAX_LENGTH * float(np.median(norms)))
    centred = _centre(gram * factors * factors[:, None])
    lengths = np.sqrt(centred.diagonal().clip(1e-300))
    cosines = (centred / lengths / lengths[:, None]).clip(-1, 1)
    np.fill_diagonal(cosines, 1)
    return cosines


def _centre(gram: Array) -> Array:
    """The Gram matrix of the same vectors, less their mean."""
    return gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean()


def _most_cohesive_group(cosines: Array, max_size: int) -> _Group:
    n = len(cosines)
    centred = _centre(cosines)
    chance_variance = centred.trace() / max(1, n - 1)
    if chance_variance <= 1e-9:
        return _NO_GROUP
    groups = []
    for indices in _candidate_groups(centred, min(max_size, n // 2)):
        block = np.ix_(indices, indices)
        # Every pair must be more alike than chance. Otherwise an outlier would make a group with
        # whichever member lies next to it.
        if cosines[block].min() > -1 / (n - 1):
            variance = centred[block].sum() / (len(indices) * (1 - len(indices) / n))
            groups.append(_Group(float(variance / chance_variance), indices))
    return max(groups, default=_NO_GROUP)


def _candidate_groups(centred: Array, max_size: int) -> list[list[int]]:
    """The two to ``max_size`` updates at either end of each of the first principal components."""
    _, eigenvectors = torch.linalg.eigh(torch.from_numpy(centred))
    candidates = []
    for component in eigenvectors[:, -_PRINCIPAL_COMPONENTS:].numpy().T:
        for sign in (1, -1):
            order = np.argsort(sign * component).tolist()
            candidates += [order[:size] for size in range(2, max_size + 1)]
    return candidates
