"""What a plug-in works with: a round's ``Updates``, and the kinds of step that act on them.

A chain is any filters, any mixers, one rule, and at most one server optimiser.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.geometry import cosines_of
from fedrobust.aggregation.spaces import space_of
from fedrobust.aggregation.spaces.flat import Array as Array, FlatSpace
from fedrobust.lora.vector import AxisMap, Vector


@dataclass(frozen=True, eq=False)
class Updates:
    """One round's admitted updates, after any earlier steps of the chain.

    Each is a mixture of what the members sent, so a step that mixes or clips costs a small matrix
    product and touches no tensor.
    """

    f: int
    """How many of the updates may be hostile."""
    ids: Sequence[str]
    """Who sent each. Members who share a place are on lines of one id. Once a mixer has changed
    the number of updates, these are positions."""
    rng: np.random.Generator
    """The only randomness that a rule may use."""
    state: dict[str, Tensor]
    """This step's history. What the step leaves here is stored and handed back next round."""

    _space: FlatSpace = field(repr=False)
    _mixture: Array = field(repr=False)
    _anchor: Array = field(repr=False)
    _reasons: dict[str, str] = field(default_factory=dict, repr=False)

    spare: int = 0
    """For a filter: how many fewer they can become, with ``2f + 1`` left and the rule served."""
    own: str | None = None
    """In gossip, the peer that is merging."""
    comparable: Callable[[], Array] | None = field(default=None, repr=False)
    """For a filter: gives True for each update that the rule expects to be like the others."""

    @property
    def n(self) -> int:
        return len(self._mixture)

    @cached_property
    def gram(self) -> Array:
        """The ``n × n`` inner products, in float64."""
        return self._mixture @ self._space.gram() @ self._mixture.T

    @cached_property
    def norms(self) -> Array:
        return self._space.norms() if self._unmixed else np.sqrt(self.gram.diagonal().clip(0))

    @cached_property
    def squared_distances(self) -> Array:
        squares = self.gram.diagonal()
        return (squares[:, None] + squares - (self.gram + self.gram.T)).clip(0)

    @cached_property
    def cosines(self) -> Array:
        """Cosine similarities. A zero update has cosine 0 with everything."""
        return cosines_of(self.gram)

    def distances_to(self, weights: Array) -> Array:
        """How far each update lies from ``Σ weightᵢ · updateᵢ``."""
        along = self.gram @ weights
        return np.sqrt((self.gram.diagonal() - 2 * along + weights @ along).clip(0))

    def uniform(self, chosen: Sequence[int] | Array | None = None) -> Array:
        """The weights that average the ``chosen`` updates, or all of them."""
        weights = np.zeros(self.n)
        weights[slice(None) if chosen is None else np.asarray(chosen)] = 1
        return weights / weights.sum()

    def explain(self, chosen: Array, reason: str) -> None:
        """Give the ``reason`` to report if an update that is true in ``chosen`` loses weight."""
        for at in np.flatnonzero(chosen).tolist():
            self._reasons.update(dict.fromkeys(self.senders(at), reason))

    def senders(self, at: int) -> list[str]:
        """The member behind an update, or all those who share its place."""
        return self.ids[at].split("\n")

    def pair(self, i: int, j: int) -> str:
        """A key in ``state`` for two updates, whatever their order."""
        return "\n".join(sorted((self.ids[i], self.ids[j])))

    def coordinates(self) -> Iterator[Tensor]:
        """The updates' coordinates, in ``n × c`` chunks."""
        return map(self._mix_chunk, self._space.coordinates())

    def mixed(self, matrix: Array) -> Updates:
        """The updates ``matrix @ self``, one for each row of ``matrix``."""
        rows = np.atleast_2d(matrix)
        ids = self.ids if len(rows) == self.n else [str(row) for row in range(len(rows))]
        return replace(self, ids=ids, _mixture=rows @ self._mixture)

    def transformed(self, transform: AxisMap) -> Updates:
        """The updates after a linear map along every axis of every tensor, such as a DCT."""
        base = self._space.base
        models = [model.map_axes(transform) for model in self._space.models]
        return replace(self, _space=space_of(models, base and base.map_axes(transform)))

    def with_anchor(self) -> Updates:
        """These updates and, last, the one that the rule's ``anchor`` attribute asked for."""
        return replace(self, ids=[*self.ids, ""], _mixture=np.vstack([self._mixture, self._anchor]))

    @cached_property
    def _unmixed(self) -> bool:
        return np.array_equal(self._mixture, np.eye(self._mixture.shape[1]))

    def _mix_chunk(self, chunk: Tensor) -> Tensor:
        return chunk if self._unmixed else torch.from_numpy(self._mixture).to(chunk) @ chunk


@dataclass(frozen=True, eq=False)
class Coordinatewise:
    """A rule's answer when no weighted sum can express it."""

    reduce: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Takes an ``n × c`` chunk. Returns the ``c`` merged values and each update's mean share."""
    updates: Updates | None = None
    """The updates to read, if not those that the rule was given."""


class UpdateFilter(ABC):
    """A step that decides how much each member counts. A plain function will do as well."""

    @abstractmethod
    def __call__(self, updates: Updates) -> Array:
        """A share from 0 to 1 for each update, or a matrix whose rows join updates into places.

        The rule is not shown an update with share 0, and its weights for the rest are multiplied
        by their shares. Give reasons to ``updates.explain``, and keep history in ``updates.state``.
        """


class Step:
    """What mixers and rules share: a condition on ``n`` and ``f``."""

    def minimum(self, f: int) -> int:
        """The fewest updates with which this step tolerates ``f`` hostile ones."""
        return 2 * f + 1

    def check(self, n: int, f: int) -> str | None:
        """Why this step cannot serve ``n`` and ``f``, or None if it can."""
        return None if n >= self.minimum(f) else f"needs at least {self.minimum(f)} updates"


class Mixer(Step, ABC):
    """A step before the rule, such as clipping or nearest-neighbour mixing."""

    def outputs(self, n: int) -> int:
        """How many updates leave this step when ``n`` enter."""
        return n

    @abstractmethod
    def __call__(self, updates: Updates) -> Array:
        """A matrix with a row of ``n`` weights for each update that leaves."""


class Rule(Step, ABC):
    """The step that turns ``n`` updates into one. A plain function will do as well."""

    anchor: ClassVar[Literal["previous", "reference"] | None] = None
    """A further update that the rule needs: last round's merge, or the coordinator's own."""
    takes_longer_steps: ClassVar[bool] = False
    """Whether a run lengthens its merges where members' tasks differ, if no step is set."""

    def comparable(self, updates: Updates) -> Array:
        """True for each update that this rule expects to be like the others.

        Only those are checked for a coalition.
        """
        return np.ones(updates.n, dtype=bool)

    @abstractmethod
    def __call__(self, updates: Updates) -> Array | Updates | Coordinatewise:
        """``n`` weights, a single mixed update, or a function of the coordinates."""


class SelfCentred(Rule):
    """A rule for gossip, where a peer trusts its own update: the one nearest the reference."""

    anchor = "reference"

    @abstractmethod
    def pulls(self, offsets: Array, length: float, f: int) -> Array:
        """What share of the way to each update to move, given its distance and one's own length."""

    def __call__(self, updates: Updates) -> Array:
        own = int(updates.with_anchor().squared_distances[-1, :-1].argmin())
        offsets = updates.squared_distances[own] ** 0.5
        pulls = self.pulls(offsets, float(updates.norms[own]), updates.f)
        return pulls + (1 - pulls.sum()) * updates.uniform([own])


class ServerOptimiser(ABC):
    """A step after the rule, which treats the merged update as a negative gradient."""

    @abstractmethod
    def __call__(self, step: Vector, state: dict[str, Tensor]) -> Vector:
        """The step to take instead. History goes in ``state``."""
