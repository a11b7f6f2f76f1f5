"""Inner-product manipulation: Xie et al., 2019, https://arxiv.org/abs/1903.03936."""

from pydantic import FiniteFloat
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.lora.vector import Vector

_STRENGTHS = (-0.5, 0, 0.25, 0.5, 1, 2, 4, 10)


@dataclass(frozen=True)
class IPM(Attack):
    """Send ``−strength`` times the honest mean, so that the merge points the wrong way."""

    strength: FiniteFloat = 2.0

    def craft(self, view: View) -> Vector:
        return -self.strength * view.mean


class SearchedIPM(Attack):
    """Try IPM at several strengths each round, and send what leaves the least progress.

    Progress is the inner product of the merged step with the honest mean.
    """

    def craft(self, view: View) -> Vector:
        candidates = (IPM(strength).craft(view) for strength in _STRENGTHS)
        return min(candidates, key=lambda step: view.merged(step).dot(view.mean))
