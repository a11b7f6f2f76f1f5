"""What a simulation tells people before it trains: its plan, its defence, and how long it takes."""

from statistics import fmean

from fedrobust.aggregation.chain import Chain
from fedrobust.ledger.summary_warnings import NO_DEFENCE
from fedrobust.simulation.scenario.corpus import Corpus
from fedrobust.simulation.scenario.plans import (
    forward_operations,
    model_size,
    rows_per_step,
    workload_of,
)
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.planning import (
    ModelSize,
    describe_duration,
    member_steps,
    operations_per_second,
)

_DISTILLING_COST = 3
"""What distilling costs a member, as a multiple of its training in the rounds."""
_MERGE_SECONDS = 0.012
"""What a merge takes for each member and each adapted layer, at a width of ``_MERGE_WIDTH``."""
_MERGE_WIDTH = 2048
_LAYER_SECONDS = 0.001
"""What a GPU takes to run a layer, on however few tokens."""


def describe_plan(setup: Setup, rule: Chain, rounds_done: int) -> list[str]:
    """Lines for people, on the rounds that are left and on the work after them."""
    scenario = setup.scenario
    train = scenario.train
    member_count = len(setup.datasets.rows)
    size = model_size(scenario)
    adapted_layers = round(size.adapted_layer_share(scenario.lora.top_layers) * size.layers)
    new_adapter = f"LoRA of rank {scenario.lora.rank} on {adapted_layers} of {size.layers} layers"
    device = "GPU" if size.on_gpu else "CPU"

    lines = [
        f"Plan: {member_count} members tune {scenario.model.name} on a {device}, "
        f"with {scenario.model.adapter or new_adapter}.",
        f"{scenario.rounds} rounds of {train.steps} steps of {rows_per_step(scenario)} rows of up "
        f"to {scenario.model.max_length:,} tokens, at a learning rate of {train.learning_rate:g} "
        f"and beta1 of {train.beta1:g}. Server step: {_describe_server_step(scenario)}.",
    ]
    if scenario.agent.environments and scenario.agent.episodes:
        lines.append(_describe_practice(setup))
    steps = _steps_by_member(setup)
    if set(steps) != {train.steps}:
        lines.append(f"Members size their steps to their rows: {min(steps)} to {max(steps)}.")
    if setup.planned and not scenario.agent.environments:
        lines += _describe_unused_rows(setup, steps)
    if setup.planned:
        lines.append(f"Left out, and so chosen: {', '.join(setup.planned)}.")
    if not scenario.agent.environments:  # the time of rollouts cannot be foreseen
        seconds = _estimate_seconds(scenario, setup.corpus, size, rounds_done, fmean(steps))
        lines.append(f"Estimated time: {describe_duration(seconds)}.")

    f = rule.tolerated(member_count)
    filters = ", ".join(rule.filters) or "none"
    lines.append(f"Defence: {rule}, with f = {f}. Filters: {filters}.")
    if f == 0:
        lines.append(f"Warning: {NO_DEFENCE}")
    return lines


def _steps_by_member(setup: Setup) -> list[int]:
    """Each honest member's steps in a round, if each of its rows is one sequence."""
    scenario = setup.scenario
    row_counts = [len(setup.datasets.rows[name]) for name in setup.datasets.honest]
    return [
        member_steps(scenario.train, scenario.rounds, count / rows_per_step(scenario))
        for count in row_counts
    ]


def _describe_unused_rows(setup: Setup, steps: list[int]) -> list[str]:
    """A line on the share of the rows that is trained on, unless that is all of them."""
    scenario = setup.scenario
    if scenario.privacy.epsilon:  # DP-SGD makes its own five epochs
        return []
    row_counts = [len(setup.datasets.rows[name]) for name in setup.datasets.honest]
    used = sum(
        min(count, scenario.rounds * own_steps * rows_per_step(scenario))
        for count, own_steps in zip(row_counts, steps, strict=True)
    )
    if used == sum(row_counts):
        return []
    return [f"This trains on {used:,} of {sum(row_counts):,} rows. train.epochs = 1 takes all."]


def _estimate_seconds(
    scenario: Scenario, corpus: Corpus, size: ModelSize, rounds_done: int, mean_steps: float
) -> float:
    workload = workload_of(scenario, corpus)
    top_layers = scenario.lora.top_layers
    adapted_share = size.adapted_layer_share(top_layers)
    rounds_left = scenario.rounds - rounds_done

    # Training. Each baseline costs as much as all the rounds do.
    baselines = len(scenario.evaluation.baselines)
    if scenario.writes_personal and "alone" not in scenario.evaluation.baselines:
        baselines += 1
    extra_runs = baselines
    if scenario.writes_personal and scenario.defence.distil is not False:
        extra_runs += _DISTILLING_COST
    rows_per_round = mean_steps * rows_per_step(scenario)
    rows_trained = (rounds_left + extra_runs * scenario.rounds) * rows_per_round
    training = workload.operations(size, top_layers, rows_trained)

    # Testing. After the first pass over the test rows, a pass runs only the adapted layers.
    # Generating a model's answers costs two more whole passes.
    answering_models = 0
    if scenario.scores_organisations:
        answering_models = 2 + baselines  # the base model and the shared adapter are the two
        if scenario.keeps_best:
            answering_models += 1
    evaluations = 1 + answering_models
    if scenario.evaluation.every:
        evaluations += rounds_left // scenario.evaluation.every
    # Generating one model's answers is counted as two forward passes over the test rows.
    passes = 1 + evaluations * adapted_share + 2 * answering_models
    testing = forward_operations(size, workload, len(corpus.test)) * passes

    seconds = (training + testing) / operations_per_second(size.device, size.width)
    merged_layers = rounds_left * workload.members * adapted_share * size.layers
    seconds += _MERGE_SECONDS * merged_layers * size.width / _MERGE_WIDTH
    if size.on_gpu:
        generation_steps = workload.members * answering_models * workload.tokens
        seconds += _LAYER_SECONDS * size.layers * generation_steps
    return seconds


def _describe_practice(setup: Setup) -> str:
    agent, seed_rounds = setup.scenario.agent, setup.sampler.seed_rounds
    if setup.scenario.rounds <= seed_rounds:
        return "The agent only copies its expert. To practise, it needs over agent.seed_rounds."
    method = "and imitates its successes"
    if agent.group > 1:
        method = f"{agent.group} for each task. GRPO then sets the steps, and a lower learning rate"
    return f"From round {seed_rounds + 1}, the agent plays {agent.episodes} episodes, {method}."


def _describe_server_step(scenario: Scenario) -> str:
    if scenario.schedule.server_step:
        return str(scenario.schedule.server_step)
    if scenario.schedule.mode != "async" and scenario.defence.rule in ("auto", "even"):
        return "chosen at the first merge"
    return "1"
