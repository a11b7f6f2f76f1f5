"""An even share for each member, with its influence bounded. This rule is fedrobust's own."""

import numpy as np

from fedrobust.aggregation.geometry import clipping, median_cosines
from fedrobust.aggregation.steps import Array, Rule, Updates

_LONGEST = 1.5
"""Times the median length. Honest updates for different tasks differ by less."""
_OPPOSED = 0.5
"""Of ``1/√(n − 1)``, the cosine that undoing the mean of orthogonal updates has with each."""
_ALIKE, _SAME = 0.75, 0.95
"""Between these cosines, two updates go from a place each to one between them."""


class Even(Rule):
    """Clip long updates, drop those that oppose most others, and let look-alikes share a place.

    Needs ``n ≥ 2f + 1``. An update never loses weight for being unlike the rest, so with no
    attacker this is usually the mean itself. Attackers move the result by at most their share of
    1.5 honest lengths. That keeps a model learning, and does not keep a backdoor out.
    """

    takes_longer_steps = True

    def __call__(self, updates: Updates) -> Array:
        usual = median_cosines(updates.cosines)
        opposition = (min(0, np.median(usual)) - usual) * np.sqrt(updates.n - 1)
        worst = np.argsort(-opposition)[: updates.f]
        kept = ~np.isin(np.arange(updates.n), worst[opposition[worst] > _OPPOSED])

        overlap = ((updates.cosines - _ALIKE) / (_SAME - _ALIKE)).clip(0, 1)
        places = kept / (overlap @ kept).clip(1)
        clipped = clipping(updates.norms, _LONGEST * float(np.median(updates.norms)))

        updates.explain(places < 1, "it shares a place with updates that are nearly the same")
        updates.explain(clipped < 1, f"it was clipped to {_LONGEST} times the median length")
        updates.explain(~kept, "it points against most other updates")
        return places / places.sum() * clipped
