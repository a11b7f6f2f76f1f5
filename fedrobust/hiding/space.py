"""``HiddenSpace``: the space in which a rule judges hidden updates, by their sketches.

It has a Gram matrix and one weighted sum, and no coordinates. So every step that reads only lengths
and angles runs in it unchanged. ``require_hideable`` refuses the others before a run begins.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.chain import Chain, rule
from fedrobust.aggregation.engine import Context, run_chain
from fedrobust.aggregation.spaces.flat import Array, FlatSpace, Reducer
from fedrobust.errors import InputError, TooFewError
from fedrobust.hiding.second_server import MAX_MEMBERS, MAX_WEIGHT_RATIO, MIN_MEMBERS, crowd_size
from fedrobust.lora.vector import Vector


class _UnreadableError(InputError):
    """A step has asked for more of the updates than their Gram matrix."""


class HiddenSpace(FlatSpace):
    """Updates of which only sketches are known.

    Args:
        sketches: One row for each update, with about its length and its angles.
        lengths: The length that each member has committed to.
        crowd: How many updates must weigh about the same in a sum.
        merge: Opens the sum with these weights, and returns ``base`` plus that sum.
    """

    def __init__(
        self,
        sketches: Array,
        lengths: Array,
        base: Vector,
        crowd: int,
        merge: Callable[[Array], Vector],
    ) -> None:
        super().__init__([Vector({"sketch": torch.from_numpy(row)}) for row in sketches], base)
        self._sketches = sketches
        self._lengths = lengths
        self._crowd = crowd
        self._merge = merge

    def gram(self) -> Array:
        return self._sketches @ self._sketches.T

    def norms(self) -> Array:
        return np.linalg.norm(self._sketches, axis=1)

    def combine(self, weights: Array) -> Vector:
        return self._merge(weights)

    def spread(self, weights: Array, may_count: Array) -> Array:
        """Raise the fewest weights that make the sum hide each update, and keep the step's size.

        An update's *pull* is its weight times its length. The second server opens a sum only if a
        crowd of updates have at least half of the strongest pull. Most rules' weights do that as
        they are. Otherwise the crowd is filled with the updates that the rule trusts most,
        from those that ``may_count``: no filter has set them aside.
        """
        pulls = np.abs(weights) * self._lengths
        floor = pulls.max() / MAX_WEIGHT_RATIO
        missing = self._crowd - int((pulls >= floor).sum())
        if missing <= 0:
            return weights

        distances = np.linalg.norm(self._sketches - weights @ self._sketches, axis=1)
        candidates = np.flatnonzero((pulls < floor) & (self._lengths > 0) & may_count).tolist()
        if len(candidates) < missing:
            raise TooFewError(f"Too few updates are left to hide each among {self._crowd}.")
        candidates.sort(key=lambda index: (-weights[index], distances[index]))
        raised = candidates[:missing]

        spread = weights.copy()
        spread[raised] = floor / self._lengths[raised]
        return spread * pulls.sum() / (np.abs(spread) @ self._lengths)

    def whole_models(self) -> Sequence[Vector]:
        _refuse_to_read()

    def coordinates(self) -> Iterator[Tensor]:
        _refuse_to_read()

    def reduce(self, reducer: Reducer) -> Vector:
        _refuse_to_read()


def _refuse_to_read() -> NoReturn:
    raise _UnreadableError("Under privacy.hide_updates, a rule cannot read updates' coordinates.")


def can_hide(n: int, f: int) -> bool:
    """Whether ``n`` members make a crowd without ``f`` attackers, who must else be given weight."""
    return n - f >= crowd_size(n)


def require_hideable(chain: Chain, n: int) -> None:
    """Raise ``InputError`` unless ``chain`` can merge the hidden updates of ``n`` members."""
    if not MIN_MEMBERS <= n <= MAX_MEMBERS:
        raise InputError(
            f"privacy.hide_updates hides each member among others, so it needs {MIN_MEMBERS} to "
            f"{MAX_MEMBERS:,} members, and there are {n:,}."
        )
    if not can_hide(n, chain.tolerated(n)):
        raise InputError(
            f"privacy.hide_updates hides each update among {crowd_size(n)}, so {n} members cannot "
            f"leave {chain.tolerated(n)} out. Add members, or lower defence.f."
        )
    parts = {str(chain): replace(chain, filters={}, optimiser=None)}
    for name, update_filter in chain.filters.items():
        parts[f"The filter {name}"] = rule("mean", filters={name: update_filter})
    for name, part in parts.items():
        if part.last_rule.anchor or not _reads_only_gram(part, n, chain.tolerated(n)):
            raise InputError(
                f"{name} needs more than the updates' lengths and angles, and "
                "privacy.hide_updates hides the rest. Choose another, or leave that key out."
            )


def _reads_only_gram(chain: Chain, n: int, f: int) -> bool:
    """Try the chain on made-up sketches, which is the only way to tell for a plug-in."""
    sketches = np.random.default_rng(0).normal(size=(n, 64))
    space = HiddenSpace(sketches, np.ones(n), Vector({}), crowd=0, merge=lambda _: Vector({}))
    context = Context(f, state={}, seed=0, excluded={}, server_step=1.0, own_peer=None)
    try:
        run_chain(chain, [str(index) for index in range(n)], space, context)
    except _UnreadableError:
        return False
    return True
