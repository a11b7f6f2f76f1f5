"""A scenario checked and made ready, so that bad input fails before any model loads."""

from dataclasses import dataclass
from typing import Any

from fedrobust.aggregation import chain
from fedrobust.attacks import named
from fedrobust.attacks.base import Attack
from fedrobust.attacks.network import OnGossip
from fedrobust.data.reader import Source
from fedrobust.errors import InputError, quote, suggest
from fedrobust.gossip.topology import assess, reviews_in_gossip
from fedrobust.screening.allow_list import AllowList
from fedrobust.simulation.cast import Cast, cast
from fedrobust.simulation.corpus import Corpus, load_corpus
from fedrobust.simulation.identity import code_hashes, identity
from fedrobust.simulation.scenario import Scenario


@dataclass(frozen=True)
class Setup:
    scenario: Scenario
    rule: chain.Chain
    attack: Attack | None
    corpus: Corpus
    cast: Cast
    identity: dict[str, Any]
    allowed: AllowList


def prepare(
    scenario: Scenario,
    *,
    rule: chain.RuleLike = None,
    attack: named.AttackLike = None,
    train: Source | None = None,
    test: Source | None = None,
    corpus: Corpus | None = None,
) -> Setup:
    """Whatever is given replaces the scenario's own."""
    steps = checked_rule(scenario, scenario.defence.rule if rule is None else rule)
    attack_name, attacker = named.attack(scenario.attack.name if attack is None else attack)
    if isinstance(attacker, OnGossip) and scenario.schedule.mode != "gossip":
        raise InputError(f'{attack_name} attacks gossip. Set schedule.mode = "gossip".')
    scenario = scenario.model_copy(
        update={
            "defence": scenario.defence.model_copy(
                update={"rule": str(steps), "f": steps.f, "review": _reviews(scenario, steps)}
            ),
            "attack": scenario.attack.model_copy(update={"name": attack_name}),
        }
    )
    corpus = corpus or load_corpus(scenario.data, scenario.seed, train, test)
    members = _present(scenario, cast(scenario, corpus, attacker))
    allowed = AllowList.read(scenario.defence.allow)
    same = identity(scenario, corpus, members, allowed) | code_hashes(steps, attacker)
    return Setup(scenario, steps, attacker, corpus, members, same, allowed)


def _reviews(scenario: Scenario, rule: chain.Chain) -> bool:
    count = scenario.members.count
    if scenario.schedule.mode == "gossip":
        return reviews_in_gossip(scenario.defence, scenario.gossip, rule, count)
    return scenario.defence.reviews(rule, count)


def _present(scenario: Scenario, everyone: Cast) -> Cast:
    members = scenario.members
    for key in ("reviewers_only", "private", "excluded"):
        for name in sorted(set(getattr(members, key)) - everyone.rows.keys()):
            raise InputError(
                f"members.{key}: nobody is called {quote(name)}. {suggest(name, everyone.rows)}"
            )
    if scenario.schedule.mode == "gossip" and (members.reviewers_only or members.private):
        raise InputError(
            "Peers train, and show their updates. Empty members.reviewers_only and .private."
        )
    present = everyone.excluding(members.excluded)
    if not set(present.honest) - set(members.reviewers_only):
        raise InputError(
            "No honest member is left to train. Shorten members.excluded or reviewers_only."
        )
    return present


def checked_rule(scenario: Scenario, rule: chain.RuleLike) -> chain.Chain:
    """``rule``, with the scenario's ``f`` unless it has its own."""
    steps, count = chain.rule(rule), scenario.members.count
    steps = chain.rule(steps, f=scenario.defence.f) if steps.f is None else steps
    if scenario.schedule.mode == "gossip":
        assess(scenario.gossip, steps, count, scenario.rounds)
    else:
        scenario.schedule.require(steps, count)
    return steps
