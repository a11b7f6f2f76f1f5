"""Make a finished episode's calls again: to check it, or to find the part that went well."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from fedrobust.agents.context import exchanges, is_mistake
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.trajectories import Trajectory, leading_subtasks
from fedrobust.data.samples import Message
from fedrobust.errors import quote


def solved_part(episode: Trajectory, environment: Environment) -> Trajectory:
    """``episode`` up to the last of the leading subtasks that it solved before any mistake.

    An agent often gets past a mistake by leaving a step out, such as its plan, and fails later.
    """
    steps = [*takewhile(lambda each: not is_mistake(each), exchanges(episode.messages))]
    own, _ = _begun(episode, environment)
    states = [own.snapshot()]
    for step in steps:
        _results_of(step[0], own)
        states.append(own.snapshot())

    def progress(state: Mapping[str, Any]) -> int:
        own.restore(state)
        return leading_subtasks(own.rewards())

    # Verifying can run a whole test suite, so it is not done for every step.
    kept = sum(map(len, steps[: bisect_left(states, progress(states[-1]), key=progress)]))
    return episode.model_copy(update={"messages": episode.messages[: 1 + kept]})


def forgery_in(claimed: Trajectory, environment: Environment) -> str | None:
    """What does not follow from the calls, if anything. What the agent says is not judged."""
    cause, named = _mismatch(claimed, environment), ENVIRONMENTS.describe(environment)
    elsewhere = f" (it names {quote(claimed.environment)})" * (claimed.environment != named)
    return cause and cause + elsewhere


def _mismatch(claimed: Trajectory, environment: Environment) -> str | None:
    own, goal = _begun(claimed, environment)
    steps = list(exchanges(claimed.messages))
    if claimed.messages[: len(claimed.messages) - sum(map(len, steps))] != [
        {"role": "user", "content": goal}
    ]:
        return "its goal is not this task's"
    if claimed.tools != own.tools():
        return "its tools are not this environment's"
    over = False
    for number, (said, *results) in enumerate(steps, 1):
        if over:
            return f"step {number} comes after its end"
        true = [("tool", result) for result in _results_of(said, own)]
        if true != [(each["role"], each["content"]) for each in results]:
            return f"the result of step {number} is not what the tool gives"
        over = own.done or not results
    if over != (claimed.ended == "finished"):
        return "it did not end as it says"
    rewards = own.rewards()
    if (rewards, own.reward(rewards)) != (claimed.rewards, claimed.reward):
        return f"it claims a reward of {claimed.reward:g}, and earns {own.reward(rewards):g}"
    return None


def _begun(episode: Trajectory, environment: Environment) -> tuple[Environment, str]:
    """A twin at the episode's start, and its goal."""
    own = environment.twin()
    own.delay = 0  # it changes no result
    return own, own.reset(episode.task, held_out=episode.held_out, difficulty=episode.difficulty)


def _results_of(said: Message, environment: Environment) -> list[str]:
    calls = (call["function"] for call in said.get("tool_calls", ()))
    return [environment.step(each["name"], each["arguments"]) for each in calls]
