"""A scenario checked and made ready, so that bad input fails before any model loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fedrobust.agents.environments.named import ENVIRONMENTS, EnvironmentLike
from fedrobust.agents.tasks import TaskSampler
from fedrobust.aggregation import chain
from fedrobust.aggregation.filters import FILTERS
from fedrobust.attacks import named
from fedrobust.attacks.base import Attack
from fedrobust.attacks.network import OnGossip
from fedrobust.data.organisations import Organisations
from fedrobust.data.reader import Source
from fedrobust.errors import InputError, quote, suggest
from fedrobust.federation.defence import ChosenDefence
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import (
    PLANNED,
    READING,
    REVIEW,
    SCREEN,
    SHARES,
    recorded_plan,
    stored_scenario,
)
from fedrobust.runtimes.gossip.topology import assess, gossip_defence, require_reviewable
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import changed, given
from fedrobust.simulation.scenario.corpus import Corpus, agent_corpus, load_corpus, task_sampler
from fedrobust.simulation.scenario.datasets import MemberDatasets, attackers, member_datasets
from fedrobust.simulation.scenario.identity import code_hashes, identity
from fedrobust.simulation.scenario.partition import names_of
from fedrobust.simulation.scenario.plans import plan_for
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training.metrics import PREFERENCE, known_metric, metric_for
from fedrobust.training.objectives import objective_for, require_built_in, rows_for
from fedrobust.training.privacy.budget import require_accountant

S = TypeVar("S", bound=Scenario)

_SOURCE = "The scenario"


@dataclass(frozen=True)
class Setup:
    """A scenario with its rule, attack and data resolved."""

    scenario: Scenario
    rule: chain.Chain
    attack: Attack | None
    corpus: Corpus
    datasets: MemberDatasets
    identity: dict[str, Any]
    allowed: AllowList
    sampler: TaskSampler
    planned: dict[str, Any]
    """The keys that were left out, and what was chosen for them."""


def prepare(
    scenario: Scenario,
    *,
    rule: chain.RuleLike = None,
    attack: named.AttackLike = None,
    train: Source | None = None,
    test: Source | None = None,
    organisations: Organisations | None = None,
    corpus: Corpus | None = None,
    environments: Sequence[EnvironmentLike] | None = None,
    recorded: Mapping[str, Any] | None = None,
) -> Setup:
    """Whatever is given replaces the scenario's own. ``recorded`` is a stored run's plan."""
    left_out = (
        PLANNED.keys() - given(scenario).keys() - (set() if rule is None else {"defence.rule"})
    )
    free = left_out | ({READING, REVIEW, SCREEN, SHARES} - given(scenario).keys())
    restored = {key: value for key, value in (recorded or {}).items() if key in free}
    scenario = changed(scenario, restored, _SOURCE)
    read_corpus = partial(
        load_corpus, scenario.data, scenario.seed, spot_checks=bool(scenario.defence.spot_check)
    )
    if organisations is not None or scenario.data.organisations is not None:
        corpus = corpus or read_corpus(train, test, organisations)
        scenario = with_members(scenario, list(corpus.tests))
    steps = checked_rule(scenario, scenario.defence.rule if rule is None else rule)
    attack_name, attacker = named.attack(scenario.attack.name if attack is None else attack)
    if isinstance(attacker, OnGossip) and scenario.schedule.mode != "gossip":
        raise InputError(f'{attack_name} attacks gossip. Set schedule.mode = "gossip".')
    known_metric(scenario.evaluation.metric)
    objective_for(scenario.train.objective)
    if scenario.privacy.epsilon:
        require_accountant("privacy.epsilon")
        require_built_in(scenario.train.objective)
    resolved: dict[str, Any] = {
        "defence.filters": [
            name
            for name in steps.filters
            if name not in FILTERS.builtins or name in scenario.defence.filters
        ],
        "defence.rule": str(steps),
        "defence.f": steps.f,
        "defence.review": _defence(scenario, steps).reviews,
        "attack.name": attack_name,
    }
    sampler = task_sampler(scenario, environments)
    if environments is not None:
        resolved["agent.environments"] = list(map(ENVIRONMENTS.describe, sampler.environments))
    may_score = scenario.members.share_updates is not False
    if sampler.environments and may_score and scenario.defence.score_every is None:
        resolved["defence.score_every"] = 1
    scenario = changed(scenario, resolved, _SOURCE)
    if sampler.environments:
        if train is not None or test is not None:
            raise InputError(
                "An agent's rows come from agent.environments. Leave train and test out."
            )
        names = names_of(scenario.members)
        corpus = agent_corpus(
            scenario, [names[at] for at in attackers(scenario, attacker)], sampler
        )
    corpus = corpus or read_corpus(train, test)
    rows_for(scenario.train.objective, corpus.train)
    if scenario.evaluation.metric == PREFERENCE:
        for test in corpus.tests.values() or [corpus.test]:
            metric_for(PREFERENCE, test)
    members = _present(scenario, member_datasets(scenario, corpus, attacker))
    if scenario.defence.spot_check and not all(map(corpus.answered_traffic, members.honest)):
        raise InputError(
            "defence.spot_check needs every honest member's traffic, with the right answers. Set "
            "data.unanswered, or give each organisation an unanswered file."
        )
    allowed = AllowList.read(scenario.defence.allow)
    if PLANNED.keys() - given(scenario).keys() - {"train.beta1"} and not sampler.environments:
        scenario = changed(scenario, plan_for(scenario, corpus), _SOURCE)
    same = identity(scenario, corpus, members, allowed) | code_hashes(steps, attacker)
    planned = {key: same[key] for key in PLANNED if key in left_out}
    return Setup(scenario, steps, attacker, corpus, members, same, allowed, sampler, planned)


def recorded_in(folder: Path | None) -> dict[str, Any]:
    """The plan of the run in ``folder``, if there is one, and its defaults that have changed."""
    if not (history := History.find(folder) if folder else None):
        return {}
    stored = stored_scenario(history.start)
    defaults = {
        READING: stored["data"]["reading"],
        REVIEW: stored["defence"].get("review", False),
        SCREEN: stored["defence"].get("screen", False),
        SHARES: stored["members"].get("share_updates", True),
    }
    return recorded_plan(history.start) | defaults


def with_members(scenario: S, names: list[str]) -> S:
    """``scenario`` with these organisations as its members."""
    keys, own = {"members.count": len(names), "members.names": names}, given(scenario)
    for key in (key for key in keys if own.get(key) not in (None, keys[key])):
        raise InputError(
            f"data.organisations sets {key} to {quote(keys[key])}. Leave that key out. To run "
            "without some organisations, list them in members.excluded."
        )
    return changed(scenario, keys, _SOURCE)


def _defence(scenario: Scenario, rule: chain.Chain) -> ChosenDefence:
    count = scenario.members.count
    if scenario.schedule.mode == "gossip":
        require_reviewable(scenario.defence, scenario.gossip, count)
        return gossip_defence(scenario.defence, scenario.gossip, rule, count)
    return scenario.defence.for_roster(rule, count)


def _present(scenario: Scenario, everyone: MemberDatasets) -> MemberDatasets:
    members = scenario.members
    keys = ("reviewers_only", "private", "excluded")
    listed = {f"members.{key}": getattr(members, key) for key in keys}
    for key, names in (listed | {"privacy.members": scenario.privacy.members or ()}).items():
        for name in sorted(set(names) - everyone.rows.keys()):
            raise InputError(
                f"{key}: nobody is called {quote(name)}. {suggest(name, everyone.rows)}"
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
    """``rule``, with the scenario's filters, and its ``f`` unless the rule has its own."""
    steps, count = chain.rule(rule), scenario.members.count
    steps = chain.rule(steps, f=scenario.defence.f) if steps.f is None else steps
    if scenario.schedule.mode == "gossip":
        assess(scenario.gossip, steps, count, scenario.rounds)
    else:
        scenario.schedule.require(steps, count)
    return _defence(scenario, steps).rule
