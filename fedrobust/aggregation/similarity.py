"""How alike members' updates are, by medians that ``f`` liars cannot move out of the honest range.

The first round tells most. Members who share a task all learn the same thing in it, and later on
their updates are mostly noise, as unlike each other as those for different tasks.
"""

import numpy as np

from fedrobust.aggregation.spaces.flat import Array

RELATED, SHARED_TASK = 0.2, 0.35
"""Median cosines. Below the first, tasks have little in common, and above the second they are one
task. docs/defence.md has the measurements."""

_LONGEST_STEP = 3.0


def median_cosines(cosines: Array) -> Array:
    """Each update's median cosine with the others."""
    n = len(cosines)
    if n < 2:
        return np.ones(n)
    return np.median(cosines[~np.eye(n, dtype=bool)].reshape(n, n - 1), axis=1)


def server_step(cosines: Array) -> float:
    """What makes the mean of these updates about as long as one of them.

    Updates for different tasks are nearly orthogonal, so their mean is much shorter than any of
    them, and each task would be learnt that much more slowly. Members who share a task need none.
    """
    n, usual = len(cosines), max(0.0, float(np.median(median_cosines(cosines))))
    if usual >= RELATED:
        return 1.0
    return round(min(_LONGEST_STEP, (n / (1 + (n - 1) * usual)) ** 0.5), 1)
