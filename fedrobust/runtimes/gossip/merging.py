"""Merge a peer's own update with those of its neighbours, through a coordinator's pipeline.

Two things are special to gossip. A rule that needs a trusted update is given the peer's own. And a
peer that has fallen behind skips to the step that its neighbours have reached.
"""

from collections.abc import Mapping
from dataclasses import replace

from fedrobust import seeds
from fedrobust.aggregation import chain
from fedrobust.federation.defence import Defence
from fedrobust.federation.review_policy import ReviewPolicy
from fedrobust.federation.rounds import RecordedRound
from fedrobust.identity.signing import Envelope
from fedrobust.lora.state_dicts import decode
from fedrobust.runtimes.gossip.anti_entropy import Step
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.membership import MembershipView
from fedrobust.runtimes.gossip.topology import Topology, gossip_defence
from fedrobust.training import devices


def merge_step(
    journal: Journal,
    membership: MembershipView,
    step: Step,
    updates: Mapping[str, Envelope],
    *,
    f: int,
    rule: chain.Chain,
    defence: Defence,
    topology: Topology,
    device: str,
    is_awaited: bool,
) -> RecordedRound:
    """Merge ``updates``, of which ``f`` may be hostile. Their payloads are in the store.

    Returns the closed round. The caller sees any review of it through, and then stores its record.
    ``is_awaited`` says that neighbours which are one step ahead wait for this peer. It then does
    not skip that step, and its rows.
    """
    history = journal.history
    roster_keys = membership.directory.keys
    rule, has_review = gossip_defence(defence, topology.settings, rule, len(roster_keys))
    reached_step = _step_reached(updates, journal.name, step.number, f)
    if is_awaited and reached_step == step.number + 1:
        reached_step = step.number
    is_catching_up = reached_step > step.number
    if is_catching_up and rule.needs_reference:
        # Such a rule stays near the peer's own model, so the peer would never catch up.
        rule = chain.rule(filters=rule.filters)

    merge = RecordedRound(history, replace(rule, f=f), journal.name)
    merge.pipeline.device = devices.merge_device(device)
    for name, update in updates.items():
        merge.admit(name, update, history.store.get(update.payload))

    reference = None
    shortfall = None
    if rule.needs_reference:
        if journal.name in merge.updates:
            reference = decode(history.store.get(merge.updates[journal.name].payload))
        else:
            shortfall = "The peer's own update is not valid, and the rule starts from it."
    merge.pipeline.reference = reference

    policy = None
    if has_review and not is_catching_up:
        # Review uses the whole roster's f: an eviction does not lower the verdicts a claim needs.
        roster_rule = replace(rule, f=rule.tolerated(len(roster_keys)))
        policy = ReviewPolicy(history, defence, roster_rule, secret=None)

    merge.close(
        seeds.derive(topology.secret, "mix", step.number),
        policy,
        {name: keys for name, keys in roster_keys.items() if membership.is_active(name)},
        shortfall=shortfall,
        silent=[name for name in step.neighbours if name not in updates],
        progress=min(reached_step, history.start.rounds),
    )
    return merge


def _step_reached(updates: Mapping[str, Envelope], own_name: str, own_step: int, f: int) -> int:
    """Return the latest step that ``f + 1`` neighbours have signed, or else the peer's own step.

    At least one of those neighbours is honest, so attackers alone cannot make a peer skip steps.
    """
    steps = [update.sequence for name, update in updates.items() if name != own_name]
    if len(steps) <= f:
        return own_step
    return max(own_step, sorted(steps, reverse=True)[f])
