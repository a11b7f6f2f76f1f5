"""Decide which members are called to audit and to review, and in what order.

A member must offer the role. Those with a clean record are called first, and a random draw breaks
ties. The coordinator commits to all of its draws when the run begins, so it cannot pick reviewers.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import median_high
from typing import Literal, get_args

from fedrobust import seeds
from fedrobust.identity.signing import digest
from fedrobust.ledger.history import History

Role = Literal["trainer", "reviewer", "auditor"]
ROLES: tuple[Role, ...] = get_args(Role)

CHAIN_LENGTH = 1 << 14
"""The number of links in the hash chain of draws, and so the most reviews that a run can have."""

_SLOW_MULTIPLE = 2
"""A member is slow if its last task took more than this many times the median."""


@dataclass(frozen=True)
class Capabilities:
    """What an organisation offers to do, and what it allows."""

    roles: Collection[str] = ROLES
    shares_updates: bool = True
    """Whether other members may see its updates."""
    seconds: float = 0.0
    """How long its last task took."""


def offered_roles(roles: Collection[str], *, uses_dp: bool) -> list[Role]:
    """The roles that a member offers, of the ``roles`` that it is willing to take.

    A member with differential privacy only trains, since a verdict tells something about its rows.
    """
    allowed: tuple[Role, ...] = ("trainer",) if uses_dp else ROLES
    return [role for role in allowed if role in roles]


def review_draw(secret: str, index: int) -> str:
    """The random seed of the run's review number ``index``. It is one link of a hash chain.

    Each link is the hash of the next. Link 0 is public from the start, so anyone can check a later
    link once it is shown, but nobody can foresee it without the coordinator's ``secret``.
    """
    link = digest(f"roles {secret}".encode())
    for _ in range(CHAIN_LENGTH - index % CHAIN_LENGTH):
        link = digest(link.encode())
    return link


def count_strikes(history: History) -> Counter[str]:
    """Count each member's invalid updates, quarantines, missed duties and false claims."""
    strikes = Counter[str]()
    for record in history.rounds:
        strikes.update(refusal.member for refusal in record.refusals if refusal.faulty)
        if record.review:
            strikes.update(record.review.quarantined.keys())
            strikes.update(duty.member for duty in record.review.duties if duty.outcome != "done")
    return strikes


def calling_order(
    role: str, capabilities: Mapping[str, Capabilities], strikes: Mapping[str, int], seed: str
) -> dict[str, str]:
    """The members who offer ``role``, in the order to call them, each with a note for the ledger.

    Fewer strikes come first. Among members with equal strikes, the slow come last, and otherwise
    the order is random. Being the fastest earns nothing, since attackers can be the fastest.
    """
    names = sorted(name for name in capabilities if role in capabilities[name].roles)
    if not names:
        return {}
    median_seconds = median_high(capabilities[name].seconds for name in names)
    slow = {name for name in names if capabilities[name].seconds > _SLOW_MULTIPLE * median_seconds}

    order = [names[index] for index in seeds.generator(seed, role).permutation(len(names))]
    order.sort(key=lambda name: (strikes.get(name, 0), name in slow))

    notes = {}
    for name in order:
        notes[name] = f"drawn, with {strikes.get(name) or 'no'} strike(s)"
        if name in slow:
            notes[name] += ", though slow"
    return notes
