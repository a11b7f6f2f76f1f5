"""Run a chain on admitted updates: filters, mixers, the rule, and then the server optimiser.

``space_for`` puts the updates in a space, and ``run_chain`` merges them there. The two are separate
so that a caller can merge the same updates several times and measure their distances only once.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.shares import Shares, checked_weights
from fedrobust.aggregation.spaces import space_of
from fedrobust.aggregation.spaces.flat import Array, FlatSpace
from fedrobust.aggregation.steps import Coordinatewise, ServerOptimiser, Updates
from fedrobust.errors import InputError
from fedrobust.lora.state_dicts import Tensors
from fedrobust.lora.truncation import Shape, balance_factors, truncate_product
from fedrobust.lora.vector import Vector, with_prefix_removed

ServerStep = float | Callable[[Updates], float]
"""The server's learning rate, which multiplies the merged update, or a function that chooses it."""

FILTER_STATE = "filter "
"""The prefix of the keys of filters' state, so that a filter may have the same name as a rule."""

_SPREAD_REASON = "others got more weight, so that no update stands out in the sum"

_RUNNING_STATISTIC = re.compile(r"(running|moving|rms)[_.](mean|var|std)|batch_stats|_variance\b")
"""A normalisation layer's running statistics, as PyTorch, Keras and Flax name them."""


@dataclass(frozen=True, eq=False)
class Context:
    """Everything that a merge depends on, apart from the chain and the updates."""

    f: int
    """How many of the updates may be hostile."""
    state: Tensors
    """The ``state`` of the previous :class:`Merge`."""
    seed: int
    excluded: Mapping[str, str]
    """Members whose updates get no weight, each with the reason."""
    server_step: ServerStep
    own_peer: str | None
    """In gossip, the name of the peer that is merging."""
    remainder: Vector | None = None
    """What rounding left out of the base. See ``rounding.py``."""
    notes: Mapping[str, Tensors] | None = None


@dataclass(frozen=True, eq=False)
class Merge:
    """The result of running a chain on one round's updates."""

    model: Vector
    weights: Array
    """The weight of each member's update."""
    state: dict[str, Tensor]
    """The history of every step, under keys that start with ``<step name>/``."""
    reasons: dict[str, str]
    """For each member with under an even share, the step that took most of it, and why."""
    set_aside: dict[str, str]
    """The reasons for those members who were excluded, or to whom a filter left no share."""
    server_step: float


def space_for(
    chain: Chain,
    models: Sequence[Vector],
    base: Vector | None,
    state: Tensors,
    reference: Vector | None,
    rank: int | None,
    device: torch.device | None,
) -> FlatSpace:
    """Build a space that holds the members' ``models`` and, last, the rule's anchor if it has one.

    ``rank`` is the rank of the merged adapter, and ``device`` is where large products are computed.
    """
    anchor = _anchor(chain, base, state, reference)
    if anchor is None:
        return space_of(models, base, rank, device)
    if rank is None and base is None:
        # The merge would take the largest rank in the space. That must not be the anchor's.
        ranks = (product.rank for model in models for product in model.products.values())
        rank = max(ranks, default=None)
    return space_of([*models, anchor], base, rank, device)


def run_chain(chain: Chain, members: Sequence[str], space: FlatSpace, context: Context) -> Merge:
    """Merge the updates in ``space``, which ``members`` sent.

    This is a pure function. However often it runs on one space, the Gram matrix is built once.
    """
    rule_name, rule = chain.named_rule
    states = _StepStates(context.state)

    shares = Shares(chain, _initial_updates(members, space, context, states.of(rule_name)))
    shares.exclude(context.excluded)
    for name, update_filter in chain.filters.items():
        rng = seeds.generator(context.seed, "filter", name)
        shares.run_filter(name, update_filter, states.of(FILTER_STATE + name), rng)
    updates = shares.updates

    server_step = context.server_step
    if callable(server_step):
        server_step = server_step(updates)

    for name, mixer in chain.mixers:
        reasons: dict[str, str] = {}
        matrix = mixer(replace(updates, state=states.of(name), _reasons=reasons))
        matrix = checked_weights(name, matrix, (mixer.outputs(updates.n), updates.n))
        updates = updates.mixed(matrix)
        shares.record_mean(name, updates, reasons)

    model, weights = _build_model(rule_name, rule(updates), updates, shares, server_step)
    if rule.anchor == "previous":
        merged_update = _update_from(space.base, model) * (1 / server_step)
        updates.state.update(merged_update.pack("previous"))

    if chain.optimiser:
        name, optimiser = chain.optimiser
        model = _run_optimiser(optimiser, model, space.base, states.of(name))
    if context.remainder:
        model = truncate_like(model + context.remainder, like=model)
    if server_step > 1:  # see ``balance_factors`` for why a longer step needs this
        products = {key: balance_factors(product) for key, product in model.products.items()}
        model = Vector(model.dense, products)

    return Merge(
        model=model,
        weights=weights[: len(members)],
        state=states.packed(),
        reasons=shares.reasons(),
        set_aside=shares.set_aside,
        server_step=server_step,
    )


def truncate_like(vector: Vector, like: Vector) -> Vector:
    """Truncate ``vector`` to the nearest adapter that has the ranks of ``like``."""
    products = {
        key: truncate_product(vector.products[key], Shape(product.rank, product.a))
        for key, product in like.products.items()
    }
    return Vector(vector.dense, products)


class _StepStates:
    """Gives each step its part of the stored state, and gathers the parts afterwards."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored
        self._by_step: dict[str, dict[str, Tensor]] = {}

    def of(self, step: str) -> dict[str, Tensor]:
        """The state of one step, which that step may change."""
        if step not in self._by_step:
            self._by_step[step] = with_prefix_removed(self._stored, f"{step}/")
        return self._by_step[step]

    def packed(self) -> dict[str, Tensor]:
        return {
            f"{step}/{key}": value
            for step, state in self._by_step.items()
            for key, value in state.items()
        }


def _anchor(
    chain: Chain, base: Vector | None, state: Tensors, reference: Vector | None
) -> Vector | None:
    """The further model that the rule asks for. None if it asks for none, or has no history yet."""
    name, rule = chain.named_rule
    if chain.needs_reference:
        if reference is None:
            raise InputError(
                f"{name} needs an update trained on data that the coordinator trusts. Pass "
                "reference= to aggregate() or reference_fn= to RobustStrategy, or choose another "
                "rule."
            )
        return reference
    if rule.anchor == "previous":
        previous_update = Vector.unpack(state, f"{name}/previous")
        if previous_update is not None:
            return previous_update if base is None else base + previous_update
    return None


def _initial_updates(
    members: Sequence[str], space: FlatSpace, context: Context, rule_state: dict[str, Tensor]
) -> Updates:
    """The updates as the members sent them, before any step has mixed them."""
    n = len(members)
    rows = np.eye(n + 1, len(space.models))  # with no anchor, the last row is the zero update
    return Updates(
        f=context.f,
        ids=list(members),
        rng=seeds.generator(context.seed, "rule"),
        state=rule_state,
        own=context.own_peer,
        notes=context.notes,
        _space=space,
        _mixture=rows[:n],
        _anchor=rows[n],
    )


def _build_model(
    rule_name: str, answer: object, updates: Updates, shares: Shares, server_step: float
) -> tuple[Vector, Array]:
    """Turn a rule's answer into the merged model, and the weight of each model in the space."""
    if isinstance(answer, Coordinatewise):
        # Such a rule has no weights for the filters' shares to multiply, so its input is scaled.
        inputs = answer.updates or updates
        scaled = replace(inputs, _mixture=inputs._mixture * shares.factors)
        model, weights = _reduce_coordinates(answer, scaled, server_step)
        shares.record(rule_name, weights, updates._reasons)
        return model, weights

    if isinstance(answer, Updates):
        merged = answer
    else:
        merged = updates.mixed(checked_weights(rule_name, answer, (updates.n,)))
    space = updates._space
    weights = checked_weights(rule_name, merged._mixture, (1, len(space.models)))[0]
    weights = shares.reweight(weights)
    shares.record(rule_name, weights, updates._reasons)
    weights = space.spread(weights, may_count=shares.factors > 0)
    shares.record("hiding", weights, dict.fromkeys(updates.ids, _SPREAD_REASON))
    return space.combine(server_step * weights), weights


def _reduce_coordinates(
    answer: Coordinatewise, updates: Updates, server_step: float
) -> tuple[Vector, Array]:
    """Merge chunk by chunk. An update's weight is its mean share of all the coordinates."""
    share_totals = np.zeros(updates.n)
    coordinate_count = 0

    def reduce_chunk(chunk: Tensor) -> Tensor:
        nonlocal share_totals, coordinate_count
        values, chunk_shares = answer.reduce(updates._mix_chunk(chunk))
        share_totals = share_totals + chunk_shares.cpu().numpy() * len(values)
        coordinate_count += len(values)
        return values if server_step == 1 else server_step * values

    model = updates._space.reduce(reduce_chunk)
    mean_shares = share_totals / max(coordinate_count, 1)
    return model, mean_shares @ updates._mixture


def _run_optimiser(
    optimiser: ServerOptimiser, merged: Vector, base: Vector | None, state: dict[str, Tensor]
) -> Vector:
    """Replace the rule's step from ``base`` to ``merged`` with the optimiser's step.

    Running statistics are measured and not learnt, so they stay as the rule merged them.
    """
    step = optimiser(_update_from(base, merged), state)
    optimised = truncate_like(step if base is None else base + step, like=merged)
    statistics = {
        key: tensor
        for key, tensor in merged.dense.items()
        if _is_running_statistic(key, tensor, optimised.dense[key])
    }
    return Vector({**optimised.dense, **statistics}, optimised.products)


def _is_running_statistic(key: str, merged: Tensor, optimised: Tensor) -> bool:
    if not key.isdigit():
        return bool(_RUNNING_STATISTIC.search(key))
    # A list of arrays has positions for keys, so names do not help. A positive vector may be a
    # variance, and counts as one if the optimiser would turn it negative.
    return merged.ndim == 1 and bool((merged > 0).all() and (optimised < 0).any())


def _update_from(base: Vector | None, model: Vector) -> Vector:
    return model if base is None else model - base
