"""An even share for each member, with its influence bounded. This rule is fedrobust's own."""

import numpy as np
import torch

from fedrobust.aggregation.geometry import clipping_factors, median_cosines
from fedrobust.aggregation.steps import Array, Rule, Updates

_MAX_LENGTH = 1.5
"""Updates are clipped to this many times the median length. Honest updates for different tasks
differ by less."""
_MAX_OPPOSITION = 0.5
"""How negative an update's median cosine may be, in units of ``1/√(n − 1)``. An update that undoes
the mean of ``n − 1`` orthogonal updates has a cosine of minus one unit with each of them."""
_SIMILAR_COSINE = 0.75
"""Up to this cosine, two updates count as two members."""
_SAME_COSINE = 0.95
"""From this cosine up, two updates count as one member. In between, they count as one to two."""


class Even(Rule):
    """Clip long updates, drop those that oppose most others, and let look-alikes share a place.

    Needs ``n ≥ 2f + 1``. An update never loses weight for being unlike the rest, so with no
    attacker this is usually the mean itself. Attackers move the result by at most their share of
    1.5 honest lengths. That keeps a model learning, but it does not keep a backdoor out.
    """

    takes_longer_steps = True

    def __call__(self, updates: Updates) -> Array:
        is_kept = ~_opposes_others(updates)

        # A kept update's share is 1 over the number of kept updates that look like it.
        overlap = (updates.cosines - _SIMILAR_COSINE) / (_SAME_COSINE - _SIMILAR_COSINE)
        look_alikes = overlap.clip(0, 1) @ is_kept
        shares = np.where(is_kept, 1 / look_alikes.clip(1), 0.0)

        clip_factors = clipping_factors(
            updates.norms, _MAX_LENGTH * float(np.median(updates.norms))
        )

        # Where several reasons apply, the last one is reported.
        updates.explain(shares < 1, "it shares a place with updates that are nearly the same")
        updates.explain(
            clip_factors < 1, f"it was clipped to {_MAX_LENGTH} times the median length"
        )
        updates.explain(~is_kept, "it points against most other updates")
        return shares / shares.sum() * clip_factors


def _opposes_others(updates: Updates) -> Array:
    """True for each update that points against most others, and for at most ``f`` updates.

    Updates grow noisier as a run goes on, so a reversed one stands out less and less. A member that
    has been dropped therefore stays out, until it sends an update that does not oppose at all.
    """
    cosines = median_cosines(updates.cosines)
    baseline = min(0, np.median(cosines))  # where most cosines are negative, measure from there
    opposition = (baseline - cosines) * np.sqrt(updates.n - 1)
    keys = [f"opposed/{sender}" for sender in updates.ids]
    was_dropped = np.array([updates.state.pop(key, None) is not None for key in keys])
    excess = opposition - np.where(was_dropped, 0, _MAX_OPPOSITION)

    suspects = np.argsort(-excess)[: updates.f]
    dropped = suspects[excess[suspects] > 0]
    for index in dropped:
        updates.state[keys[index]] = torch.tensor(True)
    return np.isin(np.arange(updates.n), dropped)
