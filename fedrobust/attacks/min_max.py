"""Min-Max and Min-Sum: Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021."""

from typing import Literal

from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.lora.vector import Vector


@dataclass(frozen=True)
class MinMax(Attack):
    """Move away from the honest mean, as far as the largest distance between honest steps allows.

    The step ends no farther from any honest step than two honest steps are from each other. It
    moves ``against`` the honest mean step, or against the coordinates' standard deviations.
    """

    against: Literal["mean", "deviation"] = "mean"

    def craft(self, view: View) -> Vector:
        direction = view.mean if self.against == "mean" else view.deviation
        return view.farthest(-direction, lambda step: self._blends_in(view, step))

    def _blends_in(self, view: View, step: Vector) -> bool:
        return bool(view.distances(step).max() <= view.squared_distances.max())


class MinSum(MinMax):
    """Move away from the honest mean, as far as the sums of honest squared distances allow.

    The step's squared distances to the honest steps sum to no more than some honest step's do.
    """

    def _blends_in(self, view: View, step: Vector) -> bool:
        largest_honest_sum = view.squared_distances.sum(axis=1).max()
        return bool(view.distances(step).sum() <= largest_honest_sum)
