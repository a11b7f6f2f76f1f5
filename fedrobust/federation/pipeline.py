"""``RoundPipeline``: one merge, from admission through filters and the rule to the server's step.

Every runtime merges through it, and so do replay, rollback and attackers' searches. It does no I/O
and reads no clock. ``rounds.py`` adds review and the ledger's record.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any, Self

import torch
from torch import Tensor

from fedrobust.aggregation.admission import Admitted, Layout, Scale
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.engine import Context, ServerStep, fit, run_chain, space_for
from fedrobust.aggregation.spaces.flat import FlatSpace
from fedrobust.errors import InputError, RefusedError
from fedrobust.lora import experts
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.lora.vector import Vector, combination


@dataclass(frozen=True, eq=False)
class Result:
    """A merge and its evidence."""

    merged: Any = field(repr=False)
    """The new model, in the form that the updates had."""
    weights: list[float]
    """Each update's weight, in the order given. A refused update has 0."""
    rejected: dict[Any, str]
    """The reason for each refusal, by id."""
    state: dict[str, Tensor] = field(repr=False)
    """The rule's history. Pass it as ``state=`` next round."""
    f: int
    """The ``f`` that the rule ran with, after refusals lowered it."""
    reasons: dict[Any, str] = field(default_factory=dict)
    """For each admitted update with under an even share, the step that took it, by id."""
    set_aside: dict[Any, str] = field(default_factory=dict)
    """Those of ``reasons`` that a filter or a review left with no share at all."""
    server_step: float = 1.0


@dataclass(eq=False)
class RoundPipeline:
    """The answers of members, who must be authenticated by the caller.

    An invalid answer proves its sender faulty, so the rule runs with one less in both ``n`` and
    ``f``, and garbage cannot stall a round. Nothing else lowers ``f``.
    """

    rule: Chain
    layout: Layout
    base: Tensors | None
    scale: float = 1.0
    state: Tensors = field(default_factory=dict)
    """What the filters and the rule left at the last merge."""
    members: Sequence[Any] = ()
    """Who was asked, in the order of the result. If nobody is named, ``rule`` must have its ``f``,
    and the result is in the order of the admitted's names."""
    collected: bool = False
    """Whether answers were collected by hand. An invalid one may then be the collector's slip, so
    a default ``f`` stays at least what the admitted would have by themselves."""
    reference: Tensors | None = None
    """A trusted update, for a rule that needs one. It may be set at any time before ``merge``."""
    rank: int | None = None
    damping: float = 0.0
    own: str | None = None
    """In gossip, the peer that is merging."""
    device: torch.device | None = None
    """Where the factors' large products are made, if not where the updates are."""
    server_step: ServerStep = 1.0

    def __post_init__(self) -> None:
        self.admitted: dict[Any, Admitted] = {}
        self.rejected: dict[Any, str] = {}
        self._base = self._trusted("base", self.base)
        self._stale: dict[Any, tuple[int, Vector | None]] = {}
        self._cached: tuple[list[int], object, FlatSpace] | None = None

    @classmethod
    def around(cls, rule: Chain, model: Tensors, scale: float, **options: Any) -> Self:
        """For updates to ``model``, which must have its shapes and at most its rank."""
        return cls(rule, Layout.around(model, flat=rule.flat), model, scale, **options)

    @property
    def f(self) -> int:
        cautious = self.collected and self.rule.f is None
        least = self.rule.tolerated(len(self.admitted)) if cautious else 0
        return max(least, self.rule.tolerated(len(self.members)) - len(self.rejected))

    @property
    def heard(self) -> list[Any]:
        """The admitted, in the order of the result."""
        return [each for each in self.members or sorted(self.admitted) if each in self.admitted]

    def admit(
        self,
        member: Hashable,
        update: Tensors | bytes,
        scale: Scale | None = None,
        *,
        origin: Tensors | None = None,
        staleness: int = 0,
    ) -> None:
        """Check an update, or record why not. A stale one was trained from ``origin``."""
        try:
            tensors = decode(update) if isinstance(update, bytes) else update
            self.admitted[member] = self.layout.admit(tensors, scale or self.scale)
        except RefusedError as refusal:
            self.rejected[member] = str(refusal)
        else:
            self._stale[member] = staleness, self._trusted("origin", origin if staleness else None)

    def copy(self) -> Self:
        """For trying what further updates would do."""
        other = copy.copy(self)
        other.admitted, other.rejected = dict(self.admitted), dict(self.rejected)
        other._stale = dict(self._stale)
        return other

    def space(self) -> FlatSpace:
        """The admitted updates, then any anchor. Its Gram matrix lasts until they change."""
        inputs = [*(self.admitted[member] for member in self.heard), self.reference]
        if self._cached is None or self._cached[0] != list(map(id, inputs)):
            models = [*self._models().values()]
            reference = self._trusted("reference", self.reference)
            space = space_for(
                self.rule, models, self._base, self.state, reference, self.rank, self.device
            )
            self._cached = list(map(id, inputs)), inputs, space  # holding them keeps the ids unique
        return self._cached[2]

    def steps(self) -> dict[Any, Vector]:
        """What each admitted update adds to the model that it started from."""
        assert self._base is not None, "a step needs a base"
        starts = {member: self._stale[member][1] or self._base for member in self.heard}
        return {member: self.admitted[member].vector - start for member, start in starts.items()}

    def adapters(self) -> dict[Any, Tensors]:
        """The admitted updates as adapters, each as if it had started from the base."""
        assert self._base is not None, "the rank is the base's"
        return {
            member: self.layout.export(
                fit(moved, self._base) if self._stale[member][0] else self.admitted[member].vector,
                self.scale,
            )
            for member, moved in self._models().items()
        }

    def merge(
        self, seed: int, excluded: Mapping[str, str] | None = None, server_step: float | None = None
    ) -> Result:
        """Raises ``TooFewError`` if the rule's condition on ``n`` and ``f`` fails.

        Args:
            seed: For random draws. Members must not be able to foresee it.
            excluded: Members who get no weight, each with the reason.
            server_step: What multiplies the merged update, if not the pipeline's own step.
        """
        heard = {str(member): member for member in self.heard}
        self.rule.require(len(heard), self.f)
        step = server_step or self.server_step
        context = Context(self.f, self.state, seed, excluded or {}, step, self.own)
        merge = run_chain(self.rule, list(heard), self.space(), context)
        merged = self.layout.export(merge.model, self.scale)
        counters = [self.admitted[member].counters for member in heard.values()]
        for key in counters[0]:
            votes = torch.stack([own[key] for own in counters])
            merged[key] = votes.long().median(dim=0).values.to(votes.dtype)
        weights = dict(zip(heard.values(), merge.weights.tolist(), strict=True))
        return Result(
            merged=merged,
            weights=[weights.get(member, 0.0) for member in self.members or weights],
            rejected={m: self.rejected[m] for m in self.members if m in self.rejected},
            state=merge.state,
            f=self.f,
            reasons={m: merge.reasons[name] for name, m in heard.items() if name in merge.reasons},
            set_aside={heard[name]: reason for name, reason in merge.set_aside.items()},
            server_step=merge.server_step,
        )

    def state_dict(self, result: Result, updates: Mapping[Any, Tensors]) -> dict[str, Tensor]:
        """The model as PEFT stores it. Raises ``RefusedError`` if its experts are wrong."""
        if not self.rule.flat:
            f = 0 if str(self.rule) == "mean" else result.f
            experts.require_close([updates[member] for member in self.heard], result.merged, f)
        return experts.restacked(result.merged)

    def _models(self) -> dict[Any, Vector]:
        """Each update's step, damped for its staleness, and taken from the base."""
        models = {member: self.admitted[member].vector for member in self.heard}
        staleness = {member: self._stale[member][0] for member in models}
        for member, weight in staleness_weights(staleness, self.damping).items():
            if self._base is not None and (staleness[member] or weight != 1):
                parts = [self._base, models[member], self._stale[member][1] or self._base]
                models[member] = combination(parts, [1, weight, -weight])
        return models

    def _trusted(self, what: str, tensors: Tensors | None) -> Vector | None:
        if tensors is None:
            return None
        template = self.layout.template
        alike = {key: t.to(template[key]) if key in template else t for key, t in tensors.items()}
        try:
            return self.layout.admit(alike, self.scale).vector
        except RefusedError as refusal:
            raise InputError(f"The {what} cannot be used: {refusal}.") from None


def staleness_weights(staleness: Mapping[str, int], damping: float) -> dict[str, float]:
    """Nobody counts for more than the median member, so being the fastest buys nothing."""
    usual = median_low(staleness.values()) if staleness else 0
    return {name: (1 + max(own, usual)) ** -damping for name, own in staleness.items()}
