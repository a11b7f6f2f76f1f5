"""Attackers who are honest between attacks, which defeats rules that trust a good record."""

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Sent
from fedrobust.attacks.view import View
from fedrobust.attacks.wrapping import Wrapping


@dataclass(frozen=True)
class OnOff(Wrapping):
    """Train honestly for ``off`` rounds, run ``attack`` for ``on`` rounds, and repeat."""

    attack: str = "ipm(strength=10)"
    off: PositiveInt = 3
    on: PositiveInt = 1

    def craft(self, view: View) -> Sent | list[Sent]:
        position_in_cycle = (view.round - 1) % (self.off + self.on)  # rounds count from 1
        if position_in_cycle >= self.off:
            return self.inner.craft(view)
        return [view.train(attacker, clean=True) for attacker in range(view.attackers)]
