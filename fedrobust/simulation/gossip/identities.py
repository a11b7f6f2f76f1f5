"""The identities that attackers sign as, and which of them the simulated peers accept.

Gossip resists Sybil attacks in three layers. ``gossip.without`` takes any of them away, to show
what it does:

- "roster": only the keys in the roster count.
- "budget": an organisation counts once, however many nodes it has.
- "draw": a peer draws its neighbours at random, so attackers cannot choose to be among them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fedrobust.attacks.network import Dissensus, Eclipse, SybilFlood, SybilNodes
from fedrobust.identity.signing import Signer
from fedrobust.runtimes.gossip.membership import Directory
from fedrobust.runtimes.gossip.topology import Topology
from fedrobust.simulation.members.simulated import member_key
from fedrobust.simulation.scenario.setup import Setup


@dataclass(frozen=True)
class Identity:
    """A node of the organisation ``name``, which the attacker ``owner`` can sign as."""

    owner: str
    name: str
    node: int
    key: Signer


def attacker_identities(setup: Setup) -> list[Identity]:
    """Each attacker's nodes, and then any identities that a Sybil flood makes up."""
    attack = setup.attack
    seed = setup.scenario.seed
    attackers = list(setup.datasets.poisoned)

    node_count = 1
    nodes_count_apart = False
    if isinstance(attack, SybilNodes):
        node_count = attack.nodes
        nodes_count_apart = "budget" in setup.scenario.gossip.without
    elif isinstance(attack, Dissensus):
        node_count = len(setup.datasets.honest)  # one for each victim

    identities = []
    for owner in attackers:
        for node in range(node_count):
            key = member_key(seed, owner, node)
            if nodes_count_apart and node > 0:
                identities.append(Identity(owner, f"{owner}/{node}", node=0, key=key))
            else:
                identities.append(Identity(owner, owner, node, key))

    if isinstance(attack, SybilFlood) and attackers:
        for number in range(attack.keys):
            owner = attackers[number % len(attackers)]
            name = f"{owner}/sybil-{number}"
            identities.append(Identity(owner, name, node=0, key=member_key(seed, name)))
    return identities


def directory_of(setup: Setup, identities: Sequence[Identity]) -> Directory:
    """The keys that peers accept: the honest members', and those of the attackers' that count."""
    scenario, datasets = setup.scenario, setup.datasets
    keys: dict[str, list[str]] = {name: [] for name in datasets.rows}
    for name in datasets.honest:
        keys[name].append(member_key(scenario.seed, name).public)

    is_flood = isinstance(setup.attack, SybilFlood)
    refuses_new_names = is_flood and "roster" not in scenario.gossip.without
    for identity in identities:
        if identity.name in datasets.rows or not refuses_new_names:
            keys.setdefault(identity.name, []).append(identity.key.public)
    return Directory(keys)


@dataclass(frozen=True)
class EclipsedTopology(Topology):
    """The topology of a victim that takes as neighbours whoever offers first."""

    offered: Sequence[str]

    def neighbours(self, name: str, names: Sequence[str], step: int) -> list[str]:
        drawn = super().neighbours(name, names, step)
        offered_first = list(dict.fromkeys([*self.offered, *drawn]))
        return offered_first[: len(drawn)]


def topology_of(setup: Setup, name: str) -> Topology:
    """How the honest peer ``name`` chooses its neighbours."""
    settings = setup.scenario.gossip
    secret = member_key(setup.scenario.seed, name).secret.hex()
    is_victim = isinstance(setup.attack, Eclipse) and name == setup.datasets.honest[0]
    if is_victim and "draw" in settings.without:
        return EclipsedTopology(settings, secret, list(setup.datasets.poisoned))
    return Topology(settings, secret)
