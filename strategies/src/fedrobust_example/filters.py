"""An example update filter. It runs before the rule, and gives each update a share from 0 to 1."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedrobust import UpdateFilter, Updates


@dataclass(frozen=True)
class DoubtLongest(UpdateFilter):
    """Count the longest update as only ``share`` of a member."""

    share: float = 0.5

    def __call__(self, updates: Updates) -> NDArray[np.float64]:
        is_longest = np.arange(updates.n) == updates.norms.argmax()
        updates.explain(is_longest, "it is the longest")
        return np.where(is_longest, self.share, 1.0)
