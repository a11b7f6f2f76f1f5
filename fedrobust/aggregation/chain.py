"""Build a ``Chain``: the steps of a merge, with its filters, its ``f`` and its space.

``rule("arc+nnm+geomedian", f=3)`` returns a chain of two mixers and a rule. The chain can say how
many updates it needs and how many hostile ones it tolerates. ``engine.py`` runs it.

Throughout, ``n`` is the number of updates and ``f`` is how many of them may be hostile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedrobust.aggregation.filters import FILTERS
from fedrobust.aggregation.rules import RULES, Mean
from fedrobust.aggregation.steps import Mixer, Rule, ServerOptimiser, Updates
from fedrobust.errors import InputError, TooFewError, quote

DEFAULT_RULE = "auto"

_FLAT_PREFIX = "flat:"
_ALIASES = {"fedit": "flat:mean", "fedavg": "flat:mean"}

RuleLike = Any
"""Text such as ``"arc+nnm+geomedian"``, a step, a function, a list of these, or a chain."""


@dataclass(frozen=True, eq=False)
class Chain:
    """The steps of a merge, each paired with its name. Made by :func:`rule`."""

    mixers: Sequence[tuple[str, Mixer]]
    named_rule: tuple[str, Rule]
    """The rule that follows the mixers, and turns their output into one update."""
    optimiser: tuple[str, ServerOptimiser] | None
    flat: bool
    """Whether LoRA factors are judged as separate tensors, and not as their product."""
    f: int | None
    """How many updates may be hostile. If None, :meth:`tolerated` derives it from ``n``."""
    filters: Mapping[str, Callable[[Updates], Any]] = field(default_factory=dict)
    """The filters, which run first and in this order. ``str(chain)`` does not show them."""

    def __str__(self) -> str:
        names = [name for name, _ in (*self.mixers, self.named_rule)]
        if self.optimiser:
            names.append(self.optimiser[0])
        prefix = _FLAT_PREFIX if self.flat else ""
        return prefix + "+".join(names)

    def __repr__(self) -> str:
        return f"rule({str(self)!r}, f={self.f})"

    @property
    def last_rule(self) -> Rule:
        """The rule of ``named_rule``, without its name."""
        _, rule = self.named_rule
        return rule

    @property
    def is_robust(self) -> bool:
        """Whether any step makes use of ``f``: it needs several updates to tolerate one."""
        return any(step.minimum(1) > 1 for _, step in (*self.mixers, self.named_rule))

    @property
    def needs_reference(self) -> bool:
        """Whether the rule starts from a trusted update: the coordinator's, or a peer's own."""
        return self.last_rule.anchor == "reference"

    def min_updates(self, f: int, lower: int, upper: int) -> int:
        """The smallest ``n`` from ``lower`` up that the chain can serve, capped at ``upper``."""
        for n in range(lower, upper):
            if self.serves(n, f):
                return n
        return upper

    def tolerated(self, n: int) -> int:
        """The ``f`` to use with ``n`` updates.

        This is the chain's ``f`` if one was given. Otherwise it is the largest ``f`` below a third
        of ``n`` that the chain can serve.
        """
        if self.f is not None:
            return self.f
        for f in range((n - 1) // 3, 0, -1):
            if self.serves(n, f):
                return f
        return 0

    def serves(self, n: int, f: int) -> bool:
        """Whether ``n`` and ``f`` meet the condition of every step, such as ``n ≥ 2f + 1``."""
        return self._unmet_condition(n, f) is None

    def require(self, n: int, f: int) -> None:
        """Raise :class:`TooFewError` unless every step can serve ``n`` and ``f``."""
        problem = self._unmet_condition(n, f)
        if problem:
            raise TooFewError(f"{problem}. Lower f, add members or choose another rule.")

    def _unmet_condition(self, n: int, f: int) -> str | None:
        """Describe the first step that cannot serve its updates. None if all steps can."""
        for name, step in (*self.mixers, self.named_rule):
            reason = step.check(n, f)
            if reason:
                return f"With f = {f}, {name} {reason}, and it has {n}"
            if isinstance(step, Mixer):
                n = step.outputs(n)
        return None


def rule(
    steps: RuleLike = DEFAULT_RULE,
    *more: RuleLike,
    f: int | None = None,
    filters: Iterable[Any] = (),
) -> Chain:
    """Build a rule from names, step objects or functions.

    ``rule("arc+nnm+geomedian", f=3)`` and ``rule(ARC(), NNM(), GeoMedian(), f=3)`` are the same.
    ``flat:`` before the first name judges LoRA factors one by one instead of their product. A chain
    of mixers alone ends in the mean.

    Args:
        steps: The first steps. If this is a finished chain, ``f`` and ``filters`` are added to it.
        more: Any further steps.
        f: How many members may be hostile. By default, as many as the rule can tolerate below a
            third of the members.
        filters: What to run before the steps: names, :class:`UpdateFilter` objects or functions.
    """
    if f is not None and (isinstance(f, bool) or not isinstance(f, int) or f < 0):
        raise InputError(f"f is {quote(f)}. It must be a whole number, 0 or more.")
    if isinstance(steps, Chain) and not more:
        all_filters = {**steps.filters, **_resolve_filters(filters)}
        return replace(steps, f=steps.f if f is None else f, filters=all_filters)

    parts = [*steps, *more] if isinstance(steps, list | tuple) else [steps, *more]
    flat = False
    if parts and isinstance(parts[0], str):
        text = _expand_alias(parts[0])
        flat = text.startswith(_FLAT_PREFIX)
        parts[0] = text.removeprefix(_FLAT_PREFIX)
    named_steps = _resolve_steps(parts)
    if not named_steps:
        raise InputError("A rule needs at least one step, such as 'median'.")

    # Take the optimiser and the rule off the end. All steps before them must be mixers.
    optimiser = None
    if isinstance(named_steps[-1][1], ServerOptimiser):
        optimiser = named_steps.pop()
    if named_steps and isinstance(named_steps[-1][1], Rule):
        last = named_steps.pop()
    else:
        last = ("mean", Mean())
    for name, step in named_steps:
        if not isinstance(step, Mixer):
            raise InputError(
                f"{name!r} is out of place. A chain is any mixers (such as arc or nnm), "
                "then one rule, then at most one server optimiser."
            )
    return Chain(named_steps, last, optimiser, flat, f, _resolve_filters(filters))


def _expand_alias(text: str) -> str:
    """Replace the first name in ``text`` if it is an alias, such as ``fedavg``."""
    first, plus, rest = text.strip().partition("+")
    return _ALIASES.get(first, first) + plus + rest


def _resolve_filters(filters: Iterable[Any]) -> dict[str, Any]:
    """The filters by name, from one filter, several, or a mapping that already names them."""
    if isinstance(filters, Mapping):
        return dict(filters)
    listed = [filters] if isinstance(filters, str) or callable(filters) else filters
    return dict(map(FILTERS.resolve_callable, listed))


def _resolve_steps(parts: Iterable[RuleLike]) -> list[tuple[str, Any]]:
    """Each step's name and object. One part that is text may hold several steps."""
    named_steps = []
    for part in parts:
        for name, resolved in RULES.resolve(part):
            named_steps.append((name, _as_step(name, resolved)))
    return named_steps


def _as_step(name: str, candidate: object) -> Mixer | Rule | ServerOptimiser:
    if isinstance(candidate, Mixer | Rule | ServerOptimiser):
        return candidate
    if callable(candidate):
        return _FunctionRule(candidate)
    raise InputError(f"{name!r} is not a rule. Pass a name, a Rule, or a function of the updates.")


@dataclass(frozen=True)
class _FunctionRule(Rule):
    """A plain function as a rule, with the default condition ``n ≥ 2f + 1``."""

    function: Callable[[Updates], Any]

    def __call__(self, updates: Updates) -> Any:
        return self.function(updates)
