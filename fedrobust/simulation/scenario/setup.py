"""Stage 2 of a run: share the rows out, and choose the settings that the scenario leaves out.

``plan_run`` takes what stage 1 has read (``inputs.py``). ``prepare`` does both stages in one call.
"""

from dataclasses import dataclass
from typing import Any

from fedrobust.agents.tasks import TaskSampler
from fedrobust.aggregation.chain import Chain
from fedrobust.attacks.base import Attack
from fedrobust.errors import InputError, quote, suggest
from fedrobust.ledger.stored_settings import EPOCHS, PLANNED_DEFAULTS
from fedrobust.runtimes.gossip.topology import require_graph_of
from fedrobust.screening.allow_list import AllowList
from fedrobust.settings import explicit_settings, with_settings
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.datasets import MemberDatasets, member_datasets
from fedrobust.simulation.scenario.identity import code_hashes, run_identity, test_hashes
from fedrobust.simulation.scenario.inputs import THE_SCENARIO, Inputs, read_inputs
from fedrobust.simulation.scenario.named_tests import NamedTest
from fedrobust.simulation.scenario.plans import choose_settings
from fedrobust.simulation.scenario.settings import Scenario


@dataclass(frozen=True)
class Setup:
    """All that a run needs, apart from its model."""

    scenario: Scenario
    """The scenario, with the planned settings filled in."""
    rule: Chain
    attack: Attack | None
    corpus: Corpus
    datasets: MemberDatasets
    identity: dict[str, Any]
    """The settings and the hashes that must stay the same for the run to resume."""
    allow_list: AllowList
    """What screening must not flag."""
    sampler: TaskSampler
    """The tasks of all the environments. It has no environments unless an agent is trained."""
    planned: dict[str, Any]
    """The keys that were left out, and what was chosen for them."""
    metric: str
    """The metric of ``evaluation.metric``."""
    named_tests: dict[str, NamedTest]


def prepare(scenario: Scenario, **replacements: Any) -> Setup:
    """Read a scenario and plan its run. The keyword arguments are those of ``read_inputs``."""
    return plan_run(read_inputs(scenario, **replacements))


def plan_run(inputs: Inputs) -> Setup:
    """Choose the attackers, each member's rows, and the settings that were left out."""
    scenario, corpus = inputs.scenario, inputs.corpus

    datasets = member_datasets(scenario, corpus, inputs.attack)
    _check_listed_members(scenario, datasets)
    datasets = datasets.excluding(scenario.members.excluded)
    _check_honest_members(scenario, corpus, datasets)

    # These two are chosen only along with the learning rate and the steps.
    dependent_keys = {"train.beta1", EPOCHS}
    unset = PLANNED_DEFAULTS.keys() - explicit_settings(scenario).keys() - dependent_keys
    is_imitating_agent = inputs.sampler.environments and scenario.agent.group == 1
    if unset and not is_imitating_agent:
        scenario = with_settings(scenario, choose_settings(scenario, corpus), THE_SCENARIO)

    identity = run_identity(scenario, corpus, datasets, inputs.allowed)
    identity |= code_hashes(scenario, inputs.rule, inputs.attack)
    identity |= test_hashes(inputs.named_tests)
    return Setup(
        scenario=scenario,
        rule=inputs.rule,
        attack=inputs.attack,
        corpus=corpus,
        datasets=datasets,
        identity=identity,
        allow_list=inputs.allowed,
        sampler=inputs.sampler,
        metric=inputs.metric,
        named_tests=inputs.named_tests,
        planned={
            key: identity[key]
            for key in PLANNED_DEFAULTS
            if key in inputs.left_out and identity[key] is not None
        },
    )


def _check_listed_members(scenario: Scenario, datasets: MemberDatasets) -> None:
    """Refuse a list of members that names a stranger, or that gossip cannot honour."""
    members = scenario.members
    lists = {
        "members.reviewers_only": members.reviewers_only,
        "members.private": members.private,
        "members.excluded": members.excluded,
        "privacy.members": scenario.privacy.members or [],
    }
    for key, listed in lists.items():
        unknown = set(listed) - datasets.rows.keys()
        if unknown:
            name = min(unknown)
            hint = suggest(name, datasets.rows)
            raise InputError(f"{key}: nobody is called {quote(name)}. {hint}")
    names = list(datasets.rows)
    require_graph_of(scenario.gossip, names, listeners=datasets.honest)
    if scenario.schedule.mode == "gossip" and (members.reviewers_only or members.private):
        raise InputError(
            "Peers train, and show their updates. Empty members.reviewers_only and .private."
        )


def _check_honest_members(scenario: Scenario, corpus: Corpus, datasets: MemberDatasets) -> None:
    """Refuse a run in which no honest member trains, or one has nothing to spot-check."""
    if not set(datasets.honest) - set(scenario.members.reviewers_only):
        raise InputError(
            "No honest member is left to train. Shorten members.excluded or reviewers_only."
        )
    if scenario.defence.spot_check and not all(map(corpus.answered_traffic, datasets.honest)):
        raise InputError(
            "defence.spot_check needs every honest member's traffic, with the right answers. Set "
            "data.unanswered, or give each organisation an unanswered file."
        )
