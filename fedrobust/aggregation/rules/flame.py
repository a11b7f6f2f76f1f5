"""FLAME: Nguyen et al., 2022, https://arxiv.org/abs/2101.02281."""

import numpy as np
import torch
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fedrobust.aggregation.geometry import clipping_factors, majority_cluster
from fedrobust.aggregation.steps import Array, Coordinatewise, Rule, Updates


@dataclass(frozen=True)
class FLAME(Rule):
    """Keep the majority cluster by cosine, clip it to the median norm, average, and add noise.

    Needs ``n ≥ 2f + 1``. Each coordinate gets Gaussian noise of ``noise`` times the median norm.
    Cosines are between updates, since whole models that share a base all point the same way.
    """

    noise: NonNegativeFloat = 0.001

    def __call__(self, updates: Updates) -> Array | Coordinatewise:
        median_norm = float(np.median(updates.norms))
        cluster_weights = updates.uniform(majority_cluster(updates.cosines))
        weights = cluster_weights * clipping_factors(updates.norms, median_norm)
        if not self.noise:
            return weights

        # Noise is no weighted sum of the updates, so it is added coordinate by coordinate.
        weight_tensor = torch.from_numpy(weights)

        def noisy_sum(chunk: Tensor) -> tuple[Tensor, Tensor]:
            draws = torch.from_numpy(updates.rng.standard_normal(chunk.shape[1], np.float32))
            noise = self.noise * median_norm * draws.to(chunk)
            return weight_tensor.to(chunk) @ chunk + noise, weight_tensor

        return Coordinatewise(noisy_sum)
