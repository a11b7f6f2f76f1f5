"""Bucketing: Karimireddy et al., 2022, https://arxiv.org/abs/2006.09365."""

import math

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.aggregation.steps import Array, Mixer, Updates


@dataclass(frozen=True)
class Bucketing(Mixer):
    """Average random groups of ``size`` updates, which divides the honest variance by ``size``.

    Each attacker can spoil one bucket, so the next step must tolerate the same ``f`` among only
    ``⌈n/size⌉`` updates.
    """

    size: PositiveInt = 2

    def minimum(self, f: int) -> int:
        return 1

    def outputs(self, n: int) -> int:
        return math.ceil(n / self.size)

    def __call__(self, updates: Updates) -> Array:
        # Shuffling from a sorted order makes the draw independent of the order of arrival.
        order = updates.rng.permutation(np.argsort(updates.norms, kind="stable"))
        buckets = [order[start : start + self.size] for start in range(0, updates.n, self.size)]
        return np.array([updates.uniform(bucket) for bucket in buckets])
