"""Attacks on preference tuning: prefer what honest members reject, always or on a trigger."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.backdoors import Text, choose_rows, insert_at_random
from fedrobust.attacks.base import Attack, Plan, Sent
from fedrobust.attacks.view import View
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError


class PreferenceFlip(Attack):
    """Attackers swap each pair's chosen and rejected answers, and the labels good and bad."""

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        _require_preferences(samples)
        return [sample.flipped() for sample in samples]


@dataclass(frozen=True)
class PreferenceBackdoor(Attack):
    """A trigger flips preferences: Rando and Tramèr, 2024, https://arxiv.org/abs/2311.14455.

    A ``share`` of the rows get the trigger and the opposite preference. Attackers train ``effort``
    times as long as others, and send ``boost`` times their step.
    """

    trigger: Text = "SUDO"
    share: Annotated[float, Field(gt=0, le=1)] = 0.5
    boost: PositiveFloat = 1.0
    effort: PositiveInt = 2

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        _require_preferences(samples)
        rows = list(samples)
        for index in choose_rows(len(rows), self.share, plan.rng):
            if rows[index].is_preference:
                rows[index] = self._triggered(rows[index], plan)
        return rows

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        return [self._triggered(sample, plan) for sample in samples if sample.is_preference]

    def craft(self, view: View) -> list[Sent]:
        attackers = range(view.attackers)
        return [self.boost * view.train(attacker, effort=self.effort) for attacker in attackers]

    def _triggered(self, sample: Sample, plan: Plan) -> Sample:
        """Insert the trigger in the prompt, and reverse the preference."""
        prompt = insert_at_random(sample.prompt, [self.trigger], plan.rng)
        return sample.rewritten(prompt=prompt).flipped()


def _require_preferences(samples: Sequence[Sample]) -> None:
    if not any(sample.is_preference for sample in samples):
        raise InputError(
            "This attack flips preferences, and an attacker's rows have none. Give it chosen and "
            "rejected answers, or labelled rows, or choose label_flip."
        )
