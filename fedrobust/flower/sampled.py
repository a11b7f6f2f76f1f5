"""A defence for rounds that hear a few of many nodes, of which all may be hostile."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from fedrobust.aggregation.geometry import clipping
from fedrobust.aggregation.sampling import most_hostile
from fedrobust.aggregation.steps import Array, Mixer, Updates

_LONGEST = 2.0
"""An update is clipped to this many times the usual length."""
_OUTSIZED = 8.0
"""An update of over this many times the usual length is left out."""


@dataclass(frozen=True)
class RememberedLengths(Mixer):
    """Bound each update by the usual length of all nodes' latest ones, from any round.

    A node counts once, however often it is drawn. ``f`` of the ``nodes`` may be hostile.
    """

    nodes: int
    f: int

    def __call__(self, updates: Updates) -> Array:
        for place, length in enumerate(updates.norms.tolist()):
            if length > 0:  # an empty update says nothing of what is usual
                updates.state.update(dict.fromkeys(updates.senders(place), torch.tensor(length)))
        usual = self._usual(sorted(float(length) for length in updates.state.values()))
        kept = updates.norms <= _OUTSIZED * usual
        factors = clipping(updates.norms, _LONGEST * usual) * kept
        updates.explain(factors < 1, f"it was clipped to {_LONGEST} times the usual length")
        updates.explain(~kept, f"it is over {_OUTSIZED} times as long as nodes' usual updates")
        mixture = np.diag(factors)
        mixture[~kept] = factors / max(1, kept.sum())  # the others' mean takes its place
        return mixture

    def first_sample(self) -> int:
        """How many nodes must be heard before some length is known to be honest."""
        return next(size for size in count(1) if most_hostile(self.nodes, self.f, size) < size)

    def _usual(self, lengths: list[float]) -> float:
        """The median, or a shorter one while hostile nodes may be half of those heard."""
        if not lengths:
            return 0.0
        hostile = most_hostile(self.nodes, self.f, min(len(lengths), self.nodes))
        return lengths[max(0, min((len(lengths) - 1) // 2, len(lengths) - 1 - hostile))]
