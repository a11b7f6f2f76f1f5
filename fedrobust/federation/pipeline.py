"""``RoundPipeline``: one merge, from admission through the filters and the rule to the server step.

    pipeline = RoundPipeline.around(rule, model, lora_scale, members=names)
    for name in names:
        pipeline.admit(name, updates[name])     # checks the tensors, and notes any refusal
    result = pipeline.merge(seed)

Every runtime merges through it, and so do replay, rollback and attackers' searches. It does no I/O
and reads no clock. ``rounds.py`` adds review and the ledger's record.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fedrobust.aggregation.admission import Admitted, Layout, Scale
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.engine import Context, ServerStep, run_chain, space_for, truncate_like
from fedrobust.aggregation.spaces.flat import FlatSpace
from fedrobust.errors import InputError, RefusedError
from fedrobust.lora import experts
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.lora.vector import Vector, combination


@dataclass(frozen=True, eq=False)
class Result:
    """A merged model, with the weight that each update got and the reasons."""

    merged: Any = field(repr=False)
    """The new model, in the form that the updates had."""
    weights: list[float]
    """Each update's weight, in the order given. A refused update has 0."""
    rejected: dict[Any, str]
    """The reason for each refusal, by id."""
    state: dict[str, Tensor] = field(repr=False)
    """What the filters and the rule remember. Pass it as ``state=`` in the next round."""
    f: int
    """The ``f`` that the rule ran with, after refusals lowered it."""
    reasons: dict[Any, str] = field(default_factory=dict)
    """For each admitted update with less than an even share, the step that lowered it, by id."""
    set_aside: dict[Any, str] = field(default_factory=dict)
    """The entries of ``reasons`` for updates that a filter or a review left with no share."""
    server_step: float = 1.0
    """The factor by which the merged update was multiplied."""


class _TrainedFrom(NamedTuple):
    """The version that an admitted update started from."""

    staleness: int
    """How many versions older than the base it is."""
    origin: Vector | None
    """That version's model, or None if it is the base."""


@dataclass(frozen=True)
class _CachedSpace:
    """A space, with the objects that it was made from."""

    inputs: Sequence[object]
    space: FlatSpace

    def was_made_from(self, inputs: Sequence[object]) -> bool:
        # The cache keeps its inputs alive, so no other object can have their ids.
        return [id(part) for part in inputs] == [id(part) for part in self.inputs]


@dataclass(eq=False)
class RoundPipeline:
    """Collects members' updates, and merges them. The caller must authenticate the members.

    An invalid update proves its sender faulty. So the rule runs with one less in both ``n`` and
    ``f``, and garbage cannot stall a round. Nothing else lowers ``f``.
    """

    rule: Chain
    layout: Layout
    """The tensors and shapes that an update must have."""
    base: Tensors | None
    """The model that the members trained from, if there is one."""
    scale: float = 1.0
    """LoRA's scale, which multiplies the product of the factors."""
    state: Tensors = field(default_factory=dict)
    """What the filters and the rule remember from the last merge."""
    members: Sequence[Any] = ()
    """The members that were asked, in the order that the result is to have. If this is empty,
    ``rule`` must have its ``f`` set, and the result lists the admitted members by name."""
    collected_by_hand: bool = False
    """Whether a person collected the updates by hand. An invalid update may then be that person's
    slip, so a default ``f`` stays at least what it would be for the admitted updates alone."""
    reference: Tensors | None = None
    """A trusted update, for a rule that needs one. It may be set at any time before ``merge``."""
    rank: int | None = None
    """The LoRA rank of the merged model, if the caller chooses it."""
    damping: float = 0.0
    """How fast an update's weight falls with its staleness. See ``staleness_weights``."""
    peer: str | None = None
    """In gossip, the name of the peer that is merging."""
    device: torch.device | None = None
    """The device for the factors' large products. By default it is the updates' device."""
    server_step: ServerStep = 1.0
    """The factor that multiplies the merged update, or a function that chooses it."""
    remainder: Vector | None = None
    """What rounding left out of the base. It is added to the merged model."""
    notes: dict[str, Tensors] | None = None
    """In a run with a ``train.method``, each member's checked notes."""
    hidden_space: Callable[[Sequence[Any]], FlatSpace] | None = None
    """If updates are hidden, builds the space of these members' updates."""

    def __post_init__(self) -> None:
        self.admitted: dict[Any, Admitted] = {}
        """The updates that passed admission, by member."""
        self.rejected: dict[Any, str] = {}
        """The reason for each refusal, by member."""
        self._base_vector = self._trusted_vector("base", self.base)
        self._trained_from: dict[Any, _TrainedFrom] = {}
        self._cached_space: _CachedSpace | None = None

    @classmethod
    def around(cls, rule: Chain, model: Tensors, scale: float, **options: Any) -> Self:
        """A pipeline for updates to ``model``. They must have its shapes, and at most its rank."""
        return cls(rule, Layout.for_updates_to(model, flat=rule.flat), model, scale, **options)

    @property
    def f(self) -> int:
        """How many of the admitted updates may be hostile."""
        min_f = 0
        if self.collected_by_hand and self.rule.f is None:
            min_f = self.rule.tolerated(len(self.admitted))
        return max(min_f, self.rule.tolerated(len(self.members)) - len(self.rejected))

    @property
    def admitted_members(self) -> list[Any]:
        """The members whose updates were admitted, in the order of the result."""
        if not self.members:
            return sorted(self.admitted)
        return [member for member in self.members if member in self.admitted]

    def admit(
        self,
        member: Hashable,
        update: Tensors | bytes,
        scale: Scale | None = None,
        *,
        origin: Tensors | None = None,
        staleness: int = 0,
    ) -> None:
        """Check an update. It goes into ``admitted``, or the reason goes into ``rejected``.

        Args:
            member: The sender's id.
            update: The trained adapter, as tensors or encoded.
            scale: The update's LoRA scale, if that is not the pipeline's.
            origin: For a stale update, the model that it was trained from.
            staleness: How many versions older than the base ``origin`` is.
        """
        try:
            tensors = decode(update) if isinstance(update, bytes) else update
            self.admitted[member] = self.layout.admit(tensors, scale or self.scale)
        except RefusedError as refusal:
            self.rejected[member] = str(refusal)
            return
        origin_vector = self._trusted_vector("origin", origin) if staleness else None
        self._trained_from[member] = _TrainedFrom(staleness, origin_vector)

    def admit_hidden(self, member: Hashable) -> None:
        """Count an update that has passed its checks, and of which ``hidden_space`` knows."""
        self.admitted[member] = Admitted(Vector({}), counters={})

    def merge(
        self, seed: int, excluded: Mapping[str, str] | None = None, server_step: float | None = None
    ) -> Result:
        """Run the filters, the rule and the server step on the admitted updates.

        It can be called again, with other arguments. Raises ``TooFewError`` if the rule's condition
        on ``n`` and ``f`` fails.

        Args:
            seed: Seeds random draws. Members must not be able to foresee it.
            excluded: The members that get no weight, each with the reason.
            server_step: What multiplies the merged update, in place of the pipeline's setting.
        """
        # A member's id can be of any type, but the filters and the rule know members by strings.
        member_by_name = {str(member): member for member in self.admitted_members}
        admitted_members = list(member_by_name.values())
        self.rule.require(len(admitted_members), self.f)
        step = server_step or self.server_step
        context = Context(
            self.f, self.state, seed, excluded or {}, step, self.peer, self.remainder, self.notes
        )
        merge = run_chain(self.rule, list(member_by_name), self.space(), context)

        merged = self.layout.export(merge.model, self.scale)
        merged.update(self._median_counters(admitted_members))

        weights = dict(zip(admitted_members, merge.weights.tolist(), strict=True))
        listed_members = self.members or admitted_members
        rejected = {
            member: self.rejected[member] for member in self.members if member in self.rejected
        }
        reasons = {
            member: merge.reasons[name]
            for name, member in member_by_name.items()
            if name in merge.reasons
        }
        return Result(
            merged=merged,
            weights=[weights.get(member, 0.0) for member in listed_members],
            rejected=rejected,
            state=merge.state,
            f=self.f,
            reasons=reasons,
            set_aside={member_by_name[name]: reason for name, reason in merge.set_aside.items()},
            server_step=merge.server_step,
        )

    def state_dict(self, result: Result, updates: Mapping[Any, Tensors]) -> dict[str, Tensor]:
        """Convert a merged model to the form that PEFT stores.

        Some mixture-of-experts layers stack their experts' factors, which are then merged as they
        are. Raises ``RefusedError`` if that has come out far from merging the products.
        """
        if not self.rule.flat:
            f = 0 if str(self.rule) == "mean" else result.f
            experts.check_stacked_merge(
                [updates[member] for member in self.admitted_members], result.merged, f
            )
        return experts.restack(result.merged)

    def copy(self) -> Self:
        """A pipeline with the same updates, in which to try what further updates would do."""
        clone = copy.copy(self)
        clone.admitted = dict(self.admitted)
        clone.rejected = dict(self.rejected)
        clone._trained_from = dict(self._trained_from)
        return clone

    def space(self) -> FlatSpace:
        """The points that the rule works on: the admitted updates, and then any anchor it needs.

        The space is cached until those change, so its Gram matrix is computed only once.
        """
        if self.hidden_space:
            return self.hidden_space(self.admitted_members)
        inputs = [*(self.admitted[member] for member in self.admitted_members), self.reference]
        if self._cached_space is None or not self._cached_space.was_made_from(inputs):
            models = list(self._rebased_models().values())
            reference = self._trusted_vector("reference", self.reference)
            space = space_for(
                self.rule, models, self._base_vector, self.state, reference, self.rank, self.device
            )
            self._cached_space = _CachedSpace(inputs, space)
        return self._cached_space.space

    def steps(self) -> dict[Any, Vector]:
        """What each admitted update adds to the model that it started from."""
        assert self._base_vector is not None, "a step needs a base"
        steps = {}
        for member in self.admitted_members:
            origin = self._trained_from[member].origin or self._base_vector
            steps[member] = self.admitted[member].vector - origin
        return steps

    def adapters(self) -> dict[Any, Tensors]:
        """The admitted updates as adapters, each as if it had started from the base."""
        assert self._base_vector is not None, "the rank is the base's"
        adapters: dict[Any, Tensors] = {}
        for member, rebased in self._rebased_models().items():
            if self._trained_from[member].staleness:
                vector = truncate_like(rebased, self._base_vector)  # back to the base's rank
            else:
                vector = self.admitted[member].vector
            adapters[member] = self.layout.export(vector, self.scale)
        return adapters

    def _rebased_models(self) -> dict[Any, Vector]:
        """Each admitted update as ``base + weight * (update - origin)``.

        The weight damps stale updates. If no update is stale, the updates stay as they are.
        """
        models = {member: self.admitted[member].vector for member in self.admitted_members}
        base = self._base_vector
        if base is None:
            return models
        staleness = {member: self._trained_from[member].staleness for member in models}
        for member, weight in staleness_weights(staleness, self.damping).items():
            if staleness[member] or weight != 1:
                origin = self._trained_from[member].origin or base
                models[member] = combination([base, models[member], origin], [1, weight, -weight])
        return models

    def _median_counters(self, members: Sequence[Any]) -> dict[str, Tensor]:
        """Merge the updates' integer tensors, which the rule does not see, by their median."""
        counters_by_member = [self.admitted[member].counters for member in members]
        medians = {}
        for key in counters_by_member[0]:
            stacked = torch.stack([counters[key] for counters in counters_by_member])
            medians[key] = stacked.long().median(dim=0).values.to(stacked.dtype)
        return medians

    def _trusted_vector(self, label: str, tensors: Tensors | None) -> Vector | None:
        """Convert a model that the caller has supplied, in the updates' dtypes and on their device.

        A fault in it is the caller's and no member's, so it raises ``InputError``.
        """
        if tensors is None:
            return None
        template = self.layout.template
        converted = {
            key: tensor.to(template[key]) if key in template else tensor
            for key, tensor in tensors.items()
        }
        try:
            return self.layout.admit(converted, self.scale).vector
        except RefusedError as refusal:
            raise InputError(f"The {label} cannot be used: {refusal}.") from None


def staleness_weights(staleness: Mapping[str, int], damping: float) -> dict[str, float]:
    """Weigh each member's step by ``(1 + staleness) ** -damping``.

    A staleness below the median counts as the median, so being the fastest buys nothing.
    """
    if not staleness:
        return {}
    median = median_low(staleness.values())
    return {name: (1 + max(versions, median)) ** -damping for name, versions in staleness.items()}
