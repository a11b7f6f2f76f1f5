"""The choice of auditors and reviewers, by capability, reputation and a committed draw."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from fedrobust import seeds
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History

Role = Literal["trainer", "reviewer", "auditor"]
ROLES: tuple[Role, ...] = get_args(Role)
CHAIN_LENGTH = 1 << 14
"""The most reviews in a run."""


@dataclass(frozen=True)
class Capabilities:
    """What an organisation can do, and allows."""

    roles: Collection[str] = ROLES
    shares: bool = True
    """Whether other members may see its updates."""
    seconds: float = 0.0
    """How long its last task took."""


def offered(roles: Collection[str], *, private: bool) -> list[Role]:
    """Under privacy a member only trains, since a verdict tells something of its rows."""
    return [role for role in (ROLES[:1] if private else ROLES) if role in roles]


def draw(secret: str, index: int) -> str:
    """Link ``index`` of a hash chain. Link 0 is public from the start, and fixes all the others."""
    link = digest(f"roles {secret}".encode())
    for _ in range(CHAIN_LENGTH - index % CHAIN_LENGTH):
        link = digest(link.encode())
    return link


def reputation(history: History) -> Counter[str]:
    """Each member's strikes: invalid updates, convictions, missed duties and false claims."""
    counts = Counter(each.member for r in history.rounds for each in r.refusals if each.faulty)
    for review in (record.review for record in history.rounds if record.review):
        counts.update(review.quarantined.keys())
        counts.update(duty.member for duty in review.duties if duty.outcome != "done")
    return counts


def line_up(
    role: str, capabilities: Mapping[str, Capabilities], strikes: Mapping[str, int], seed: str
) -> dict[str, str]:
    """Those who offer ``role``, in the order in which they are called, each with the reason.

    A clean record comes first, and the very slow come last. Being the fastest earns nothing, since
    attackers can be that.
    """
    names = sorted(name for name, own in capabilities.items() if role in own.roles)
    times = sorted(capabilities[name].seconds for name in names)
    slow = {name for name in names if capabilities[name].seconds > 2 * times[len(times) // 2]}
    order = [names[at] for at in seeds.generator(seed, role).permutation(len(names))]
    order.sort(key=lambda name: (strikes.get(name, 0), name in slow))
    return {
        name: f"drawn, with {strikes.get(name, 0) or 'no'} strike(s)"
        + ", though slow" * (name in slow)
        for name in order
    }
