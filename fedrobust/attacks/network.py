"""Attacks on gossip. Each says what to send to whom, and ``attack`` what the updates hold."""

from pydantic import FiniteFloat, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack
from fedrobust.attacks.wrapping import Wrapping


class OnGossip(Attack):
    """An attack that needs ``schedule.mode = "gossip"``."""


@dataclass(frozen=True)
class SybilFlood(Wrapping, OnGossip):
    """Make up ``keys`` identities that are not in the roster, and send from each to everyone."""

    attack: str = "ipm"
    keys: PositiveInt = 100


@dataclass(frozen=True)
class SybilNodes(Wrapping, OnGossip):
    """Each attacking organisation lists ``nodes`` nodes, and sends from them all."""

    attack: str = "ipm"
    nodes: PositiveInt = 100


@dataclass(frozen=True)
class Eclipse(Wrapping, OnGossip):
    """Every attacker offers itself as a neighbour to one victim, and is silent to the others."""

    attack: str = "ipm(strength=10)"


@dataclass(frozen=True)
class Equivocation(Wrapping, OnGossip):
    """Sign twice for a step: the attack for half of the peers, and the honest mean for the rest."""

    attack: str = "ipm"


@dataclass(frozen=True)
class Dissensus(OnGossip):
    """Send each peer what cancels its neighbours' pull: He et al., https://arxiv.org/abs/2202.01545.

    At ``strength`` 1 a plain mean leaves each peer where it was, and beyond that they drift apart.
    Each victim hears from another of the attacker's nodes, so that no key signs twice.
    """

    strength: FiniteFloat = 1.5


class Replay(OnGossip):
    """Send honest peers' old updates again, as they were and renumbered, and one of another run."""


@dataclass(frozen=True)
class SlowStream(OnGossip):
    """Begin ``streams`` uploads to every peer in each step, and never finish one."""

    streams: PositiveInt = 20
