"""Example plug-ins for fedrobust, one of each kind. Copy this package, and change it.

This file has a rule and an attack. ``filters.py`` has an update filter, ``training.py`` an
objective and a metric, and ``guessing.py`` an environment. The entry points in ``pyproject.toml``
give each one its name. A dataclass's fields become its options, as in ``near_median(reach=2)``.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedrobust import Attack, Rule, Updates, Vector, View


@dataclass(frozen=True)
class NearMedian(Rule):
    """Average the updates that lie near the most central update.

    The central update is the one with the least median distance to the others. An update is near it
    if it lies within ``reach`` times that distance. Needs ``n ≥ 2f + 1``, the default condition.
    """

    reach: float = 1.5

    def __call__(self, updates: Updates) -> NDArray[np.float64]:
        distances = np.sqrt(updates.squared_distances)
        median_distances = np.median(distances, axis=1)
        centre = median_distances.argmin()
        is_near = distances[centre] <= self.reach * median_distances[centre]
        return updates.uniform(is_near)


@dataclass(frozen=True)
class Overshoot(Attack):
    """Send the honest mean step, multiplied by ``factor``."""

    factor: float = 20.0

    def craft(self, view: View) -> Vector:
        return self.factor * view.mean
