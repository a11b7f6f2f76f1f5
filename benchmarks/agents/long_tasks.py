"""Success against the number of steps that a task needs, and why long episodes fail."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import fedrobust
from benchmarks.common.cells import ON_GPU, Result, Results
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
_GIVE_UP = "Lost."
"""A reply with no tool call, which ends an episode."""
_CONCURRENCY = 200 if ON_GPU else 32


class UntilLost(Policy):
    """Follows ``policy`` until an answer is wrong or overdue, or ``enough`` answers are right."""

    batched = True

    def __init__(self, policy: Policy, enough: int) -> None:
        self.author = policy.author
        self._policy = policy
        self._enough = enough

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        undecided = [episode for episode in episodes if not self._is_decided(episode)]
        replies = {}
        if undecided:
            replies = dict(zip(undecided, self._policy.act(undecided), strict=True))
        return [replies.get(episode, Reply(_GIVE_UP)) for episode in episodes]

    def _is_decided(self, episode: Episode) -> bool:
        right_answers = sum(episode.environment.verify().values())
        all_answers = len(episode.environment.state["answers"])
        if right_answers < all_answers or right_answers >= self._enough:
            return True
        return _is_overdue(_steps_for_question(episode.messages))


def measure(
    policy: Policy, questions: int, flakiness: float, tasks: range, cut: int | None = None
) -> Result:
    """Run research tasks, and return how many steps each got right and why episodes failed.

    Questions come one by one, so an episode also shows how each shorter one would have gone. An
    episode is stopped once it has got through ``cut`` steps.
    """
    enough = cut // STEPS_IN_A_QUESTION if cut else questions
    environment = fedrobust.environment(f"research(length={questions}, flakiness={flakiness})")
    episodes = [Episode(environment, task, held_out=True, budget=LOCAL_CONTEXT) for task in tasks]
    trajectories = run_episodes(UntilLost(policy, enough), episodes, _CONCURRENCY)

    steps = []
    causes = Counter[str]()
    for episode, trajectory in zip(episodes, trajectories, strict=True):
        right_answers = _count_right_answers(trajectory)
        steps.append(STEPS_IN_A_QUESTION * right_answers)
        if right_answers < enough:
            causes[find_cause(episode, trajectory)] += 1
    return {"steps": steps, "causes": causes}


def find_cause(episode: Episode, trajectory: Trajectory) -> str:
    """Say why the first failed question went wrong, as the first of ``CAUSES`` that applies."""
    failed_index = _count_right_answers(trajectory)
    question = vars(episode.environment)["questions"][failed_index]
    steps = _steps_for_question(trajectory.messages, failed_index)
    steps = [step for step in steps if step[0]["content"] != _GIVE_UP]
    tool_steps = [step for step in steps if len(step) > 1]
    calls = [step[0]["tool_calls"][0]["function"] for step in tool_steps]
    queries = [call["arguments"] for call in calls if call["name"] == "search"]

    for step, next_step in pairwise(steps):
        if _is_busy(step) and _calls_in(step) != _calls_in(next_step):
            return "did not retry"
    if queries and {"query": question.hops[0].query} not in queries:
        return "lost its question"
    if len(episode.environment.state["answers"]) > failed_index:
        return "misread"
    if any(is_mistake(step) for step in tool_steps):
        return "did not recover"
    return "looped" if _is_overdue(tool_steps) else "stopped"


def would_solve(steps: Sequence[int], length: int) -> list[bool]:
    """Whether episodes that got so many ``steps`` right would solve a task of that length."""
    return [reached >= length for reached in steps]


def causes_table(results: Results) -> str:
    rows = []
    for label, runs in results.items():
        counts = Counter[str]()
        for run in runs:
            counts.update(run["causes"])
        rows.append([label, *(counts[cause] for cause in CAUSES)])
    return table(["Episodes that", *CAUSES], rows)


def _count_right_answers(trajectory: Trajectory) -> int:
    return int(sum(trajectory.rewards.values()))


def _is_busy(step: Exchange) -> bool:
    return step[-1]["content"] == BUSY


def _is_overdue(steps: Sequence[Exchange]) -> bool:
    return sum(not _is_busy(step) for step in steps) >= PATIENCE


def _calls_in(step: Exchange) -> list[Any]:
    return [call["function"] for call in step[0].get("tool_calls", ())]


def _steps_for_question(messages: Sequence[Any], question: int = -1) -> list[Exchange]:
    """The steps that were taken for that question, which by default is the latest."""
    steps_by_question: list[list[Exchange]] = [[]]
    for step in exchanges(messages):
        steps_by_question[-1].append(step)
        if step[-1]["content"].startswith("Recorded. Next:"):
            steps_by_question.append([])
    return steps_by_question[question]
