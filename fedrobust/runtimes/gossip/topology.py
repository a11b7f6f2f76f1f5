"""The gossip graph: whom a peer listens to, and how many attackers that tolerates.

A peer draws its own neighbours from the roster, with a secret of its own. There is no shared seed
to grind or to withhold, and one who grinds their own chooses only whom they hear themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedrobust import seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.rules import CSPlus
from fedrobust.errors import InputError
from fedrobust.federation.defence import ChosenDefence, Defence
from fedrobust.federation.settings import Gossip

_MOST_COMPLETE = 32
_ACCEPTED_RISK = 0.01


@dataclass(frozen=True)
class Topology:
    """One peer's secret draw of its neighbours."""

    settings: Gossip
    secret: str

    def neighbours(self, name: str, names: Sequence[str], step: int) -> list[str]:
        n, place = len(names), names.index(name)
        kind, count = shape(self.settings, n)
        if kind == "complete":
            offsets = list(range(1, n))
        elif kind == "ring":
            offsets = [1, n - 1]
        else:
            epoch = (step - 1) // self.settings.epoch if kind == "resampled" else 0
            draw = seeds.generator(self.secret, "neighbours", epoch)
            offsets = (1 + draw.choice(n - 1, count, replace=False)).tolist()
        return [names[at] for at in sorted((place + offset) % n for offset in offsets)]


def shape(settings: Gossip, n: int) -> tuple[str, int]:
    """The kind of graph among ``n`` organisations, and each one's number of neighbours."""
    kind: str = settings.graph
    if kind == "auto":
        kind = "complete" if n <= _MOST_COMPLETE and not settings.degree else "resampled"
    count = 2 if kind == "ring" else settings.degree or 2 * math.ceil(math.log2(n))
    return ("complete", n - 1) if kind == "complete" or count >= n - 1 else (kind, count)


def local_f(rule: Chain, size: int, n: int) -> int:
    """How many of a neighbourhood of ``size``, the peer included, the rule allows to be hostile."""
    if size == n:
        return rule.tolerated(n)
    most = min(rule.tolerated(n), (size - 1) // 3)
    return next((f for f in range(most, 0, -1) if rule.serves(size, f)), 0)


def gossip_defence(defence: Defence, settings: Gossip, rule: Chain, n: int) -> ChosenDefence:
    """A peer can weigh only the updates that it has seen, so review needs a complete graph."""
    sees_all = shape(settings, n)[0] == "complete"
    return defence.for_roster(rule, n, sees_all=sees_all, duplicates=settings.similarity)


def require_reviewable(defence: Defence, settings: Gossip, n: int) -> None:
    if defence.review and shape(settings, n)[0] != "complete":
        raise InputError('defence.review needs gossip.graph = "complete". Change one of them.')


def chance_of_too_many(n: int, degree: int, allowed: int, attackers: int, draws: int) -> float:
    """That in one of ``draws`` graphs, some honest peer draws over ``allowed`` attackers."""
    ways = sum(
        math.comb(attackers, bad) * math.comb(n - 1 - attackers, degree - bad)
        for bad in range(allowed + 1, min(attackers, degree) + 1)
    )
    one = ways / math.comb(n - 1, degree)
    return 1.0 if one >= 1 else -math.expm1((n - attackers) * draws * math.log1p(-one))


def assess(settings: Gossip, rule: Chain, n: int, steps: int) -> str:
    """What this graph and rule tolerate, in words. Raises ``InputError`` if the rule cannot run."""
    kind, degree = shape(settings, n)
    allowed = local_f(rule, degree + 1, n)
    try:
        rule.require(degree + 1, allowed)
    except InputError as error:
        raise InputError(f"defence.rule does not suit a {kind} graph. {error}") from None
    head = f"On a {kind} graph of {n}, with {degree} neighbour(s) each, {rule}"
    if not rule.is_robust:
        return f"{head} has no guarantee against even one attacker."
    if isinstance(rule.last[1], CSPlus) and kind == "complete":
        # Without b attackers the graph is complete, so its algebraic connectivity is n − b.
        proven = min(allowed, (n - 1) // 5)
        return f"{head} tolerates {proven} attacker(s): its proof needs n − b > 4b."
    if kind in ("complete", "ring"):
        return f"{head} tolerates {allowed} attacker(s)."
    draws = -(-steps // settings.epoch) if kind == "resampled" else 1

    def risk(attackers: int) -> float:
        return chance_of_too_many(n, degree, allowed, attackers, draws)

    safe = next(b for b in range(n) if b == n - 1 or risk(b + 1) > _ACCEPTED_RISK)
    f = rule.tolerated(n)
    return (
        f"{head} allows for {allowed} in a neighbourhood. It tolerates {safe} attacker(s) in all, "
        f"with a chance under 1% that some neighbourhood has too many. With {f}, that chance is "
        f"{100 * risk(f):.3g}%."
    )
