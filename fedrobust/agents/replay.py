"""Check a trajectory from elsewhere, by making its calls again."""

from fedrobust.agents.context import exchanges
from fedrobust.agents.trajectories import Trajectory
from fedrobust.environments.base import Environment


def forgery_in(claimed: Trajectory, environment: Environment) -> str | None:
    """What does not follow from the calls, if anything."""
    own = environment.twin()
    goal = own.reset(claimed.task, held_out=claimed.held_out, difficulty=claimed.difficulty)
    steps = list(exchanges(claimed.messages))
    if claimed.messages[: len(claimed.messages) - sum(map(len, steps))] != [
        {"role": "user", "content": goal}
    ]:
        return "its goal is not this task's"
    if claimed.tools != own.tools():
        return "its tools are not this environment's"
    for number, (said, *results) in enumerate(steps, 1):
        calls = (call["function"] for call in said.get("tool_calls", ()))
        true = [("tool", own.step(each["name"], each["arguments"])) for each in calls]
        if true != [(each["role"], each["content"]) for each in results]:
            return f"the result of step {number} is not what the tool gives"
    rewards = dict(own.verify())
    if (rewards, own.reward(rewards)) != (claimed.rewards, claimed.reward):
        return f"it claims a reward of {claimed.reward:g}, and earns {own.reward(rewards):g}"
    return None
