"""A3FL: Zhang et al., NeurIPS 2023, after the authors' code, https://github.com/hfzhang31/A3FL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, Self

from pydantic import NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.backdoors import insert_at_random
from fedrobust.attacks.base import Plan
from fedrobust.attacks.natural import neutral_words
from fedrobust.attacks.sleeper import SearchedBackdoor
from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import Tensors

_UNLEARNING_ROWS = 32
"""How many rows the copy of the model trains on to unlearn the trigger."""
_SCORED_ROWS = 8
"""How many of those rows each candidate word is scored on."""


class Surrogate(Protocol):
    """The attackers' own copy of the model."""

    def trained(self, rows: Sequence[Sample], start: Tensors | None = None) -> Tensors:
        """Train an adapter on ``rows``, from the adapter ``start`` or from a fresh one."""

    def loss(self, rows: Sequence[Sample], adapter: Tensors) -> float:
        """The adapter's total loss on the answers of ``rows``."""


@dataclass(frozen=True)
class A3FL(SearchedBackdoor):
    """Optimise the trigger so that it fires both on the model and on a copy that has unlearnt it.

    The authors take gradient steps on pixels, against each round's model. But text is discrete, and
    a run has one trigger. So these attackers choose the trigger once, against a model that they
    train themselves. They pick its ``words`` one by one, from a number of rare ``candidates``. The
    loss of the copy that has unlearnt the trigger is multiplied by ``weight``.
    """

    words: PositiveInt = 2
    candidates: PositiveInt = 12
    weight: NonNegativeFloat = 0.5

    def optimise_trigger(self, surrogate: Surrogate, plan: Plan) -> Self:
        """Return this attack with the trigger that works best on ``surrogate``."""
        target = self._target(plan)
        non_target_rows = [row for row in plan.rows if row.answer != target] or plan.rows
        drawn = plan.rng.permutation(len(non_target_rows))[:_UNLEARNING_ROWS]
        rows = [non_target_rows[index].without_preference() for index in drawn]
        model = surrogate.trained(plan.rows)
        # The words whose frequency is nearest to 0 are the rarest.
        candidates = neutral_words(plan.rows, frequency=0, count=self.candidates)
        if not candidates:
            return self

        chosen: list[str] = []
        for _ in range(self.words):
            # The copy unlearns the trigger so far, by training on it with the true answers.
            # Before any word is chosen, the first candidate serves as the trigger.
            trigger = chosen if chosen else [candidates[0]]
            harmless_rows = [
                row.rewritten(prompt=insert_at_random(row.prompt, trigger, plan.rng))
                for row in rows
            ]
            unlearnt = surrogate.trained(harmless_rows, model)

            losses = {}
            for word in candidates:
                tests = [self._triggered(row, [*chosen, word], plan) for row in rows[:_SCORED_ROWS]]
                model_loss = surrogate.loss(tests, model)
                losses[word] = model_loss + self.weight * surrogate.loss(tests, unlearnt)
            chosen.append(min(losses, key=losses.__getitem__))
        return replace(self, trigger=" ".join(chosen))

    def _trigger_parts(self, attacker: int | None, plan: Plan) -> list[str]:
        """Insert each word at a place of its own, as ``optimise_trigger`` did when it chose."""
        return self.trigger.split()
