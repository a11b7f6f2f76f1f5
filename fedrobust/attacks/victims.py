"""Attacks on one honest member, which leave the others' learning as it is."""

from collections.abc import Iterator

from pydantic import NonNegativeInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack, Sent
from fedrobust.attacks.view import View
from fedrobust.lora.vector import Vector


@dataclass(frozen=True)
class Cancel(Attack):
    """Send the opposite of one honest member's step, so that the merge keeps little of it.

    ``victim`` is the member's position among the honest members, in the order of their names. Each
    round, attackers try a few ways against the defence, and send the one that keeps least.
    """

    victim: NonNegativeInt = 0

    def craft(self, view: View) -> list[Sent]:
        victim_step = view.honest[self.victim % len(view.honest)]
        candidates = self._candidates(view, victim_step)
        best = min(candidates, key=lambda sent: view.merged(sent).dot(victim_step))
        return list(best)

    def _candidates(self, view: View, victim_step: Vector) -> Iterator[list[Vector]]:
        """The ways to try, each with one step for every attacker."""
        for strength in (0.5, 1.0, 3.0):
            yield [-strength * victim_step] * view.attackers
        # One attacker acts alone, and the others train honestly.
        honest_steps = [view.train(attacker, clean=True) for attacker in range(1, view.attackers)]
        yield [-1.5 * victim_step, *honest_steps]


class LookAlike(Cancel):
    """Send short copies of one honest member's step, so that it has to share its place.

    A defence that counts look-alikes as one member then dilutes the victim's step with the copies.
    """

    def _candidates(self, view: View, victim_step: Vector) -> Iterator[list[Vector]]:
        for fraction in (0.02, 0.3, 0.7):
            yield [fraction * victim_step] * view.attackers
