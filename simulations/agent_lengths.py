"""Success against a task's length, for the agents of ``agent_learning``."""

from itertools import starmap
from pathlib import Path
from typing import Any

from simulations import long_tasks
from simulations.agent_learning import SEEDS, gone_on
from simulations.cells import FULL, Cells, Results, rate, tasks_of
from simulations.measuring import publish, table
from simulations.tasks import RUNS

QUESTIONS, LENGTHS = 50, (8, 16, 32, 64, 128, 200)
FLAKY, SOUND = (0.1, 200 if FULL else 16), (0.0, 200 if FULL else 4)
"""The tools' flakiness, and the tasks for each seed."""
CELLS = {
    "own-flaky": ("**Own episodes**, flaky tools", "own", FLAKY),
    "experts-flaky": ("Experts alone, flaky tools", "experts", FLAKY),
    "own-sound": ("**Own episodes**, sound tools", "own", SOUND),
    "experts-sound": ("Experts alone, sound tools", "experts", SOUND),
}
METHOD = f"""\
The agents of [the learning benchmark](agent-learning.md), whose experts show tasks of 8 steps.
Each seed has its own held-out tasks of {QUESTIONS} questions, which take four steps each. The
first questions of such a task stand for a shorter one. With flaky tools, one call in ten meets
a busy tool, and its repeat is not counted in the length.

Tests are greedy, and hide no error. The seeds' episodes are pooled, and a rate has its 95%
Wilson interval, which leaves out how the seeds differ. A row that is not here was not run."""


def measured(cell: str, seed: int, _: Path) -> dict[str, Any]:
    __, method, (flakiness, tasks) = CELLS[cell]
    policy, _tokens = gone_on(method, seed, RUNS / "agent-learning" / f"{method}-{seed}")
    return long_tasks.measured(policy, QUESTIONS, flakiness, tasks_of(seed, tasks))


def write(results: Results, machine: str) -> None:
    def row(cell: str, own: list[dict[str, Any]]) -> list[object]:
        pooled = [reached for each in own for reached in each["steps"]]
        rates = (rate([long_tasks.solved(pooled, length)]) for length in LENGTHS)
        each_seed = ", ".join(str(long_tasks.halving(each["steps"])) for each in own)
        return [CELLS[cell][0], len(pooled), long_tasks.halving(pooled), each_seed, *rates]

    header = ["Agent", "Episodes", "Half succeed up to", "By seed"]
    header += [f"{length} steps" for length in LENGTHS]
    publish(
        "agent-lengths",
        "Agents on long tasks",
        METHOD,
        table(header, starmap(row, results.items())),
        "## Why long episodes fail",
        long_tasks.causes_table({CELLS[cell][0]: own for cell, own in results.items()}),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-lengths", [*CELLS], measured, SEEDS).main(write)
