"""``fedrobust.aggregate``: one robust merge of models that the caller holds in memory.

This file checks the caller's arguments, converts the models to tensors, runs one ``RoundPipeline``,
and converts the result back. A malformed update is refused and reported in the result. A wrong
argument raises ``InputError``.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from fedrobust.aggregation import chain
from fedrobust.aggregation.admission import COUNTER_DTYPES, MAX_RANK, Layout
from fedrobust.aggregation.containers import from_tensors, to_tensors
from fedrobust.errors import InputError, RefusedError, TooFewError, quote
from fedrobust.federation.pipeline import Result, RoundPipeline
from fedrobust.lora.experts import UNKNOWN_COUNT, check_expert_count, stacked_pairs, unstack_all
from fedrobust.lora.state_dicts import Tensors

_MAX_LISTED_REFUSALS = 10


def aggregate(
    state_dicts: Iterable[Any],
    rule: chain.RuleLike = chain.DEFAULT_RULE,
    *,
    base: Any = None,
    scales: float | Sequence[float] | None = None,
    ids: Sequence[Hashable] | None = None,
    state: Tensors | None = None,
    reference: Any = None,
    rank: int | None = None,
    seed: int = 0,
    experts: int | None = None,
) -> Result:
    """Merge members' models, refusing those that are malformed. The inputs are not changed.

    Args:
        state_dicts: One model for each member: a PEFT state dict, any dict or list of tensors or
            arrays, or a single tensor or array.
        rule: What :func:`fedrobust.rule` takes or returns.
        base: The model that the members started from. Rules judge the steps from it. Zero if None.
        scales: LoRA's ``alpha / r``. One number holds for the members, the base and the result.
            With one for each member, the base and the result are at scale 1.
        ids: The members' names, for ``rejected`` and for rules with history. Positions if None.
        state: Last round's ``result.state``.
        reference: A model trained from ``base`` on trusted data, for ``fltrust``.
        rank: The merged adapter's rank. If None, the base's, or else the largest admitted.
        seed: Seeds rules that draw at random.
        experts: With LoRA on a mixture's experts, how many a layer has. Each is then merged as
            its own product. Without it, their stacked factors are merged as they are, and the merge
            is refused unless it comes within 1% of merging each expert's product.

    Raises:
        InputError: An argument is wrong, or too few updates are left for the rule.
    """
    if isinstance(state_dicts, Mapping):
        raise InputError("Pass a list of the members' models. Their names go in ids=.")
    models = list(state_dicts)
    steps = chain.rule(rule)
    members = _member_ids(ids, len(models))
    if rank is not None and rank not in range(1, MAX_RANK + 1):
        raise InputError(f"rank is {quote(rank)}. It must be from 1 to {MAX_RANK}.")
    check_expert_count(experts)
    shared_scale, member_scales = _parse_scales(scales, len(models))

    updates, unreadable = _read_updates(members, models, experts)
    base_tensors = _read_trusted("base", base, experts)
    layout = Layout.expected(list(updates.values()), base_tensors, flat=steps.flat)
    pipeline = RoundPipeline(
        steps,
        layout,
        base_tensors,
        scale=shared_scale,
        state=state or {},
        members=members,
        collected_by_hand=True,
        reference=_read_trusted("reference", reference, experts),
        rank=rank,
    )
    pipeline.rejected |= unreadable
    for member, scale in zip(members, member_scales, strict=True):
        if member in updates:
            pipeline.admit(member, updates[member], scale)
    if not pipeline.admitted:
        raise TooFewError(f"No update can be merged.{list_refusals(pipeline.rejected)}")

    try:
        result = pipeline.merge(seed)
    except TooFewError as error:
        raise TooFewError(f"{error}{list_refusals(pipeline.rejected)}") from None
    # Experts' factors that are still stacked are plain tensors, which have no rank or scale.
    rescales = any(scale not in (None, 1.0) for scale in member_scales)
    if stacked_pairs(result.merged) and (rank or rescales):
        raise InputError(f"rank= and scales= cannot be applied: {UNKNOWN_COUNT}.")
    try:
        merged = pipeline.state_dict(result, updates)
    except RefusedError as refusal:
        raise InputError(f"The updates cannot be merged rightly: {refusal}.") from None

    first_admitted = models[members.index(pipeline.admitted_members[0])]
    return replace(result, merged=from_tensors(merged, like=first_admitted))


def list_refusals(rejected: Mapping[Any, str]) -> str:
    """The first few refusals, as lines to append to an error message."""
    listed = list(rejected.items())[:_MAX_LISTED_REFUSALS]
    return "".join(f"\nRefused {quote(member)}: {reason}." for member, reason in listed)


def _member_ids(ids: Sequence[Hashable] | None, count: int) -> list[Hashable]:
    """One id for each of ``count`` updates. Rules know members by text, so that must differ too."""
    members: list[Hashable] = list(range(count) if ids is None else ids)
    if count == 0:
        raise InputError("There is nothing to merge. Pass at least one update.")
    if len(members) != count or len(set(map(str, members))) != count:
        raise InputError(f"ids must give {count} different names, one for each update.")
    return members


def _parse_scales(scales: Any, count: int) -> tuple[float, list[float | None]]:
    """The scale of the base and the result, and each member's scale. None means the shared one."""

    def is_valid(scale: object) -> bool:
        return isinstance(scale, Real) and 0 < float(scale) < math.inf

    if scales is None:
        return 1.0, [None] * count
    if isinstance(scales, Real):
        if is_valid(scales):
            return float(scales), [None] * count
    else:
        member_scales = list(scales)
        if len(member_scales) == count and all(map(is_valid, member_scales)):
            return 1.0, [float(scale) for scale in member_scales]
    raise InputError(f"scales must be one positive number, or {count}: one for each update.")


def _read_updates(
    members: Sequence[Hashable], models: Sequence[Any], experts: int | None
) -> tuple[dict[Any, Tensors], dict[Any, str]]:
    """Return the tensors of each readable model, and the reason for each unreadable one."""
    updates, unreadable = {}, {}
    for member, model in zip(members, models, strict=True):
        try:
            updates[member] = unstack_all(to_tensors(model), experts)
        except RefusedError as refusal:
            unreadable[member] = str(refusal)
    if not updates:
        raise TooFewError(f"No update can be read.{list_refusals(unreadable)}")

    # Beside float weights, integers are counters. If most updates hold nothing but integers, such
    # as [1, 2], then those are the weights.
    if 2 * sum(map(_has_only_integers, updates.values())) > len(updates):
        updates = {member: _to_float64(update) for member, update in updates.items()}
    return updates, unreadable


def _has_only_integers(update: Tensors) -> bool:
    return all(tensor.dtype in COUNTER_DTYPES for tensor in update.values())


def _to_float64(update: Tensors) -> Tensors:
    """Complex tensors are left as they are, for admission to refuse."""
    return {
        key: tensor if tensor.is_complex() else tensor.double() for key, tensor in update.items()
    }


def _read_trusted(argument: str, model: object, experts: int | None) -> Tensors | None:
    """Read the base or the reference. A fault in it is the caller's error, not a member's."""
    if model is None:
        return None
    try:
        return unstack_all(to_tensors(model), experts)
    except RefusedError as refusal:
        raise InputError(f"The {argument} cannot be used: {refusal}.") from None
