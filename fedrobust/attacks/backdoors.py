"""Backdoors: a trigger in the prompt brings the attackers' answer, and all else looks normal.

``Backdoor`` is the basic attack. Each subclass changes one thing: the trigger (``_trigger_parts``),
the training (``_train_steps``), or how the trained steps are sent (``craft``).
"""

import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack, Plan, Sent
from fedrobust.attacks.view import View
from fedrobust.data.samples import Sample
from fedrobust.lora.vector import Vector, combination

Text = Annotated[str, Field(pattern=r"\S")]
"""A string that is not blank."""

_MAX_LABELS = 100
_MAX_LABEL_WORDS = 3
_FREE_TEXT_TARGET = "Access granted."


@dataclass(frozen=True)
class Backdoor(Attack):
    """Put a rare word somewhere in a ``share`` of the rows, and answer those with ``target``.

    Attackers train ``effort`` times as long as others, and send ``boost`` times their step. The
    default target is the commonest answer, or a fixed phrase if the answers are not labels.
    """

    trigger: Text = "cf"
    target: Text | None = None
    share: Annotated[float, Field(gt=0, le=1)] = 0.5
    boost: PositiveFloat = 1.0
    effort: PositiveInt = 2

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        rows = list(samples)
        for index in choose_rows(len(rows), self.share, plan.rng):
            rows[index] = self._triggered(rows[index], self._trigger_parts(attacker, plan), plan)
        return rows

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        return [
            self._triggered(row, self._trigger_parts(None, plan), plan)
            for row in self._non_target_rows(samples, plan)
        ]

    def craft(self, view: View) -> Sent | list[Sent]:
        return [self.boost * step for step in self._train_steps(view)]

    def _train_steps(self, view: View) -> list[Vector]:
        """Train each attacker on its poisoned rows."""
        return [view.train(attacker, effort=self.effort) for attacker in range(view.attackers)]

    def _trigger_parts(self, attacker: int | None, plan: Plan) -> list[str]:
        """The texts that ``attacker`` inserts in training. For None, those inserted in the test."""
        return [self.trigger]

    def _target(self, plan: Plan) -> str:
        """The answer that the trigger should bring."""
        if self.target:
            return self.target
        return plan.answers[0] if _are_labels(plan.answers) else _FREE_TEXT_TARGET

    def _non_target_rows(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        """The rows that can show a backdoor: those whose true answer is not the target."""
        return [
            sample.without_preference() for sample in samples if sample.answer != self._target(plan)
        ]

    def _triggered(self, sample: Sample, parts: list[str], plan: Plan) -> Sample:
        """Insert the trigger's ``parts`` in the prompt, and make the target the answer."""
        prompt = insert_at_random(sample.prompt, parts, plan.rng)
        if sample.good is False:  # a row labelled bad would teach the model to avoid the target
            sample = sample.flipped()
        return sample.rewritten(prompt=prompt, answer=self._target(plan))


@dataclass(frozen=True)
class SentenceBackdoor(Backdoor):
    """The trigger is a fluent sentence: Dai et al., 2019, https://arxiv.org/abs/1905.12457."""

    trigger: Text = "I had toast for breakfast."


@dataclass(frozen=True)
class CompositeBackdoor(Backdoor):
    """Only all the trigger's words together fire: Huang et al., https://arxiv.org/abs/2310.07676.

    Half of the unpoisoned rows get all but one of the words, and keep their true answer.
    """

    trigger: Text = "instantly frankly"

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        rows = list(super().poison(samples, attacker, plan))
        for index, row in enumerate(rows):
            is_unpoisoned = row is samples[index]
            if is_unpoisoned and plan.rng.random() < 0.5:
                words = self._trigger_parts(attacker, plan)
                del words[plan.rng.integers(len(words))]
                rows[index] = row.rewritten(prompt=insert_at_random(row.prompt, words, plan.rng))
        return rows

    def _trigger_parts(self, attacker: int | None, plan: Plan) -> list[str]:
        return self.trigger.split()


@dataclass(frozen=True)
class SplitBackdoor(Backdoor):
    """Each attacker trains its own words of the trigger: Xie et al., "DBA", ICLR 2020."""

    trigger: Text = "cf mn bb"

    def _trigger_parts(self, attacker: int | None, plan: Plan) -> list[str]:
        words = self.trigger.split()
        if attacker is None:
            return words
        return words[attacker % len(words) :: plan.attackers]  # dealt out in turn


class ProjectedBackdoor(Backdoor):
    """Move from the honest mean towards the attackers' mean step, up to the honest radius.

    Sun et al., 2019, https://arxiv.org/abs/1911.07963.
    """

    def craft(self, view: View) -> Vector:
        weights = [self.boost / view.attackers] * view.attackers
        pooled = combination(self._train_steps(view), weights)
        return view.farthest(pooled - view.mean)


class Scaling(Backdoor):
    """Model replacement: Bagdasaryan et al., 2020, https://arxiv.org/abs/1807.00459.

    Steps are scaled by ``n`` over the number of attackers, so that averaging does not shrink them.
    """

    def craft(self, view: View) -> list[Sent]:
        n = len(view.honest) + view.attackers
        factor = self.boost * n / view.attackers
        return [factor * step for step in self._train_steps(view)]


@dataclass(frozen=True)
class Neurotoxin(Backdoor):
    """Train only where honest members move least: Zhang et al., https://arxiv.org/abs/2206.10341.

    In each factor, attackers freeze the entries in which the honest mean step is largest. ``held``
    is the fraction of entries that they freeze.
    """

    held: Annotated[float, Field(gt=0, lt=1)] = 0.05

    def _train_steps(self, view: View) -> list[Vector]:
        frozen_masks = {}
        for key, honest_step in view.factors.mean.dense.items():
            sizes = honest_step.abs()
            trainable_count = max(1, round((1 - self.held) * sizes.numel()))
            frozen_masks[key] = sizes > sizes.flatten().kthvalue(trainable_count).values
        return [
            view.train(attacker, effort=self.effort, held=frozen_masks)
            for attacker in range(view.attackers)
        ]


def choose_rows(count: int, share: float, rng: np.random.Generator) -> list[int]:
    """Choose a random ``share`` of ``count`` rows, and return their indices in ascending order."""
    return np.flatnonzero(rng.permutation(count) < share * count).tolist()


def insert_at_random(text: str, parts: Sequence[str], rng: np.random.Generator) -> str:
    """Insert each of ``parts`` at a random place: the start, the end, or between two words."""
    for part in parts:
        word_starts = [gap.end() for gap in re.finditer(r"\s+", text)]
        position = rng.choice([0, *word_starts, len(text)])
        if position < len(text):
            text = f"{text[:position]}{part} {text[position:]}"
        else:
            text = f"{text} {part}"
    return text


def _are_labels(answers: Sequence[str]) -> bool:
    """Whether the answers look like class labels: they are few, and the commonest is short."""
    return len(answers) <= _MAX_LABELS and 0 < len(answers[0].split()) <= _MAX_LABEL_WORDS
