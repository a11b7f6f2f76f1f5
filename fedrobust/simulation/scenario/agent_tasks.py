"""In a run that trains an agent, deal the environments out, and make each member's first rows."""

from collections.abc import Collection, Sequence

from fedrobust import seeds
from fedrobust.agents.tasks import TaskSampler
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.partition import member_names
from fedrobust.simulation.scenario.settings import Scenario


def member_samplers(
    scenario: Scenario, attackers: Collection[str], sampler: TaskSampler
) -> dict[str, TaskSampler]:
    """Narrow ``sampler``, which has every environment, to each member's own environments.

    Honest members are dealt the environments in turn, and attackers have them all. Honest members
    come first, so that adding attackers changes neither their environments nor their seeds.
    """
    names = member_names(scenario.members)
    environments = sampler.environments
    honest = [name for name in names if name not in attackers]

    dealt = {}
    for index, name in enumerate(honest):
        dealt[name] = environments[index % len(environments) :: len(honest)]
    for name in names:
        if name in attackers:
            dealt[name] = environments
    return {
        name: sampler.for_member(dealt[name], seeds.derive(scenario.seed, "tasks", index))
        for index, name in enumerate(dealt)
    }


def agent_corpus(scenario: Scenario, attackers: Sequence[str], sampler: TaskSampler) -> Corpus:
    """Episodes of ``Environment.expert`` as rows: each member's own, and held-out ones to test."""
    samplers = member_samplers(scenario, attackers, sampler)
    shares = {name: samplers[name].seed_rows() for name in member_names(scenario.members)}
    train = [row for rows in shares.values() for row in rows]
    test = sampler.expert_rows(sampler.held_out_episodes())
    return Corpus(train, test, notes=[], shares=shares)
