"""The built-in attacks' names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedrobust.attacks import (
    agents,
    alie,
    backdoors,
    ipm,
    mimic,
    min_max,
    network,
    on_off,
    simple,
    sleeper,
    spike,
)
from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.errors import InputError
from fedrobust.registry import Registry

NO_ATTACK = "none"

AttackLike = Any
"""Text such as ``"ipm(strength=4)"``, an :class:`Attack`, or a function of the view."""


class _Nobody(Attack):
    """Every member is honest."""


ATTACKS = Registry(
    "attack",
    {
        NO_ATTACK: _Nobody,
        "alie": alie.ALIE,
        "alie_search": alie.SearchedALIE,
        "backdoor": backdoors.Backdoor,
        "backdoor_composite": backdoors.CompositeBackdoor,
        "backdoor_diligent": sleeper.DiligentBackdoor,
        "backdoor_projected": backdoors.ProjectedBackdoor,
        "backdoor_sentence": backdoors.SentenceBackdoor,
        "backdoor_split": backdoors.SplitBackdoor,
        "dissensus": network.Dissensus,
        "eclipse": network.Eclipse,
        "equivocation": network.Equivocation,
        "forged_rewards": agents.ForgedRewards,
        "free_ride": simple.FreeRide,
        "garbage": simple.Garbage,
        "hidden_product": spike.HiddenProduct,
        "injected_results": agents.InjectedResults,
        "ipm": ipm.IPM,
        "ipm_search": ipm.SearchedIPM,
        "label_flip": simple.LabelFlip,
        "mimic": mimic.Mimic,
        "min_max": min_max.MinMax,
        "min_sum": min_max.MinSum,
        "neurotoxin": backdoors.Neurotoxin,
        "noise": simple.Noise,
        "on_off": on_off.OnOff,
        "poisoned_calls": agents.PoisonedCalls,
        "replay": network.Replay,
        "scaling": backdoors.Scaling,
        "sign_flip": simple.SignFlip,
        "sleeper": sleeper.Sleeper,
        "slow_stream": network.SlowStream,
        "spike": spike.Spike,
        "stall": simple.Stall,
        "sybil_flood": network.SybilFlood,
        "sybil_nodes": network.SybilNodes,
    },
)


def attack(like: AttackLike) -> tuple[str, Attack | None]:
    """An attack's spelling and its object, which is None for no attack."""
    like = like() if isinstance(like, type) else like
    parts = ATTACKS.parse(like) if isinstance(like, str) else [(ATTACKS.describe(like), like)]
    (name, thing), *others = parts
    if others:
        raise InputError(f"Attacks do not chain. Name one, such as {name!r}.")
    if isinstance(thing, Attack):
        return name, None if isinstance(thing, _Nobody) else thing
    if callable(thing):
        return name, _Function(thing)
    raise InputError(
        f"{name!r} is not an attack. Pass a name, an Attack or a function of the view."
    )


@dataclass(frozen=True)
class _Function(Attack):
    function: Callable[[View], Any]

    def craft(self, view: View) -> Any:
        return self.function(view)
