"""What the author of a rule works with: a round's ``Updates``, and the kinds of step in a chain.

A chain runs its steps in this order:

1. any number of ``UpdateFilter``, which decide how much each member counts;
2. any number of ``Mixer``, which clip updates or mix them with each other;
3. one ``Rule``, which turns the updates into one;
4. at most one ``ServerOptimiser``, which adjusts that merged update.

Most steps never touch a tensor. They read the lengths, distances and angles in ``Updates``, and
return weights. ``rules/caf.py`` is a short example.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.geometry import cosine_matrix
from fedrobust.aggregation.spaces import space_of
from fedrobust.aggregation.spaces.flat import Array as Array, FlatSpace
from fedrobust.lora.state_dicts import Tensors
from fedrobust.lora.vector import AxisMap, Vector


@dataclass(frozen=True, eq=False)
class Updates:
    """One round's admitted updates, after any earlier steps of the chain.

    Each update is kept as a weighted sum of what the members sent. So a step that mixes or clips
    costs one small matrix product, and touches no tensor.
    """

    f: int
    """How many of the updates may be hostile."""
    ids: Sequence[str]
    """The sender of each update. A filter may join several members' updates into one, which is
    called a place, and its id has one name on each line. Once a mixer has changed the number of
    updates, the ids are positions."""
    rng: np.random.Generator
    """The only randomness that a rule may use."""
    state: dict[str, Tensor]
    """This step's history. What the step leaves here is stored and handed back next round."""

    _space: FlatSpace = field(repr=False)
    """What the members sent and, last, any anchor."""
    _mixture: Array = field(repr=False)
    """One row for each update, with its weights over the models in ``_space``."""
    _anchor: Array = field(repr=False)
    """The row of weights that gives the anchor."""
    _reasons: dict[str, str] = field(default_factory=dict, repr=False)
    """What :meth:`explain` was told, by member."""

    spare: int = 0
    """For a filter: how many updates it may remove, so that at least ``2f + 1`` are left and the
    rule still has enough."""
    own: str | None = None
    """In gossip, the name of the peer that is merging."""
    notes: Mapping[str, Tensors] | None = field(default=None, repr=False)
    """What a ``train.method`` has sent beside each update, by member. A member can lie in these.
    None if there is no such method, or no server."""
    comparable: Callable[[], Array] | None = field(default=None, repr=False)
    """For a filter: returns True for each update that the rule expects to be like the others."""

    @property
    def n(self) -> int:
        """The number of updates."""
        return len(self._mixture)

    @cached_property
    def gram(self) -> Array:
        """The ``n × n`` inner products, in float64."""
        return self._mixture @ self._space.gram() @ self._mixture.T

    @cached_property
    def norms(self) -> Array:
        """The length of each update."""
        if self._is_unmixed:
            return self._space.norms()  # which may avoid building the Gram matrix
        return np.sqrt(self.gram.diagonal().clip(0))

    @cached_property
    def squared_distances(self) -> Array:
        """The ``n × n`` squared distances."""
        squares = self.gram.diagonal()
        return (squares[:, None] + squares - (self.gram + self.gram.T)).clip(0)

    @cached_property
    def cosines(self) -> Array:
        """The ``n × n`` cosine similarities. A zero update has cosine 0 with everything."""
        return cosine_matrix(self.gram)

    def distances_to(self, weights: Array) -> Array:
        """How far each update lies from the point ``Σ weightᵢ · updateᵢ``."""
        dots = self.gram @ weights
        return np.sqrt((self.gram.diagonal() - 2 * dots + weights @ dots).clip(0))

    def uniform(self, chosen: Sequence[int] | Array | None = None) -> Array:
        """The weights that average all updates, or those ``chosen`` by index or by a mask."""
        weights = np.zeros(self.n)
        if chosen is None:
            weights[:] = 1
        else:
            weights[np.asarray(chosen)] = 1
        return weights / weights.sum()

    def explain(self, chosen: Array, reason: str) -> None:
        """Give the ``reason`` to report if an update that is true in ``chosen`` loses weight."""
        for index in np.flatnonzero(chosen).tolist():
            for member in self.senders(index):
                self._reasons[member] = reason

    def senders(self, index: int) -> list[str]:
        """The member who sent an update, or all the members who share its place."""
        return self.ids[index].split("\n")

    def pair(self, i: int, j: int) -> str:
        """A key in ``state`` for two updates, which is the same in either order."""
        return "\n".join(sorted((self.ids[i], self.ids[j])))

    def coordinates(self) -> Iterator[Tensor]:
        """The updates' coordinates, in chunks of ``n`` rows and any number of columns."""
        return map(self._mix_chunk, self._space.coordinates())

    def mixed(self, matrix: Array) -> Updates:
        """New updates, one for each row of ``matrix``, which holds its weights over these."""
        rows = np.atleast_2d(matrix)
        ids = self.ids if len(rows) == self.n else [str(index) for index in range(len(rows))]
        return replace(self, ids=ids, _mixture=rows @ self._mixture)

    def transformed(self, transform: AxisMap) -> Updates:
        """The updates after a linear map along every axis of every tensor, such as a DCT."""
        models = [model.map_axes(transform) for model in self._space.whole_models()]
        base = self._space.base
        if base is not None:
            base = base.map_axes(transform)
        return replace(self, _space=space_of(models, base))

    def whole(self) -> Updates:
        """The members' whole models, in place of their steps from the round's model."""
        return replace(self, _space=space_of(self._space.whole_models(), None))

    def with_anchor(self) -> Updates:
        """These updates and, last, the one that the rule's ``anchor`` attribute asked for."""
        return replace(self, ids=[*self.ids, ""], _mixture=np.vstack([self._mixture, self._anchor]))

    @cached_property
    def _is_unmixed(self) -> bool:
        return np.array_equal(self._mixture, np.eye(self._mixture.shape[1]))

    def _mix_chunk(self, chunk: Tensor) -> Tensor:
        """Turn a chunk of the space's coordinates into a chunk of these updates' coordinates."""
        if self._is_unmixed:
            return chunk
        return torch.from_numpy(self._mixture).to(chunk) @ chunk


@dataclass(frozen=True, eq=False)
class Coordinatewise:
    """A rule's answer when it merges coordinate by coordinate, which no weighted sum can do."""

    reduce: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Takes an ``n × c`` chunk. Returns the ``c`` merged values and each update's mean share."""
    updates: Updates | None = None
    """The updates to read, if not those that the rule was given."""


class UpdateFilter(ABC):
    """A step that decides how much each member counts. A plain function will do as well."""

    @abstractmethod
    def __call__(self, updates: Updates) -> Array:
        """Return each update's share from 0 to 1, or a matrix whose rows join updates into places.

        The rule is not shown an update with share 0, and its weights for the rest are multiplied
        by their shares. Give reasons to ``updates.explain``, and keep history in ``updates.state``.
        """


class Step:
    """What mixers and rules have in common: a condition on ``n`` and ``f``."""

    def minimum(self, f: int) -> int:
        """The fewest updates with which this step tolerates ``f`` hostile ones."""
        return 2 * f + 1

    def check(self, n: int, f: int) -> str | None:
        """Say why this step cannot serve ``n`` and ``f``, or return None if it can."""
        if n >= self.minimum(f):
            return None
        return f"needs at least {self.minimum(f)} updates"


class Mixer(Step, ABC):
    """A step before the rule, such as clipping or nearest-neighbour mixing."""

    def outputs(self, n: int) -> int:
        """How many updates leave this step when ``n`` enter."""
        return n

    @abstractmethod
    def __call__(self, updates: Updates) -> Array:
        """Return a matrix with a row of ``n`` weights for each update that leaves."""


class Rule(Step, ABC):
    """The step that turns ``n`` updates into one. A plain function will do as well."""

    anchor: ClassVar[Literal["previous", "reference"] | None] = None
    """A further update that the rule needs: last round's merged update, or a trusted one. The rule
    reads it through :meth:`Updates.with_anchor`."""
    takes_longer_steps: ClassVar[bool] = False
    """Whether the server step defaults to more than 1 where members' tasks differ."""

    def comparable(self, updates: Updates) -> Array:
        """Return True for each update that this rule expects to be like the others.

        The ``coalitions`` filter examines only those updates.
        """
        return np.ones(updates.n, dtype=bool)

    @abstractmethod
    def __call__(self, updates: Updates) -> Array | Updates | Coordinatewise:
        """Return ``n`` weights, a single mixed update, or a function of the coordinates."""


class SelfCentred(Rule):
    """A rule for gossip: a peer starts at its own update, and moves towards its neighbours'.

    The peer passes its own update as the reference, so the update nearest to that is its own.
    """

    anchor = "reference"

    @abstractmethod
    def pulls(self, distances: Array, own_length: float, f: int) -> Array:
        """Return the fraction of the way that the peer moves towards each update.

        ``distances`` are measured from the peer's own update, so one of them is 0.
        """

    def __call__(self, updates: Updates) -> Array:
        own_index = int(updates.with_anchor().squared_distances[-1, :-1].argmin())
        distances = updates.squared_distances[own_index] ** 0.5
        pulls = self.pulls(distances, float(updates.norms[own_index]), updates.f)
        return pulls + (1 - pulls.sum()) * updates.uniform([own_index])


class ServerOptimiser(ABC):
    """A step after the rule, which treats the merged update as a negative gradient."""

    @abstractmethod
    def __call__(self, step: Vector, state: dict[str, Tensor]) -> Vector:
        """Return the step to take in place of ``step``. History goes in ``state``."""
