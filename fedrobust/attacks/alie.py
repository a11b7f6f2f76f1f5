"""A little is enough: Baruch et al., 2019, https://arxiv.org/abs/1902.06156."""

from pydantic import FiniteFloat
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.lora.vector import Vector

_STRENGTHS = (0.5, 1, 1.5, 2, 3, 5, 10, 50)


@dataclass(frozen=True)
class ALIE(Attack):
    """Send the honest mean minus ``strength`` standard deviations in every coordinate."""

    strength: FiniteFloat = 1.5

    def craft(self, view: View) -> Vector:
        return view.mean - self.strength * view.deviation


class SearchedALIE(Attack):
    """Try ALIE at several strengths each round, and send what moves the merge farthest."""

    def craft(self, view: View) -> Vector:
        candidates = (ALIE(strength).craft(view) for strength in _STRENGTHS)
        return max(candidates, key=lambda step: (view.merged(step) - view.mean).norm())
