"""FLTrust: Cao et al., 2021, https://arxiv.org/abs/2012.13995."""

import numpy as np

from fedrobust.aggregation.steps import Array, Rule, Updates


class FLTrust(Rule):
    """Rescale updates to the coordinator's own, and weight them by their positive cosine with it.

    Works with any ``f``, but the coordinator needs clean data on which to train that reference
    update. The result is never longer than the reference.
    """

    anchor = "reference"

    def minimum(self, f: int) -> int:
        return 1

    def __call__(self, updates: Updates) -> Array:
        points = updates.with_anchor()  # the updates, then the reference
        cosines = points.cosines[-1, :-1]
        # A zero update gets no trust, even if round-off has given it a cosine.
        trust = np.where(updates.norms > 0, cosines.clip(0), 0.0)
        if not trust.any():
            return trust
        reference_norm = points.norms[-1]
        nonzero_norms = np.where(trust > 0, updates.norms, 1)
        return trust / trust.sum() * reference_norm / nonzero_norms
