"""Attacks on the gossip network: false identities, isolation, double signing and replay.

These classes hold only each attack's options. ``fedrobust.simulation.gossip`` carries them out,
since it decides which messages go to which peers. Where a class has the option ``attack``, that
names the attack which crafts the updates in those messages.
"""

from pydantic import FiniteFloat, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.base import Attack
from fedrobust.attacks.wrapping import Wrapping


class OnGossip(Attack):
    """The base class of attacks that need ``schedule.mode = "gossip"``."""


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
    """Sign two updates for a step: the attack for half of the peers, the honest mean for others."""

    attack: str = "ipm"


@dataclass(frozen=True)
class Dissensus(OnGossip):
    """Send each peer what cancels its neighbours' pull: He et al., https://arxiv.org/abs/2202.01545.

    At ``strength`` 1, a plain mean leaves each peer where it was. Above 1, the peers drift apart.
    Each victim hears from a different node of the attacker's, so that no key signs twice.
    """

    strength: FiniteFloat = 1.5


class Replay(OnGossip):
    """Resend honest peers' old updates, both unchanged and renumbered, and one from another run."""


@dataclass(frozen=True)
class SlowStream(OnGossip):
    """Begin ``streams`` uploads to every peer in each step, and never finish one."""

    streams: PositiveInt = 20
