"""A scenario checked and made ready, so that bad input fails before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedrobust.agents.course import Course
from fedrobust.aggregation import chain
from fedrobust.attacks import named
from fedrobust.attacks.base import Attack
from fedrobust.attacks.network import OnGossip
from fedrobust.data.reader import Source
from fedrobust.environments.named import ENVIRONMENTS, EnvironmentLike
from fedrobust.errors import InputError, quote, suggest
from fedrobust.gossip.topology import assess, reviews_in_gossip
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import overridden, validate
from fedrobust.simulation.cast import Cast, attackers, cast
from fedrobust.simulation.corpus import Corpus, load_corpus
from fedrobust.simulation.courses import agent_corpus, whole_course
from fedrobust.simulation.identity import code_hashes, identity
from fedrobust.simulation.partition import names_of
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
    course: Course


def prepare(
    scenario: Scenario,
    *,
    rule: chain.RuleLike = None,
    attack: named.AttackLike = None,
    train: Source | None = None,
    test: Source | None = None,
    corpus: Corpus | None = None,
    environments: Sequence[EnvironmentLike] | None = None,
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
    course = whole_course(scenario, environments)
    if environments is not None:
        table = {"agent.environments": list(map(ENVIRONMENTS.describe, course.environments))}
        scenario = validate(Scenario, overridden(scenario.model_dump(), table), "The scenario")
    if course.environments:
        if scenario.defence.score_every is None:
            scoring = scenario.defence.model_copy(update={"score_every": 1})
            scenario = scenario.model_copy(update={"defence": scoring})
        if train is not None or test is not None:
            raise InputError(
                "An agent's rows come from agent.environments. Leave train and test out."
            )
        names = names_of(scenario.members)
        corpus = agent_corpus(scenario, [names[at] for at in attackers(scenario, attacker)], course)
    corpus = corpus or load_corpus(scenario.data, scenario.seed, train, test)
    members = _present(scenario, cast(scenario, corpus, attacker))
    allowed = AllowList.read(scenario.defence.allow)
    same = identity(scenario, corpus, members, allowed) | code_hashes(steps, attacker)
    return Setup(scenario, steps, attacker, corpus, members, same, allowed, course)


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
