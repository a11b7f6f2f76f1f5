"""Stage 1 of a run: check a scenario, look up what it names, and read its rows.

Bad input fails here or in ``setup.py``, before any model loads and before anything is written.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from fedrobust.errors import InputError, quote
from fedrobust.federation.defence import ChosenDefence
from fedrobust.hiding.space import require_hideable
from fedrobust.ledger.history import History
from fedrobust.ledger.stored_settings import (
    PLANNED_DEFAULTS,
    READING,
    REVIEW,
    SCREEN,
    SHARE_UPDATES,
    TRANSPORT,
    recorded_defaults,
    recorded_plan,
)
from fedrobust.member.methods import method_for, require_suitable
from fedrobust.runtimes.gossip.topology import (
    describe_tolerance,
    gossip_defence,
    require_reviewable,
)
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import explicit_settings, with_settings
from fedrobust.simulation.scenario.agent_tasks import agent_corpus
from fedrobust.simulation.scenario.corpus import Corpus, load_corpus, task_sampler
from fedrobust.simulation.scenario.datasets import attacker_indices
from fedrobust.simulation.scenario.named_tests import NamedTest, read_named_tests
from fedrobust.simulation.scenario.objects import Objects
from fedrobust.simulation.scenario.partition import member_names
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training.graders import needs_expected_answers
from fedrobust.training.metrics import AUTO, metric_for
from fedrobust.training.objectives import objective_for, require_built_in, rows_for
from fedrobust.training.privacy.budget import require_accountant

S = TypeVar("S", bound=Scenario)

THE_SCENARIO = "The scenario"
"""What error messages call a scenario whose file is not known."""


@dataclass(frozen=True)
class Inputs:
    """A checked scenario, with its rows and with the objects that its settings name."""

    scenario: Scenario
    rule: chain.Chain
    attack: Attack | None
    corpus: Corpus
    allowed: AllowList
    sampler: TaskSampler
    left_out: set[str]
    """The keys that a plan can choose, and that the user did not set."""
    metric: str
    """The metric of ``evaluation.metric``."""
    named_tests: dict[str, NamedTest]


def read_inputs(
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
    objects: Objects | None = None,
) -> Inputs:
    """Check ``scenario`` and read its rows. Any argument that is given replaces its setting.

    Args:
        corpus: Rows that have been read already.
        recorded: The settings that a stored run chose, from ``recorded_settings``.
        objects: What the scenario's keys held in place of names. The other arguments replace these.
    """
    objects = objects or Objects()
    if rule is None:
        rule = objects.rule
    if attack is None:
        attack = objects.attack
    left_out = PLANNED_DEFAULTS.keys() - explicit_settings(scenario).keys()
    if rule is not None:
        left_out.discard("defence.rule")
    scenario = _with_recorded(scenario, recorded or {}, left_out)
    spot_checks = bool(scenario.defence.spot_check)

    # Organisations are read first, because the rule is checked against the number of members.
    if organisations is not None or scenario.data.organisations is not None:
        corpus = corpus or load_corpus(
            scenario.data, scenario.seed, train, test, organisations, spot_checks=spot_checks
        )
        scenario = with_members(scenario, list(corpus.tests))

    full_rule = checked_rule(scenario, rule, objects.filters)
    attack_name, full_attack = named.attack(scenario.attack.name if attack is None else attack)
    if isinstance(full_attack, OnGossip) and scenario.schedule.mode != "gossip":
        raise InputError(f'{attack_name} attacks gossip. Set schedule.mode = "gossip".')
    metric = objects.metric(scenario.evaluation.metric)
    needs_expected_answers([metric])  # refuses a function that cannot be called as a metric
    _check_objective(scenario)
    sampler = task_sampler(scenario, environments)

    # The ledger stores the scenario, so its settings must name what will really run.
    resolved = _defence_settings(scenario, full_rule, is_agent=bool(sampler.environments))
    resolved["attack.name"] = attack_name
    for key, value in sampler.settings.model_dump(exclude_unset=True).items():
        resolved[f"agent.{key}"] = value
    if environments is not None:
        resolved["agent.environments"] = list(map(ENVIRONMENTS.describe, sampler.environments))
    scenario = with_settings(scenario, resolved, THE_SCENARIO)

    if sampler.environments:
        if train is not None or test is not None:
            raise InputError(
                "An agent's rows come from agent.environments. Leave train and test out."
            )
        names = member_names(scenario.members)
        attackers = [names[index] for index in attacker_indices(scenario, full_attack)]
        corpus = agent_corpus(scenario, attackers, sampler)
    elif corpus is None:
        corpus = load_corpus(scenario.data, scenario.seed, train, test, spot_checks=spot_checks)
    _check_rows(scenario, corpus, metric)
    named_tests = read_named_tests(scenario, corpus, objects)

    allowed = AllowList.read(scenario.defence.allow)
    return Inputs(
        scenario, full_rule, full_attack, corpus, allowed, sampler, left_out, metric, named_tests
    )


def recorded_settings(folder: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The settings that the run in ``folder`` keeps when it resumes. Empty, if there is no run.

    They are its plan, and the settings whose defaults differ between releases.
    """
    history = None if folder is None else History.find(Path(folder))
    if history is None:
        return {}
    return recorded_plan(history.start) | recorded_defaults(history.start)


def with_members(scenario: S, names: list[str]) -> S:
    """``scenario``, with these organisations as its members."""
    member_settings = {"members.count": len(names), "members.names": names}
    user_settings = explicit_settings(scenario)
    for key, value in member_settings.items():
        if user_settings.get(key) not in (None, value):
            raise InputError(
                f"data.organisations sets {key} to {quote(value)}. Leave that key out. To run "
                "without some organisations, list them in members.excluded."
            )
    return with_settings(scenario, member_settings, THE_SCENARIO)


def checked_rule(
    scenario: Scenario, rule: chain.RuleLike, filters: Sequence[Any] = ()
) -> chain.Chain:
    """``rule`` with the scenario's filters, and with its ``f`` unless the rule has one.

    If ``rule`` is None, it is the scenario's. It also gets any further ``filters``.
    Raises ``InputError`` if the rule cannot run with the scenario's members and schedule.
    """
    full_rule = chain.rule(scenario.defence.rule if rule is None else rule, filters=filters)
    if full_rule.f is None:
        full_rule = chain.rule(full_rule, f=scenario.defence.f)
    if scenario.schedule.mode == "gossip":
        describe_tolerance(scenario.gossip, full_rule, scenario.members.count, scenario.rounds)
    else:
        scenario.schedule.require(full_rule, scenario.members.count)
        _check_sample(scenario, full_rule)
    method = scenario.train.method
    if method:
        can_reply = scenario.schedule.mode != "gossip"
        require_suitable(
            method,
            method_for(method),
            scenario.lora,
            scenario.members.ranks or (),
            flat=full_rule.flat,
            can_reply=can_reply,
        )
    full_rule = _choose_defence(scenario, full_rule).rule
    if scenario.privacy.hide_updates:
        require_hideable(full_rule, scenario.members.count)
    return full_rule


def _check_sample(scenario: Scenario, rule: chain.Chain) -> None:
    sampled, count = scenario.members.sampled, scenario.members.count
    if sampled is None:
        return
    if sampled > count:
        raise InputError(f"members.sampled is {sampled}, and there are {count} members. Lower it.")
    if (scenario.schedule.quorum or 0) > sampled:
        raise InputError("schedule.quorum is more than members.sampled. Lower it.")
    if not rule.serves(sampled, 0):
        raise InputError(
            f"{rule} cannot merge {sampled} update(s). Raise members.sampled, or choose another "
            "defence.rule."
        )


def _with_recorded(scenario: Scenario, recorded: Mapping[str, Any], left_out: set[str]) -> Scenario:
    """Fill in a stored run's settings, wherever the user has not set them."""
    unset = left_out | (
        {READING, REVIEW, SCREEN, SHARE_UPDATES, TRANSPORT} - explicit_settings(scenario).keys()
    )
    restored = {key: value for key, value in recorded.items() if key in unset}
    return with_settings(scenario, restored, THE_SCENARIO)


def _choose_defence(scenario: Scenario, rule: chain.Chain) -> ChosenDefence:
    member_count = scenario.members.count
    if scenario.schedule.mode == "gossip":
        require_reviewable(scenario.defence, scenario.gossip, member_count)
        return gossip_defence(scenario.defence, scenario.gossip, rule, member_count)
    return scenario.defence.for_roster(rule, member_count)


def _defence_settings(scenario: Scenario, rule: chain.Chain, *, is_agent: bool) -> dict[str, Any]:
    """The ``[defence]`` keys that describe ``rule``, and the review that goes with it."""
    settings: dict[str, Any] = {
        "defence.filters": [
            name
            for name in rule.filters
            if name not in FILTERS.builtins or name in scenario.defence.filters
        ],
        "defence.rule": str(rule),
        "defence.f": rule.f,
        "defence.review": _choose_defence(scenario, rule).reviews,
    }
    may_share_updates = (
        scenario.members.share_updates is not False and not scenario.privacy.hide_updates
    )
    if is_agent and may_share_updates and scenario.defence.score_every is None:
        settings["defence.score_every"] = 1
    return settings


def _check_objective(scenario: Scenario) -> None:
    """Each call raises ``InputError`` for a name that is unknown, or that cannot be used."""
    objective_for(scenario.train.objective)
    if scenario.privacy.epsilon:
        require_accountant("privacy.epsilon")
        require_built_in(scenario.train.objective)


def _check_rows(scenario: Scenario, corpus: Corpus, metric: str) -> None:
    """Each call raises ``InputError`` if the rows do not suit the objective or the metric."""
    rows_for(scenario.train.objective, corpus.train)
    if metric != AUTO:
        for test_rows in corpus.tests.values() or [corpus.test]:
            metric_for(metric, test_rows)
