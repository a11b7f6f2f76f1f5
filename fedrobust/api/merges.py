"""``fedrobust.aggregate``: one robust merge, from Python."""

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
        state_dicts: One model for each member: a PEFT state dict, or any dict, list or single one
            of tensors or arrays.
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
            its own product. Without it, their stacked factors are merged as they are, and that is
            refused unless it comes to the same within 1%.

    Raises:
        InputError: An argument is wrong, or too few updates are left for the rule.
    """
    if isinstance(state_dicts, Mapping):
        raise InputError("Pass a list of the members' models. Their names go in ids=.")
    models, steps = list(state_dicts), chain.rule(rule)
    members = list(range(len(models)) if ids is None else ids)
    if not models:
        raise InputError("There is nothing to merge. Pass at least one update.")
    if len(members) != len(models) or len(set(map(str, members))) != len(members):
        raise InputError(f"ids must give {len(models)} different names, one for each update.")
    if rank is not None and rank not in range(1, MAX_RANK + 1):
        raise InputError(f"rank is {quote(rank)}. It must be from 1 to {MAX_RANK}.")
    check_expert_count(experts)
    shared_scale, own_scales = _scales(scales, len(models))

    parsed, unreadable = {}, {}
    for member, model in zip(members, models, strict=True):
        try:
            parsed[member] = unstack_all(to_tensors(model), experts)
        except RefusedError as refusal:
            unreadable[member] = str(refusal)
    if not parsed:
        raise TooFewError(f"No update can be read.{list_refusals(unreadable)}")
    start = _own("base", base, experts)
    parsed = _as_floats(parsed)
    layout = Layout.expected(list(parsed.values()), start, flat=steps.flat)
    trusted = _own("reference", reference, experts)
    pipeline = RoundPipeline(
        steps,
        layout,
        start,
        shared_scale,
        state or {},
        members,
        collected=True,
        reference=trusted,
        rank=rank,
    )
    pipeline.rejected |= unreadable
    for member, scale in zip(members, own_scales, strict=True):
        if member in parsed:
            pipeline.admit(member, parsed[member], scale)
    if not pipeline.admitted:
        raise TooFewError(f"No update can be merged.{list_refusals(pipeline.rejected)}")
    try:
        result = pipeline.merge(seed)
    except TooFewError as error:
        raise TooFewError(f"{error}{list_refusals(pipeline.rejected)}") from None
    if stacked_pairs(result.merged) and (rank or not {None, 1.0}.issuperset(own_scales)):
        raise InputError(f"rank= and scales= cannot be applied: {UNKNOWN_COUNT}.")
    try:
        merged = pipeline.state_dict(result, parsed)
    except RefusedError as refusal:
        raise InputError(f"The updates cannot be merged rightly: {refusal}.") from None
    like = models[members.index(pipeline.heard[0])]
    return replace(result, merged=from_tensors(merged, like))


def list_refusals(rejected: Mapping[Any, str]) -> str:
    return "".join(f"\nRefused {quote(who)}: {why}." for who, why in list(rejected.items())[:10])


def _as_floats(models: dict[Any, Tensors]) -> dict[Any, Tensors]:
    """Whole numbers are counters beside a model's weights. On their own, they are the weights."""
    whole = [m for m in models.values() if all(t.dtype in COUNTER_DTYPES for t in m.values())]
    if 2 * len(whole) <= len(models):
        return models
    return {
        member: {key: t if t.is_complex() else t.double() for key, t in model.items()}
        for member, model in models.items()
    }


def _scales(scales: Any, count: int) -> tuple[float, list[float | None]]:
    shared, own = (scales, None) if isinstance(scales, Real) else (1.0, scales)
    given = [shared] if own is None else list(own)
    if (own is not None and len(given) != count) or not all(
        isinstance(scale, Real) and 0 < float(scale) < math.inf for scale in given
    ):
        raise InputError(f"scales must be one positive number, or {count}: one for each update.")
    return float(shared), [None] * count if own is None else [float(scale) for scale in given]


def _own(what: str, model: object, experts: int | None) -> Tensors | None:
    try:
        return None if model is None else unstack_all(to_tensors(model), experts)
    except RefusedError as refusal:
        raise InputError(f"The {what} cannot be used: {refusal}.") from None
