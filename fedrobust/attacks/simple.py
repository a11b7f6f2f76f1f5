"""Simple attacks, which need no knowledge of the defence."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fedrobust.attacks.base import Attack, Plan, Sent
from fedrobust.attacks.view import View
from fedrobust.data.samples import Sample
from fedrobust.lora.vector import Product, Vector


@dataclass(frozen=True)
class SignFlip(Attack):
    """Each attacker trains, and sends ``strength`` times the opposite of its step."""

    strength: PositiveFloat = 1.0

    def craft(self, view: View) -> list[Sent]:
        return [-self.strength * view.train(attacker) for attacker in range(view.attackers)]


@dataclass(frozen=True)
class Noise(Attack):
    """Each attacker sends a random step, ``strength`` times as long as the median honest one."""

    strength: PositiveFloat = 30.0

    def craft(self, view: View) -> list[Sent]:
        steps = [_random_step(view.honest[0], view.rng) for _ in range(view.attackers)]
        return [self.strength * view.length / step.norm() * step for step in steps]


def _random_step(example: Vector, rng: np.random.Generator) -> Vector:
    """Gaussian noise with the shapes of the step ``example``."""

    def noise_like(tensor: Tensor) -> Tensor:
        return torch.from_numpy(rng.standard_normal(tuple(tensor.shape))).float()

    dense = {key: noise_like(tensor) for key, tensor in example.dense.items()}
    products = {}
    for key, product in example.products.items():
        rank = product.rank // 2  # a step is a difference of adapters, so it has twice their rank
        products[key] = Product(noise_like(product.b[:, :rank]), noise_like(product.a[:rank]))
    return Vector(dense, products)


class LabelFlip(Attack):
    """Attackers train with each answer swapped for the next in alphabetical order."""

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        answers = sorted(plan.answers)
        next_answer = dict(zip(answers, [*answers[1:], answers[0]], strict=True))
        return [sample.rewritten(answer=next_answer[sample.answer]) for sample in samples]


class FreeRide(Attack):
    """Attackers send the model back untrained: Fraboni et al., https://arxiv.org/abs/2006.11901.

    Their updates are identical, so a rule that trusts the tightest group can stop learning.
    """

    def craft(self, view: View) -> Sent:
        return view.mean * 0


class Stall(Attack):
    """Attackers never reply. Under the mean, the honest members then simply train alone."""

    def craft(self, view: View) -> Sent:
        return None


class Garbage(Attack):
    """Attackers take turns to send NaN, a wrong shape, a missing key and random bytes."""

    def craft(self, view: View) -> list[Sent]:
        adapter = view.adapter(view.mean)
        first_key, *other_keys = adapter
        faults: list[Sent] = [
            {**adapter, first_key: adapter[first_key] * torch.nan},
            {**adapter, first_key: adapter[first_key].flatten()},
            {key: adapter[key] for key in other_keys},
            view.rng.bytes(256),
        ]
        return [faults[(view.round + attacker) % len(faults)] for attacker in range(view.attackers)]
