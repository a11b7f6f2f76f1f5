"""Mimic: Karimireddy et al., 2022, https://arxiv.org/abs/2006.09365."""

import numpy as np

from fedrobust.aggregation.geometry import top_component
from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.lora.vector import Vector


class Mimic(Attack):
    """Copy the honest member that lies farthest along the direction of most variance.

    Every update is then an honest one, but the copied member's data outweighs the others'. The
    paper estimates the direction during a warm-up. Here it is computed exactly in every round.
    """

    def craft(self, view: View) -> Vector:
        count = len(view.honest)
        _, offsets = top_component(view.squared_distances, np.full(count, 1 / count))
        return view.honest[int(np.abs(offsets).argmax())]
