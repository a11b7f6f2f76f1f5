"""Success against the number of steps that a task needs, and why long episodes fail."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import fedrobust
from benchmarks.common.cells import FULL, Results
from benchmarks.common.measuring import table
from fedrobust.agents.config import LOCAL_CONTEXT
from fedrobust.agents.context import Exchange, exchanges, is_mistake
from fedrobust.agents.environments.tools import BUSY
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.trajectories import Trajectory

STEPS_IN_A_QUESTION = 4
PATIENCE = 9
"""Steps for one question, which is what an episode gets for each by default. Busy ones are free."""
CAUSES = ("did not retry", "lost its question", "misread", "did not recover", "looped", "stopped")
_LOST, _AT_ONCE = "Lost.", 200 if FULL else 32


class UntilLost(Policy):
    """``policy``, until an answer is wrong or overdue, or ``enough`` of them are right."""

    batched = True

    def __init__(self, policy: Policy, enough: int) -> None:
        self.author, self._policy, self._enough = policy.author, policy, enough

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        going = [each for each in episodes if not self._is_decided(each)]
        replies = dict(zip(going, self._policy.act(going) if going else (), strict=True))
        return [replies.get(each, Reply(_LOST)) for each in episodes]

    def _is_decided(self, episode: Episode) -> bool:
        own = episode.environment
        wrong = (right := sum(own.verify().values())) < len(own.state["answers"])
        return wrong or right >= self._enough or _is_overdue(_since_asked(episode.messages))


def measured(
    policy: Policy, questions: int, flakiness: float, tasks: range, cut: int | None = None
) -> dict[str, Any]:
    """Questions come one by one, so an episode also shows how each shorter one would have gone.

    It is stopped once it has got through ``cut`` steps.
    """
    enough = cut // STEPS_IN_A_QUESTION if cut else questions
    own = fedrobust.environment(f"research(length={questions}, flakiness={flakiness})")
    episodes = [Episode(own, task, held_out=True, budget=LOCAL_CONTEXT) for task in tasks]
    done = run_episodes(UntilLost(policy, enough), episodes, _AT_ONCE)
    failed = [pair for pair in zip(episodes, done, strict=True) if _right(pair[1]) < enough]
    return {
        "steps": [STEPS_IN_A_QUESTION * _right(each) for each in done],
        "causes": Counter(cause(*pair) for pair in failed),
    }


def cause(episode: Episode, failed: Trajectory) -> str:
    """Of the first question that went wrong. The first that applies counts."""
    right = _right(failed)
    question = vars(episode.environment)["questions"][right]
    asked = [each for each in _since_asked(failed.messages, right) if each[0]["content"] != _LOST]
    steps = [each for each in asked if each[1:]]
    calls = [each[0]["tool_calls"][0]["function"] for each in steps]
    queries = [call["arguments"] for call in calls if call["name"] == "search"]
    if any(_is_busy(a) and not _repeats(a, b) for a, b in pairwise(asked)):
        return "did not retry"
    if queries and {"query": question.hops[0].query} not in queries:
        return "lost its question"
    if len(episode.environment.state["answers"]) > right:
        return "misread"
    if any(map(is_mistake, steps)):
        return "did not recover"
    return "looped" if _is_overdue(steps) else "stopped"


def solved(steps: Sequence[int], length: int) -> list[bool]:
    """Whether episodes that got so many ``steps`` right would solve a task of that length."""
    return [reached >= length for reached in steps]


def causes_table(results: Results) -> str:
    counts = {
        name: sum((Counter(each["causes"]) for each in own), Counter[str]())
        for name, own in results.items()
    }
    rows = ([name, *(own[each] for each in CAUSES)] for name, own in counts.items())
    return table(["Episodes that", *CAUSES], rows)


def _right(episode: Trajectory) -> int:
    return int(sum(episode.rewards.values()))


def _is_busy(step: Exchange) -> bool:
    return step[-1]["content"] == BUSY


def _is_overdue(steps: Sequence[Exchange]) -> bool:
    return sum(not _is_busy(each) for each in steps) >= PATIENCE


def _repeats(step: Exchange, then: Exchange) -> bool:
    first, second = ([c["function"] for c in own[0].get("tool_calls", ())] for own in (step, then))
    return first == second


def _since_asked(messages: Sequence[Any], question: int = -1) -> list[Exchange]:
    """The steps that were taken for that question, which by default is the latest."""
    parts: list[list[Exchange]] = [[]]
    for each in exchanges(messages):
        parts[-1].append(each)
        if each[-1]["content"].startswith("Recorded. Next:"):
            parts.append([])
    return parts[question]
