"""Success against a task's length, for the agents of ``agents/learning``."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.agents import long_tasks
from benchmarks.agents.learning import CELLS as METHODS, SEEDS, gone_on
from benchmarks.common.cells import FULL, Cells, Results, tasks_of
from benchmarks.common.measuring import RUNS, publish, table


class Tools(NamedTuple):
    """Each seed has ``whole`` tasks that run to their end, and ``more`` that stop at ``cut``."""

    flakiness: float
    whole: int
    more: int
    cut: int


QUESTIONS, LENGTHS = 50, (8, 16, 32, 64, 128, 200)
TOOLS = {
    "flaky": Tools(0.1, 200 if FULL else 16, 0 if FULL else 52, cut=32),
    "sound": Tools(0.0, 200 if FULL else 4, 0 if FULL else 12, cut=96),
}
LONG = {
    "agent.harder": [{"length": QUESTIONS}],
    "agent.episodes": 24 if FULL else 8,
    "agent.max_steps": 32,
}
AGENTS = {
    "long": ("**Beginnings of long tasks**", LONG),
    "own": ("**Own episodes**", METHODS["own"][1]),
    "experts": METHODS["experts"],
}
CELLS = [
    f"{agent}-{name}{part}"
    for name, agents in {"flaky": ["own", "experts"], "sound": [*AGENTS]}.items()
    for agent in agents
    for part in ("", "-cut")[: 1 + bool(TOOLS[name].more)]
]
METHOD = f"""\
The agents of [the learning benchmark](agent-learning.md), whose experts show tasks of 8 steps.
One more goes on from the same start for as many steps, and tries tasks of {QUESTIONS} questions
with sound tools. It gets {LONG["agent.max_steps"]} steps for each, so it learns only beginnings.

Each seed has its own held-out tasks of {QUESTIONS} questions, which take four steps each. The
first questions of such a task stand for a shorter one. With flaky tools, one call in ten meets
a busy tool, and its repeat is not counted in the length.

Tests are greedy, and hide no error. On a CPU, most episodes multiply in bf16 and are stopped at
{TOOLS["flaky"].cut} steps, or {TOOLS["sound"].cut} with sound tools. So a rate is the
Kaplan–Meier estimate, with its 95% log-log interval. It pools the seeds' episodes, and leaves out
how the seeds differ. A row that is not here was not run."""


def measured(cell: str, seed: int, _: Path) -> dict[str, Any]:
    agent, name, *short = cell.split("-")
    policy, learner = gone_on(AGENTS[agent][1], seed, RUNS / "agent-learning" / f"{agent}-{seed}")
    tools = TOOLS[name]
    tasks, cut = (tools.more, tools.cut) if short else (tools.whole, None)
    with learner.forward.linears.mixed_precision() if short else nullcontext():
        found = long_tasks.measured(policy, QUESTIONS, tools.flakiness, tasks_of(seed, tasks), cut)
    return found | {"cut": cut}


def survival(results: Sequence[dict[str, Any]]) -> Any:
    """The Kaplan–Meier estimate of the share of episodes that get through so many steps."""
    ends = [(steps, each.get("cut") or LENGTHS[-1]) for each in results for steps in each["steps"]]
    failed = [steps + 1 for steps, most in ends if steps < most]
    stopped = [most for steps, most in ends if steps >= most]
    return stats.ecdf(stats.CensoredData(failed, right=stopped)).sf


def halving(results: Sequence[dict[str, Any]]) -> int:
    """The longest task that at least half of the episodes solve."""
    lengths = np.arange(0, LENGTHS[-1] + 1, long_tasks.STEPS_IN_A_QUESTION)
    return int(lengths[survival(results).evaluate(lengths).round(9) >= 0.5].max())


def rates(results: Sequence[dict[str, Any]]) -> list[str]:
    """At each of ``LENGTHS``. A rate of 0 or 1 has no interval."""
    curve = survival(results)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        bounds = curve.confidence_interval(method="log-log")
    columns = (each.evaluate(LENGTHS) for each in (curve, bounds.low, bounds.high))
    return [
        f"{rate:.2f}" + f" ({low:.2f}–{high:.2f})" * bool(0 < rate < 1)
        for rate, low, high in zip(*columns, strict=True)
    ]


def write(results: Results, machine: str) -> None:
    pooled: Results = defaultdict(list)
    for cell, own in results.items():
        agent, name, *_ = cell.split("-")
        pooled[f"{AGENTS[agent][0]}, {name} tools"] += own

    def row(name: str, own: list[dict[str, Any]]) -> list[object]:
        whole = sum(len(each["steps"]) for each in own if not each.get("cut"))
        episodes = f"{sum(len(each['steps']) for each in own)} ({whole})"
        seeds = ([each for each in own if each["seed"] == seed] for seed in SEEDS)
        each_seed = ", ".join(str(halving(each)) for each in seeds if each)
        return [name, episodes, halving(own), each_seed, *rates(own)]

    header = ["Agent", "Episodes (not stopped)", "Half succeed up to", "By seed"]
    header += [f"{length} steps" for length in LENGTHS]
    publish(
        "agent-lengths",
        "Agents on long tasks",
        METHOD,
        table(header, starmap(row, pooled.items())),
        "## Why long episodes fail",
        long_tasks.causes_table(pooled),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-lengths", CELLS, measured, SEEDS).main(write)
