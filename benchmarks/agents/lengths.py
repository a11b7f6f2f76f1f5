"""Success against a task's length, for the agents of ``agents/learning``."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.agents import long_tasks
from benchmarks.agents.learning import CELLS as METHODS, SEEDS, Method, train_agent
from benchmarks.common.cells import ON_GPU, Cells, Result, Results, held_out_tasks
from benchmarks.common.measuring import RUNS, publish, table


class Tools(NamedTuple):
    """How reliable the tools are, and how many tasks each seed tests with them."""

    flakiness: float
    whole_tasks: int
    """Tasks that run to their end."""
    cut_tasks: int
    """Further tasks, which are stopped after ``cut`` steps to save time."""
    cut: int


QUESTIONS = 50
LENGTHS = (8, 16, 32, 64, 128, 200)
if ON_GPU:
    TOOLS = {
        "flaky": Tools(flakiness=0.1, whole_tasks=200, cut_tasks=0, cut=32),
        "sound": Tools(flakiness=0.0, whole_tasks=200, cut_tasks=0, cut=96),
    }
else:
    TOOLS = {
        "flaky": Tools(flakiness=0.1, whole_tasks=16, cut_tasks=52, cut=32),
        "sound": Tools(flakiness=0.0, whole_tasks=4, cut_tasks=12, cut=96),
    }
LONG = {
    "agent.harder": [{"length": QUESTIONS}],
    "agent.episodes": 24 if ON_GPU else 8,
    "agent.max_steps": 32,
}
AGENTS = {
    "long": Method("**Beginnings of long tasks**", LONG),
    "own": Method("**Own episodes**", METHODS["own"].keys),
    "experts": METHODS["experts"],
}
AGENTS_BY_TOOLS = {"flaky": ["own", "experts"], "sound": list(AGENTS)}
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


def list_cells() -> list[str]:
    """Name the cells, as ``AGENT-TOOLS`` for whole tasks and ``AGENT-TOOLS-cut`` for the others."""
    cells = []
    for tools, agents in AGENTS_BY_TOOLS.items():
        for agent in agents:
            cells.append(f"{agent}-{tools}")
            if TOOLS[tools].cut_tasks:
                cells.append(f"{agent}-{tools}-cut")
    return cells


def measure(cell: str, seed: int, _folder: Path) -> Result:
    agent, tools_name, *cut_suffix = cell.split("-")
    policy, _ = train_agent(AGENTS[agent], seed, RUNS / "agent-learning" / f"{agent}-{seed}")
    tools = TOOLS[tools_name]
    if not cut_suffix:
        tasks = held_out_tasks(seed, tools.whole_tasks)
        return long_tasks.measure(policy, QUESTIONS, tools.flakiness, tasks) | {"cut": None}
    tasks = held_out_tasks(seed, tools.cut_tasks)
    result = long_tasks.measure(policy, QUESTIONS, tools.flakiness, tasks, tools.cut)
    return result | {"cut": tools.cut}


def estimate_survival(runs: Sequence[Result]) -> Any:
    """The Kaplan–Meier estimate of the share of episodes that get through so many steps."""
    failed_at = []
    stopped_at = []
    for run in runs:
        limit = run.get("cut") or LENGTHS[-1]
        for steps in run["steps"]:
            if steps < limit:
                failed_at.append(steps + 1)
            else:
                stopped_at.append(limit)
    return stats.ecdf(stats.CensoredData(failed_at, right=stopped_at)).sf


def longest_half_solved(runs: Sequence[Result]) -> int:
    """The length of the longest task that at least half of the episodes solve."""
    lengths = np.arange(0, LENGTHS[-1] + 1, long_tasks.STEPS_IN_A_QUESTION)
    rates = estimate_survival(runs).evaluate(lengths).round(9)
    return int(lengths[rates >= 0.5].max())


def format_rates(runs: Sequence[Result]) -> list[str]:
    """Format the rate of success at each of ``LENGTHS``. A rate of 0 or 1 has no interval."""
    curve = estimate_survival(runs)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        bounds = curve.confidence_interval(method="log-log")
    rates = curve.evaluate(LENGTHS)
    lows = bounds.low.evaluate(LENGTHS)
    highs = bounds.high.evaluate(LENGTHS)
    columns = []
    for rate, low, high in zip(rates, lows, highs, strict=True):
        text = f"{rate:.2f}"
        if 0 < rate < 1:
            text += f" ({low:.2f}–{high:.2f})"
        columns.append(text)
    return columns


def _table_row(label: str, runs: list[Result]) -> list[object]:
    episodes = sum(len(run["steps"]) for run in runs)
    not_stopped = sum(len(run["steps"]) for run in runs if not run.get("cut"))
    by_seed = []
    for seed in SEEDS:
        seed_runs = [run for run in runs if run["seed"] == seed]
        if seed_runs:
            by_seed.append(str(longest_half_solved(seed_runs)))
    counts = f"{episodes} ({not_stopped})"
    return [label, counts, longest_half_solved(runs), ", ".join(by_seed), *format_rates(runs)]


def write_page(results: Results, machine: str) -> None:
    pooled: Results = defaultdict(list)
    for cell, runs in results.items():
        agent, tools, *_ = cell.split("-")
        pooled[f"{AGENTS[agent].label}, {tools} tools"] += runs

    header = ["Agent", "Episodes (not stopped)", "Half succeed up to", "By seed"]
    header += [f"{length} steps" for length in LENGTHS]
    rows = [_table_row(label, runs) for label, runs in pooled.items()]
    publish(
        "agent-lengths",
        "Agents on long tasks",
        METHOD,
        table(header, rows),
        "## Why long episodes fail",
        long_tasks.causes_table(pooled),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-lengths", list_cells(), measure, SEEDS).main(write_page)
