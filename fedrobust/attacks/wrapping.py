"""The base class of attacks that run another attack, such as ``sleeper(attack="ipm")``."""

from collections.abc import Sequence
from functools import cached_property

from fedrobust.attacks.base import Attack, Plan, Sent
from fedrobust.attacks.named import attack
from fedrobust.attacks.view import View
from fedrobust.data.samples import Sample


class Wrapping(Attack):
    """Passes every call to the inner attack. A subclass overrides what it does differently.

    A subclass must be a dataclass whose field ``attack`` names the inner attack, with any options.
    """

    attack: str

    def __post_init__(self) -> None:
        self.inner  # noqa: B018 (a wrong name should fail now, not in some later round)

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        return self.inner.poison(samples, attacker, plan)

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        return self.inner.probes(samples, plan)

    def craft(self, view: View) -> Sent | list[Sent]:
        return self.inner.craft(view)

    @cached_property
    def inner(self) -> Attack:
        """The wrapped attack. For ``"none"``, an attack that trains honestly."""
        _, inner = attack(self.attack)
        return inner or Attack()
