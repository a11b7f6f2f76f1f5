"""BALANCE: Fang et al., 2024, https://arxiv.org/abs/2406.10416."""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass

from fedrobust.aggregation.steps import Array, SelfCentred


@dataclass(frozen=True)
class Balance(SelfCentred):
    """For gossip: keep ``alpha`` of the peer's update, and average the neighbours that are near it.

    In the paper, a neighbour is near if it lies within a shrinking fraction of the model's norm.
    That norm is zero for a fresh ``B·A``. So here the radius is ``gamma`` times the length of the
    peer's own update, which shrinks with the learning rate.
    """

    gamma: PositiveFloat = 2.0
    alpha: Annotated[float, Field(ge=0, lt=1)] = 0.5

    def pulls(self, distances: Array, own_length: float, f: int) -> Array:
        is_near = (distances > 0) & (distances <= self.gamma * own_length)
        pull = (1 - self.alpha) / max(1, int(is_near.sum()))
        return np.where(is_near, pull, 0.0)
