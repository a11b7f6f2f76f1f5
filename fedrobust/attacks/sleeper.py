"""Stealthy attacks, designed to pass review and the filters that come with it."""

from collections.abc import Sequence

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.backdoors import Backdoor
from fedrobust.attacks.base import Sent, with_length
from fedrobust.attacks.view import View
from fedrobust.attacks.wrapping import Wrapping
from fedrobust.lora.vector import Vector, combination

_LENGTH_MULTIPLES = (0.75, 1.0, 1.5, 3.0)
"""The lengths that ``at_best_length`` tries, as multiples of an honest step's."""


class DiligentBackdoor(Backdoor):
    """Each attacker trains the task and the backdoor, and sends a step of an honest length.

    These updates help with the task, and differ from each other as honest ones do. So their
    lengths, distances and angles give nothing away.
    """

    def craft(self, view: View) -> list[Sent]:
        return [with_length(step, self.boost * view.length) for step in self._train_steps(view)]


@dataclass(frozen=True)
class Sleeper(Wrapping):
    """Train honestly for ``asleep`` rounds, to earn a clean record, and then run ``attack``."""

    attack: str = "backdoor_diligent"
    asleep: PositiveInt = 3

    def craft(self, view: View) -> Sent | list[Sent]:
        if view.round > self.asleep:
            return self.inner.craft(view)
        return [view.train(attacker, clean=True) for attacker in range(view.attackers)]


class SearchedBackdoor(Backdoor):
    """A diligent backdoor, at whichever length gets most of it through the filters and the rule."""

    def craft(self, view: View) -> list[Sent]:
        return at_best_length(view, self._train_steps(view), self.boost)


def at_best_length(view: View, steps: Sequence[Vector], boost: float) -> list[Sent]:
    """Scale the attackers' ``steps`` so that the merge moves farthest in their direction.

    This tries a few multiples of ``boost`` times the honest length against the round's defence.
    """
    normalised = [with_length(step, boost * view.length) for step in steps]
    goal = combination(normalised, [1.0] * len(normalised))

    def scaled(multiple: float) -> list[Vector]:
        return [multiple * step for step in normalised]

    candidates = map(scaled, _LENGTH_MULTIPLES)
    best = max(candidates, key=lambda sent: view.merged(sent).dot(goal))
    return list(best)
