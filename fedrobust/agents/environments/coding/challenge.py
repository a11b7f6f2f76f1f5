"""``Challenge``: one coding task, whatever its source, and how its scripts report results."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedrobust.agents.environments.sandbox import RunResult

Files = Mapping[str, str]
"""Each file's text, by its path."""

Outcomes = dict[str, str | None]
"""By the name of each test, why it failed, or None if it passed."""

RESULTS_MARK = "\n<<<results>>>"
"""A script in the sandbox reports by printing this, followed by JSON on the same line."""


@dataclass(frozen=True)
class Fix:
    """How ``Environment.expert`` solves one subtask: replace ``old`` by ``new`` in ``path``."""

    function: str
    path: str
    old: str
    new: str
    line: int
    """``old`` is at or after this line, which counts from 1."""


@dataclass(frozen=True)
class Challenge(ABC):
    """A coding task: its goal, its files, and how it is tested and judged."""

    goal: str
    files: Files
    """The workspace as the agent first sees it."""
    fixes: Sequence[Fix]

    @abstractmethod
    def test(self, files: Files) -> Outcomes | str:
        """Run the tests that the agent can see. If they cannot run, return a text that says why."""

    @abstractmethod
    def judge(self, files: Files) -> dict[str, float]:
        """Run the hidden tests, and return each subtask's reward."""


def reported_json(run: RunResult) -> Any:
    """The JSON that a script reported, or None. Do not trust it: the agent's code can print it."""
    if RESULTS_MARK not in run.output:
        return None
    after_last_mark = run.output.rpartition(RESULTS_MARK)[2]
    try:
        return json.loads(after_last_mark.partition("\n")[0])
    except (ValueError, RecursionError):
        return None


def reported_outcomes(run: RunResult) -> Outcomes | str:
    """The outcomes that a script of tests reported, or else a text that says why there are none."""
    report = reported_json(run)
    if isinstance(report, dict):
        return {name: None if failure is None else str(failure) for name, failure in report.items()}
    if run.stopped:
        return f"The tests were stopped at the limit on {run.stopped}."
    lines = run.output.strip().splitlines()
    last_line = lines[-1] if lines else ""
    return f"The tests did not finish. {last_line}".strip()
