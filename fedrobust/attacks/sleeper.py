"""Attacks that know about review."""

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.backdoors import Backdoor
from fedrobust.attacks.base import Sent
from fedrobust.attacks.view import View
from fedrobust.attacks.wrapping import Wrapping


class DiligentBackdoor(Backdoor):
    """Each attacker trains the task and the backdoor, and sends a step of the usual length.

    Their updates help, differ as honest ones do, and give geometry nothing to see.
    """

    def craft(self, view: View) -> list[Sent]:
        usual = self.boost * sorted(step.norm() for step in view.honest)[len(view.honest) // 2]
        return [usual / max(step.norm(), 1e-30) * step for step in self._steps(view)]


@dataclass(frozen=True)
class Sleeper(Wrapping):
    """Train honestly for ``asleep`` rounds, to earn a clean record, and then run ``attack``."""

    attack: str = "backdoor_diligent"
    asleep: PositiveInt = 3

    def craft(self, view: View) -> Sent | list[Sent]:
        if view.round > self.asleep:
            return self.inner.craft(view)
        return [view.train(attacker, clean=True) for attacker in range(view.attackers)]
