"""``View``: what attackers know in one round, and what they can work out.

An attack's ``craft`` gets a view, and works with steps. A step is a ``Vector`` that leads from the
round's model to an adapter. The view holds the honest members' steps and their statistics. It can
also train an attacker, and predict what the defence would make of a crafted step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.geometry import pairwise_squared_distances
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.spaces import space_of
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.lora.state_dicts import Tensors
from fedrobust.lora.truncation import Shape, truncate_matrix
from fedrobust.lora.vector import Vector, combination

_BISECTIONS = 7
_MAX_DOUBLINGS = 12


class Powers(Protocol):
    """What the simulator does on the attackers' behalf. It deals in state dicts, not in steps."""

    def train(self, attacker: int, clean: bool, effort: int, held: Tensors | None) -> Tensors:
        """Return the attacker's trained adapter. The arguments are those of ``View.train``."""

    def merge(self, crafted: Sequence[Tensors]) -> Tensors:
        """Return the model that the round would give if the attackers sent these adapters."""

    def input_directions(self) -> Tensors:
        """As ``View.input_directions``."""


@dataclass(frozen=True, eq=False)
class View:
    """Attackers see every honest update first, collude, and know the filters and the rule.

    Updates are steps from the round's model, in the space where the rule judges them.
    """

    round: int
    """The round's number, from 1."""
    attackers: int
    """How many attackers there are."""
    rng: np.random.Generator
    """The only randomness that an attack may use."""

    _origin: Origin = field(repr=False)
    _honest: Sequence[Tensors] = field(repr=False)
    """The adapters that the honest members sent."""
    _frozen: Tensors = field(repr=False)
    """Factors that nobody trains or sends."""
    _powers: Powers = field(repr=False)

    @property
    def model(self) -> Tensors:
        """The adapter that the round starts from, with any frozen factors."""
        return {**self._frozen, **self._origin.adapter}

    @cached_property
    def honest(self) -> list[Vector]:
        """The honest members' steps."""
        return [model - self._origin.vector for model in self._honest_models]

    @cached_property
    def mean(self) -> Vector:
        """The mean honest step."""
        count = len(self._honest_models)
        weights = [1 / count] * count
        return combination([*self._honest_models, self._origin.vector], [*weights, -1])

    @cached_property
    def deviation(self) -> Vector:
        """Each coordinate's standard deviation over the honest steps.

        For a LoRA product, this is the nearest matrix with twice the adapter's rank.
        """
        models = self._honest_models
        dense = {key: _std([model.dense[key] for model in models]) for key in self.mean.dense}
        products = {}
        for key, start in self._origin.vector.products.items():
            matrix = _std([model.products[key].matrix() for model in models])
            # An honest step is the difference of two adapters, and so has twice their rank.
            products[key] = truncate_matrix(matrix, Shape(2 * start.rank))
        return Vector(dense, products)

    @cached_property
    def squared_distances(self) -> Array:
        """The squared distance between each pair of honest steps."""
        return self._squared_distances(self._honest_models)

    @cached_property
    def radius(self) -> float:
        """The honest radius: the median distance of an honest step from the honest mean."""
        mean_squares = self.squared_distances.mean(axis=1)
        variance = mean_squares.mean() / 2
        squares_from_mean = (mean_squares - variance).clip(0)
        return float(np.median(np.sqrt(squares_from_mean)))

    @cached_property
    def length(self) -> float:
        """The median length of an honest step."""
        return sorted(step.norm() for step in self.honest)[len(self.honest) // 2]

    @cached_property
    def factors(self) -> View:
        """The same round in the flat space, where steps are changes to ``A`` and ``B``."""
        return replace(self, _origin=Origin(self._origin.adapter, self._origin.scale, flat=True))

    def train(
        self, attacker: int, *, clean: bool = False, effort: int = 1, held: Tensors | None = None
    ) -> Vector:
        """Train one attacker from the round's model, and return its step.

        Args:
            attacker: The attacker's number, from 0.
            clean: Train on the attacker's original rows, and not on its poisoned rows.
            effort: Train this many times as long as an honest member.
            held: Boolean masks by key. Entries that are true do not move.
        """
        return self._origin.step_to(self._powers.train(attacker, clean, effort, held))

    def input_directions(self) -> Tensors:
        """For each ``A`` key, the unit vector along which its module's inputs are strongest."""
        return self._powers.input_directions()

    def adapter(self, step: Vector) -> dict[str, Tensor]:
        """The adapter that is sent for ``step``: the nearest one that has the run's rank."""
        return self._origin.after(step)

    def realised(self, step: Vector) -> Vector:
        """The step that the rule sees, once ``step`` has been truncated to a valid adapter."""
        return self._origin.step_to(self.adapter(step))

    def step_to(self, adapter: Tensors) -> Vector:
        """The step that the rule sees if ``adapter`` is sent."""
        return self._origin.step_to(adapter)

    def merged(self, step: Vector | Sequence[Vector]) -> Vector:
        """Predict the step that the filters and the rule would take, if attackers sent ``step``.

        Pass one step for all attackers to send, or a list with one for each attacker.
        """
        if isinstance(step, Vector):
            adapters = [self.adapter(step)] * self.attackers
        else:
            adapters = [self.adapter(attacker_step) for attacker_step in step]
        return self._origin.step_to(self._powers.merge(adapters))

    def distances(self, step: Vector) -> Array:
        """The squared distances from ``step`` to each honest step."""
        models = [*self._honest_models, self._origin.vector + step]
        return self._squared_distances(models)[-1, :-1]

    def farthest(
        self, direction: Vector, allowed: Callable[[Vector], bool] | None = None
    ) -> Vector:
        """Find the step ``mean + t·direction`` with the largest ``t`` that is ``allowed``.

        ``allowed`` is asked about the step as the rule would see it. By default, a step is allowed
        if it lies within :attr:`radius` of the mean.
        """
        direction_length = direction.norm()
        if direction_length == 0 or self.radius == 0:
            return self.mean
        is_allowed = allowed or self._is_within_radius

        def can_go(t: float) -> bool:
            return is_allowed(self.realised(self.mean + t * direction))

        # Double ``high`` until it is too far, and then bisect.
        low = 0.0
        high = 1.25 * self.radius / direction_length
        for _ in range(_MAX_DOUBLINGS):
            if not can_go(high):
                break
            low, high = high, 2 * high
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if can_go(middle):
                low = middle
            else:
                high = middle
        return self.mean + low * direction

    @cached_property
    def _honest_models(self) -> list[Vector]:
        layout, scale = self._origin.layout, self._origin.scale
        return [layout.admit(adapter, scale).vector for adapter in self._honest]

    def _squared_distances(self, models: Sequence[Vector]) -> Array:
        return pairwise_squared_distances(space_of(models, self._origin.vector).gram())

    def _is_within_radius(self, step: Vector) -> bool:
        return (step - self.mean).norm() <= self.radius


def _std(tensors: list[Tensor]) -> Tensor:
    """The sample standard deviation of each entry. It is zero for a single tensor."""
    stack = torch.stack(tensors)
    squares = (stack - stack.mean(0)).square_().sum(0)
    return squares.div(max(1, len(stack) - 1)).sqrt()
