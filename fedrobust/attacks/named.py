"""Turn a user's choice of attack, such as ``"ipm(strength=4)"``, into an ``Attack``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.errors import InputError
from fedrobust.registry import Registry

NO_ATTACK = "none"

AttackLike = Any
"""Text such as ``"ipm(strength=4)"``, an :class:`Attack`, or a function of the view."""


class _NoAttack(Attack):
    """Every member is honest."""


BUILT_IN: dict[str, type[Attack]] = {NO_ATTACK: _NoAttack}
"""The package's ``__init__.py`` adds the other attacks. They cannot be imported here, because some
of them import this module to find the attack that they wrap."""

ATTACKS = Registry("attack", BUILT_IN, from_files=True)


def attack(like: AttackLike) -> tuple[str, Attack | None]:
    """Return the attack's name with its options, and its object. For no attack, that is None."""
    resolved = ATTACKS.resolve(like)
    name, candidate = resolved[0]
    if len(resolved) > 1:
        raise InputError(f"Attacks do not chain. Name one, such as {name!r}.")
    if isinstance(candidate, _NoAttack):
        return name, None
    if isinstance(candidate, Attack):
        return name, candidate
    if callable(candidate):
        return name, _FunctionAttack(candidate)
    raise InputError(
        f"{name!r} is not an attack. Pass a name, an Attack or a function of the view."
    )


@dataclass(frozen=True)
class _FunctionAttack(Attack):
    """A plain function of the view as an attack."""

    function: Callable[[View], Any]

    def craft(self, view: View) -> Any:
        return self.function(view)
