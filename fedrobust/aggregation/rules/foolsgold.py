"""FoolsGold: Fung et al., 2020, https://arxiv.org/abs/1808.04866."""

from functools import partial

import numpy as np
import torch

from fedrobust.aggregation.kernels import count_sketch
from fedrobust.aggregation.steps import Array, Rule, Updates

_SKETCH_WIDTH = 64


class FoolsGold(Rule):
    """Down-weight members whose summed updates point the same way as another's.

    Works with any ``f``, and has no guarantee: it finds colluders, not a lone attacker, and it also
    punishes honest members with similar data. A member's history is the sum of all its updates,
    sketched to at most 64 entries along each axis.
    """

    def minimum(self, f: int) -> int:
        return 1

    def __call__(self, updates: Updates) -> Array:
        histories = _extend_histories(updates)
        directions = torch.nn.functional.normalize(histories, eps=1e-100).numpy()
        similarity = (directions @ directions.T).clip(0, 1)
        np.fill_diagonal(similarity, 0)

        # The paper's pardoning: resembling a more suspect member counts for less.
        suspicion = similarity.max(axis=1)
        pardon = np.minimum(1, suspicion[:, None] / suspicion.clip(1e-100))
        rates = 1 - (similarity * pardon).max(axis=1)
        if rates.max() < 1e-9:
            return np.zeros(updates.n)

        # The paper's logit pushes each member's learning rate towards 0 or 1.
        rates = (rates / rates.max()).clip(1e-9, 0.99)
        rates = (np.log(rates / (1 - rates)) + 0.5).clip(0, 1)
        return rates / rates.sum()


def _extend_histories(updates: Updates) -> torch.Tensor:
    """Add each update's sketch to its sender's history in the state. Return one row for each."""
    sketched = updates.transformed(partial(count_sketch, width=_SKETCH_WIDTH))
    sketches = torch.cat(list(sketched.coordinates()), dim=1).cpu()
    for member, sketch in zip(updates.ids, sketches, strict=True):
        updates.state[member] = updates.state.get(member, 0) + sketch
    return torch.stack([updates.state[member] for member in updates.ids]).double()
