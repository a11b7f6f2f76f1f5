"""Track how much each member counts during a merge, and which step took its weight.

A member's share starts at 1. An exclusion sets it to 0, and a filter may multiply it by any number
from 0 to 1. The rule's weights are then multiplied by the shares. ``engine.py`` also records the
weights after every step, so that each member with under an even weight gets a reason.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
from torch import Tensor

from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.steps import Array, Updates
from fedrobust.errors import InputError

_ROUND_OFF = 1e-6
"""A weight within this fraction of the even weight counts as even."""


@dataclass(frozen=True)
class _StepRecord:
    name: str
    weights: Array
    """Each member's weight after this step."""
    reasons: Mapping[str, str]
    """The reasons that the step gave, by member."""


class Shares:
    """The members' shares in one merge, and the updates that are left for the next step.

    An update with share 0 is hidden from later steps. That does not prove its sender hostile, so
    ``f`` stays as it is. If hiding the update would break the rule's condition on ``n`` and ``f``,
    the rule still sees it, and the weight that the rule gives it is dropped afterwards.
    """

    def __init__(self, chain: Chain, updates: Updates) -> None:
        self.updates = updates
        """The updates that the next step is shown."""
        self.factors = np.ones(updates._mixture.shape[1])
        """The share of each model in the space: the members', then any anchor's."""
        self.set_aside: dict[str, str] = {}
        """The reason for each member whose share is 0."""
        self._chain = chain
        self._members = updates.ids
        self._records: list[_StepRecord] = []

    def exclude(self, reasons: Mapping[str, str]) -> None:
        """Give a share of 0 to the members named in ``reasons``. Call this before any filter."""
        is_included = np.array([member not in reasons for member in self._members])
        self._multiply("", is_included, reasons)

    def run_filter(
        self,
        name: str,
        update_filter: Callable[[Updates], object],
        state: dict[str, Tensor],
        rng: np.random.Generator,
    ) -> None:
        """Run one filter with its own ``state`` and ``rng``, and apply its answer."""
        updates = self.updates
        n, f = updates.n, updates.f
        _, rule = self._chain.named_rule
        # The rule answers from a copy of its state, so a filter's question does not change it.
        comparable = partial(rule.comparable, replace(updates, state=dict(updates.state)))
        spare = n - self._chain.min_updates(f, 2 * f + 1, n)
        reasons: dict[str, str] = {}
        answer = update_filter(
            replace(
                updates, state=state, rng=rng, spare=spare, comparable=comparable, _reasons=reasons
            )
        )

        if isinstance(answer, np.ndarray) and answer.ndim == 2:  # its rows join updates into places
            places = _checked_shares(name, answer, (len(answer), n))
            self._chain.require(len(places), f)
            self._regroup(places)
            shares = np.ones(len(places))
        else:
            shares = _checked_shares(name, answer, (n,))
        self._multiply(name, shares, reasons)

    def reweight(self, weights: Array) -> Array:
        """Multiply ``weights`` by the shares, and spread what they lose over the other members.

        No weight grows by more than it would among even weights, since that could undo a clipping.
        """
        scaled = weights * self.factors
        if scaled.sum() <= 0 or np.array_equal(scaled, weights):
            return scaled
        fraction_kept = scaled.sum() / weights.sum()
        fraction_kept_if_even = (self.updates._mixture @ self.factors).mean()
        return scaled / max(fraction_kept_if_even, fraction_kept)

    def record(self, step: str, weights: Array, reasons: Mapping[str, str]) -> None:
        """Record the members' weights after a step, and the reasons that the step gave."""
        self._records.append(_StepRecord(step, weights[: len(self._members)], reasons))

    def record_mean(self, step: str, updates: Updates, reasons: Mapping[str, str]) -> None:
        """Record a step before the rule, by the members' weights in the mean of its ``updates``."""
        self.record(step, self.reweight(updates._mixture.mean(axis=0)), reasons)

    def reasons(self) -> dict[str, str]:
        """For each member with under an even weight, the step that took most of it, and why."""
        even = 1 / len(self._members)
        history = [record.weights for record in self._records]
        taken = -np.diff(history, axis=0, prepend=even)  # one row a step, one column a member
        reasons = {}
        for index in np.flatnonzero(history[-1] < even * (1 - _ROUND_OFF)).tolist():
            member = self._members[index]
            record = self._records[int(taken[:, index].argmax())]
            reasons[member] = _describe(record.name, record.reasons.get(member))
        return reasons | self.set_aside

    def _multiply(self, step: str, shares: Array, reasons: Mapping[str, str]) -> None:
        """Multiply the share of the members behind each shown update by its entry in ``shares``."""
        for index in np.flatnonzero(shares < 1).tolist():
            is_sender = self.updates._mixture[index] > 0
            self.factors[is_sender] *= shares[index]
        for member in compress(self._members, self.factors == 0):
            self.set_aside.setdefault(member, _describe(step, reasons.get(member)))
        self._hide_unweighted()
        self.record_mean(step, self.updates, reasons)

    def _hide_unweighted(self) -> None:
        """Hide the updates with share 0 from later steps, as far as the chain can spare them."""
        unweighted = np.flatnonzero(self.updates._mixture @ self.factors == 0).tolist()
        if unweighted:
            n, f = self.updates.n, self.updates.f
            spare = n - self._chain.min_updates(f, 1, n)
            self._regroup(np.delete(np.eye(n), unweighted[:spare], axis=0))

    def _regroup(self, places: Array) -> None:
        """Show later steps one update for each row of ``places``, named after all its senders."""
        ids = ["\n".join(compress(self.updates.ids, row)) for row in places]
        self.updates = replace(self.updates.mixed(places), ids=ids)


def checked_weights(step: str, answer: object, shape: Sequence[int]) -> Array:
    """Convert a step's answer to finite numbers of this shape. The step may be a faulty plug-in."""
    try:
        weights = np.asarray(answer, dtype=np.float64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.shape != tuple(shape) or not np.isfinite(weights).all():
        raise InputError(
            f"The step {step!r} must return finite weights of shape {tuple(shape)}. It returned a "
            f"{type(answer).__name__} of shape {weights.shape}, or one with NaN or infinity."
        )
    return weights


def _checked_shares(filter_name: str, answer: object, shape: Sequence[int]) -> Array:
    shares = checked_weights(filter_name, answer, shape)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise InputError(f"The filter {filter_name!r} must return shares from 0 to 1.")
    return shares


def _describe(step: str, reason: str | None) -> str:
    """The reason as a user reads it. An exclusion has no step name to put before it."""
    reason = reason or "this step lowered its weight"
    return f"{step}: {reason}" if step else reason
