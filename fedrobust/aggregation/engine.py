"""Run a chain over admitted updates: filters, mixers, the rule and the server's step."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.shares import Shares, checked
from fedrobust.aggregation.spaces import space_of
from fedrobust.aggregation.spaces.flat import Array, FlatSpace
from fedrobust.aggregation.steps import Coordinatewise, Updates
from fedrobust.errors import InputError
from fedrobust.lora.state_dicts import Tensors
from fedrobust.lora.truncation import Shape, balanced, truncate_product
from fedrobust.lora.vector import Vector, under

ServerStep = float | Callable[[Updates], float]
"""What multiplies the rule's merged update, or a function of the updates that gives it."""

FILTER_STATE = "filter "
"""Begins the keys of filters' state, so that a filter may have a rule's name."""

_RUNNING = re.compile(r"(running|moving|rms)[_.](mean|var|std)|batch_stats|_variance\b")
"""A normalisation's running statistics, as PyTorch, Keras and Flax name them. They are measured and
not learnt, so the server's optimiser leaves them as the rule merged them."""


@dataclass(frozen=True, eq=False)
class Context:
    """Everything but the updates that a merge depends on."""

    f: int
    state: Tensors
    seed: int
    excluded: Mapping[str, str]
    """Members whose updates get no weight, each with the reason."""
    server_step: ServerStep
    own: str | None


@dataclass(frozen=True, eq=False)
class Merge:
    """What a chain made of a round's updates."""

    model: Vector
    weights: Array
    state: dict[str, Tensor]
    reasons: dict[str, str]
    """For each member with under an even share, the step that took most of it, and why."""
    set_aside: dict[str, str]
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
    """A space that holds the members' ``models`` and, last, any anchor that the rule needs."""
    (name, rule), anchor = chain.last, None
    if chain.needs_reference and (anchor := reference) is None:
        raise InputError(
            f"{name} needs an update trained on data that the coordinator trusts. Pass reference= "
            "to aggregate() or reference_fn= to RobustStrategy, or choose another rule."
        )
    if rule.anchor == "previous" and (anchor := Vector.unpack(state, f"{name}/previous")):
        anchor = anchor if base is None else base + anchor
    if anchor is None:
        return space_of(models, base, rank, device)
    if rank is None and base is None:  # an anchor's larger rank must not carry over
        rank = max((p.rank for v in models for p in v.products.values()), default=None)
    return space_of([*models, anchor], base, rank, device)


def run_chain(chain: Chain, members: Sequence[str], space: FlatSpace, context: Context) -> Merge:
    """A pure function. However often it runs on one ``space``, the Gram matrix is built once."""
    (name, rule), n, base = chain.last, len(members), space.base
    states: dict[str, dict[str, Tensor]] = {}

    def state_of(step: str) -> dict[str, Tensor]:
        return states.setdefault(step, under(context.state, f"{step}/"))

    rows = np.eye(n + 1, len(space.models))  # with no anchor, the last row is the zero update
    rng = seeds.generator(context.seed, "rule")
    updates = Updates(context.f, list(members), rng, state_of(name), space, rows[:n], rows[n])
    shares = Shares(chain, replace(updates, own=context.own))
    shares.apply("", np.array([m not in context.excluded for m in members]), context.excluded)
    for filter_name, update_filter in chain.filters.items():
        own = seeds.generator(context.seed, "filter", filter_name)
        shares.run(filter_name, update_filter, state=state_of(FILTER_STATE + filter_name), rng=own)
    updates = shares.updates
    step = context.server_step
    step = step(updates) if callable(step) else step
    for mixer_name, mixer in chain.mixers:
        why: dict[str, str] = {}
        matrix = mixer(replace(updates, state=state_of(mixer_name), _reasons=why))
        updates = updates.mixed(checked(mixer_name, matrix, (mixer.outputs(updates.n), updates.n)))
        shares.note(mixer_name, shares.weighed(updates._mixture.mean(axis=0)), why)
    model, weights = _close(name, updates, rule(updates), shares, step)
    shares.note(name, weights, updates._reasons)

    if rule.anchor == "previous":
        updates.state.update((_step(model, base) * (1 / step)).pack("previous"))
    if chain.optimiser:
        optimiser_name, optimiser = chain.optimiser
        moved = optimiser(_step(model, base), state_of(optimiser_name))
        moved = fit(moved if base is None else base + moved, like=model)
        measured = {k: t for k, t in model.dense.items() if _is_running(k, t, moved.dense[k])}
        model = Vector({**moved.dense, **measured}, moved.products)
    if step > 1:
        model = Vector(model.dense, {key: balanced(own) for key, own in model.products.items()})
    state = {f"{owner}/{key}": value for owner, own in states.items() for key, value in own.items()}
    return Merge(model, weights[:n], state, shares.reasons(), shares.set_aside, step)


def fit(vector: Vector, like: Vector) -> Vector:
    """The nearest adapter to ``vector`` that has the ranks of ``like``."""
    products = {
        key: truncate_product(vector.products[key], Shape(product.rank, product.a))
        for key, product in like.products.items()
    }
    return Vector(vector.dense, products)


def _close(
    name: str, updates: Updates, answer: object, shares: Shares, step: float
) -> tuple[Vector, Array]:
    """The merged model, and the weight of each vector in the space."""
    if isinstance(answer, Coordinatewise):  # it has no weights to multiply, so its input shrinks
        read = answer.updates or updates
        return _reduce(answer, replace(read, _mixture=read._mixture * shares.factors), step)
    if not isinstance(answer, Updates):
        answer = updates.mixed(checked(name, answer, (updates.n,)))
    weights = shares.weighed(checked(name, answer._mixture, (1, len(updates._space.models)))[0])
    return updates._space.combine(step * weights), weights


def _reduce(answer: Coordinatewise, updates: Updates, step: float) -> tuple[Vector, Array]:
    shares, seen = np.zeros(updates.n), 0

    def reducer(chunk: Tensor) -> Tensor:
        nonlocal shares, seen
        values, own = answer.reduce(updates._mix_chunk(chunk))
        shares, seen = shares + own.cpu().numpy() * len(values), seen + len(values)
        return values if step == 1 else step * values

    model = updates._space.reduce(reducer)
    return model, shares / max(seen, 1) @ updates._mixture


def _is_running(key: str, merged: Tensor, moved: Tensor) -> bool:
    """A list of arrays has no names. There, what may be a variance must not turn negative."""
    if not key.isdigit():
        return bool(_RUNNING.search(key))
    return merged.ndim == 1 and bool((merged > 0).all() and (moved < 0).any())


def _step(model: Vector, base: Vector | None) -> Vector:
    return model if base is None else model - base
