"""Choose the settings that a scenario leaves out, from the size of its model and of its data."""

import math
from typing import Any

from fedrobust.ledger.stored_settings import MAX_LENGTH
from fedrobust.settings import explicit_settings
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training.planning import ModelSize, Workload, max_length_for, plan

_EVALUATION_SHARE = 0.12
"""On a CPU, the learning curves may cost this share of the training."""
_FREE_OPERATIONS = 1e13
"""They may always cost this many operations, however short the training is."""
_PRIVATE_ROUNDS = 24
"""The default number of rounds with a privacy budget. A private member takes one step in each."""


def choose_settings(scenario: Scenario, corpus: Corpus) -> dict[str, Any]:
    """A value for each key that a run plans. A value that the user has set stays as it is.

    Attackers and the partition have no bearing on the choice.
    """
    size = model_size(scenario)
    user_settings = explicit_settings(scenario)
    if scenario.agent.environments:  # most of an agent's rows are yet to be played
        return plan(user_settings, rows_per_step(scenario), size, work=None)
    workload = workload_of(scenario, corpus)
    defaults = {"rounds": _PRIVATE_ROUNDS} if scenario.privacy.epsilon else {}
    chosen = plan(defaults | user_settings, rows_per_step(scenario), size, workload)

    rounds = chosen["rounds"]
    every = 1
    if not size.on_gpu:
        top_layers = chosen["lora.top_layers"]
        rows_trained = rounds * chosen["train.steps"] * rows_per_step(scenario)
        training_cost = workload.operations(size, top_layers, rows_trained)
        test_cost = forward_operations(size, workload, len(corpus.test))
        full_curve_cost = rounds * test_cost * size.adapted_layer_share(top_layers)
        budget = max(_EVALUATION_SHARE * training_cost, _FREE_OPERATIONS)
        every = math.ceil(full_curve_cost / budget)
    chosen["evaluation.every"] = user_settings.get("evaluation.every", min(rounds, every))
    chosen[MAX_LENGTH] = user_settings.get(MAX_LENGTH) or _choose_max_length(scenario, corpus)
    return chosen


def model_size(scenario: Scenario) -> ModelSize:
    return ModelSize.of(scenario.model.name, scenario.model.revision, scenario.model.device)


def workload_of(scenario: Scenario, corpus: Corpus) -> Workload:
    """The size of the members' data. Rows that are not shared out yet count as split evenly."""
    if corpus.shares:
        return Workload.of(list(corpus.shares.values()))
    count = scenario.members.count
    return Workload.of([corpus.train[start::count] for start in range(count)])


def rows_per_step(scenario: Scenario) -> int:
    return scenario.train.batch_size * scenario.train.accumulation


def forward_operations(size: ModelSize, workload: Workload, row_count: int) -> float:
    """The floating-point operations in a forward pass over this many rows."""
    return 2 * size.parameters * workload.tokens * row_count


def _choose_max_length(scenario: Scenario, corpus: Corpus) -> int:
    splits = [corpus.train, corpus.test, *corpus.validation.values(), *corpus.unanswered.values()]
    rows = [row for split in splits for row in split]
    return max_length_for(scenario.model, rows, scenario.train.batch_size)
