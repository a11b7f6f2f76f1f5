"""Replay a trajectory's calls in its environment: to check it, or to find its successful part."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from fedrobust.agents.context import exchanges, is_mistake
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.episode import words_in
from fedrobust.agents.trajectories import Trajectory, calls_in, count_leading_solved
from fedrobust.data.samples import Message
from fedrobust.errors import quote


def solved_part(trajectory: Trajectory, environment: Environment) -> Trajectory:
    """Cut a failed episode after the last of the leading subtasks that it solved with no mistake.

    Nothing after a mistake is kept. An agent often gets past a mistake by leaving a step out, such
    as its plan, and then fails later.
    """
    steps = list(takewhile(lambda step: not is_mistake(step), exchanges(trajectory.messages)))
    replica, _ = _restart(trajectory, environment)
    snapshots = [replica.snapshot()]  # snapshots[n] is the state after n steps
    for step in steps:
        _take_turn(step[0], replica)
        snapshots.append(replica.snapshot())

    def subtasks_solved(snapshot: Mapping[str, Any]) -> int:
        replica.restore(snapshot)
        return count_leading_solved(replica.rewards())

    # Find the first state that has solved as much as the last. Verifying a state can run a whole
    # test suite, so this is a binary search.
    step_count = bisect_left(snapshots, subtasks_solved(snapshots[-1]), key=subtasks_solved)
    message_count = 1 + sum(len(step) for step in steps[:step_count])
    return trajectory.model_copy(update={"messages": trajectory.messages[:message_count]})


def find_forgery(claimed: Trajectory, environment: Environment) -> str | None:
    """Say what in a trajectory does not follow from its calls, or return None if all does.

    The goal, the tools, the results and the rewards are checked. What the agent says is not.
    """
    cause = _first_mismatch(claimed, environment)
    if cause and claimed.environment != ENVIRONMENTS.describe(environment):
        cause += f" (it names {quote(claimed.environment)})"
    return cause


def _first_mismatch(claimed: Trajectory, environment: Environment) -> str | None:
    replica, goal = _restart(claimed, environment)
    steps = list(exchanges(claimed.messages))
    prefix_length = len(claimed.messages) - sum(len(step) for step in steps)
    if claimed.messages[:prefix_length] != [{"role": "user", "content": goal}]:
        return "its goal is not this task's"
    if claimed.tools != replica.tools():
        return "its tools are not this environment's"

    finished = False
    for number, (turn, *results) in enumerate(steps, 1):
        if finished:
            return f"step {number} comes after its end"
        if _take_turn(turn, replica) != [(result["role"], result["content"]) for result in results]:
            return f"the result of step {number} is not what the tool gives"
        finished = replica.done or not results
    if finished != (claimed.ended == "finished"):
        return "it did not end as it says"

    rewards = replica.rewards()
    reward = replica.reward(rewards)
    if rewards != claimed.rewards or reward != claimed.reward:
        return f"it claims a reward of {claimed.reward:g}, and earns {reward:g}"
    return None


def _restart(trajectory: Trajectory, environment: Environment) -> tuple[Environment, str]:
    """A copy of ``environment`` at the start of the trajectory's task, and that task's goal."""
    replica = environment.twin()
    replica.delay = 0  # a delay changes no result
    goal = replica.reset(
        trajectory.task, held_out=trajectory.held_out, difficulty=trajectory.difficulty
    )
    return replica, goal


def _take_turn(turn: Message, environment: Environment) -> list[tuple[str, str]]:
    """Carry out an assistant's turn. Returns the role and the text of each reply."""
    if calls := calls_in(turn):
        return [("tool", environment.step(call["name"], call["arguments"])) for call in calls]
    request = environment.hear(words_in(turn))
    return [("user", request)] if request else []
