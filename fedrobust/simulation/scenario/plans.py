"""A simulation's plan: the settings that it chooses, and what it says before it trains."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedrobust.ledger.resuming import MAX_LENGTH
from fedrobust.settings import given
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training.planning import (
    ModelSize,
    Workload,
    max_length_for,
    operations_per_second,
    plan,
)

_EVALUATION_SHARE, _FREE_OPERATIONS = 0.12, 1e13
"""Learning curves may cost this share of the training, or else this many operations on a CPU."""
_PRIVATE_ROUNDS = 24
"""A private member takes one step in each."""
_DISTILLING = 3
"""What distilling costs a member, as a multiple of its training in the rounds."""
_MERGE_SECONDS = 0.012
"""For each adapted layer and member."""
_LAYER_SECONDS = 0.001
"""What a GPU takes to run a layer on however few tokens."""


def plan_for(scenario: Scenario, corpus: Corpus) -> dict[str, Any]:
    """A value for each key that a run chooses. Attackers and partitions have no bearing on it."""
    size, work, own = _size(scenario), _workload(scenario, corpus), given(scenario)
    usual = {"rounds": _PRIVATE_ROUNDS} if scenario.privacy.epsilon else {}
    chosen = plan(usual | own, _batch(scenario), size, work)
    top, rounds = chosen["lora.top_layers"], chosen["rounds"]
    training = work.operations(size, top, rounds * chosen["train.steps"] * _batch(scenario))
    curve = rounds * _reading(size, work, len(corpus.test)) * size.adapted(top)
    every = 1 if size.on_gpu else curve / max(_EVALUATION_SHARE * training, _FREE_OPERATIONS)
    chosen["evaluation.every"] = own.get("evaluation.every", min(rounds, math.ceil(every)))
    chosen[MAX_LENGTH] = own.get(MAX_LENGTH) or _max_length(scenario, corpus)
    return chosen


def describe_plan(
    scenario: Scenario,
    corpus: Corpus,
    datasets: MemberDatasets,
    planned: Mapping[str, Any],
    done: int,
) -> Iterator[str]:
    """Lines for people. ``done`` is how many rounds are already stored."""
    size, train, top = _size(scenario), scenario.train, scenario.lora.top_layers
    layers = round(size.adapted(top) * size.layers)
    adapted = f"LoRA of rank {scenario.lora.rank} on {layers} of {size.layers} layers"
    yield (
        f"Plan: {len(datasets.rows)} members tune {scenario.model.name} on a "
        f"{'GPU' if size.on_gpu else 'CPU'}, with {scenario.model.adapter or adapted}."
    )
    yield (
        f"{scenario.rounds} rounds of {train.steps} steps of {_batch(scenario)} rows of up to "
        f"{scenario.model.max_length:,} tokens, at a learning rate of {train.learning_rate:g} and "
        f"beta1 of {train.beta1:g}. Server step: "
        f"{scenario.schedule.server_step or _usual_step(scenario)}."
    )
    if planned:
        yield f"Left out, and so chosen: {', '.join(planned)}."
    if not scenario.agent.environments:  # the time of rollouts cannot be foreseen
        minutes = _seconds(scenario, corpus, size, done) / 60
        yield f"Estimated time: {_duration(minutes)}."


def _seconds(scenario: Scenario, corpus: Corpus, size: ModelSize, done: int) -> float:
    work = _workload(scenario, corpus)
    top = scenario.lora.top_layers
    evaluation = scenario.evaluation
    rounds, share = scenario.rounds - done, size.adapted(top)
    rows = scenario.train.steps * _batch(scenario)
    baselines = len(evaluation.baselines)
    if scenario.writes_personal and "alone" not in evaluation.baselines:
        baselines += 1
    more = baselines
    if scenario.writes_personal and scenario.defence.distil is not False:
        more += _DISTILLING
    training = work.operations(size, top, (rounds + more * scenario.rounds) * rows)
    answered = scenario.scores_organisations * (2 + scenario.keeps_best + baselines)
    curve = 1 + (rounds // evaluation.every if evaluation.every else 0) + answered
    reading = _reading(size, work, len(corpus.test)) * (1 + curve * share + 2 * answered)
    merging = _MERGE_SECONDS * rounds * work.members * share * size.layers * size.width / 2048
    launching = _LAYER_SECONDS * size.layers * size.on_gpu * work.members * answered * work.tokens
    speed = operations_per_second(size.device, size.width)
    return (training + reading) / speed + merging + launching


def _reading(size: ModelSize, work: Workload, rows: int) -> float:
    """The operations in a forward pass over ``rows`` rows."""
    return 2 * size.parameters * work.tokens * rows


def _duration(minutes: float) -> str:
    if minutes < 1.5:
        return "about a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:.0f} hours"


def _usual_step(scenario: Scenario) -> str:
    is_chosen = scenario.schedule.mode != "async" and scenario.defence.rule in ("auto", "even")
    return "chosen at the first merge" if is_chosen else "1"


def _size(scenario: Scenario) -> ModelSize:
    return ModelSize.of(scenario.model.name, scenario.model.revision, scenario.model.device)


def _max_length(scenario: Scenario, corpus: Corpus) -> int:
    splits = [corpus.train, corpus.test, *corpus.validation.values(), *corpus.unanswered.values()]
    rows = [row for split in splits for row in split]
    return max_length_for(scenario.model, rows, scenario.train.batch_size)


def _workload(scenario: Scenario, corpus: Corpus) -> Workload:
    count = scenario.members.count
    even = [corpus.train[start::count] for start in range(count)]
    return Workload.of(list(corpus.shares.values()) if corpus.shares else even)


def _batch(scenario: Scenario) -> int:
    return scenario.train.batch_size * scenario.train.accumulation
