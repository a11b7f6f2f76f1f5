"""``Episode``: one attempt at one task.

A caller begins it, has a policy take turns until it is over, and finishes it::

    episode.begin()
    while not episode.is_over:
        (reply,) = policy.act([episode])
        episode.take(reply.text, reply.calls)
    trajectory = episode.finish()

``rollouts.py`` does that for many episodes at once.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedrobust.agents.context import Context, Exchange, exchanges, has_failed, is_mistake
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.environments.tools import Call
from fedrobust.agents.trajectories import Contribution, ProposedCall, Trajectory
from fedrobust.data.samples import Message, tool_call, turn

DEFAULT_CONTEXT = 6000
"""The tokens that a policy is shown, unless it is a local model or is given another budget."""

_MAX_CALLS_PER_TURN = 16
_NOTHING = "(nothing)"
"""Stands for an empty turn, which cannot be stored or trained on."""


@dataclass(frozen=True)
class Author:
    """The policy that takes an episode's turns, as the trajectory records it."""

    policy: str
    adapter: str | None = None
    """For a local model, the hash of its adapter."""
    version: int | None = None
    """That adapter's version in its run."""


@dataclass(frozen=True)
class Checkpoint:
    """The saved state of an unfinished episode."""

    messages: Sequence[Message]
    """All the messages after the goal."""
    snapshot: Mapping[str, Any]
    """What ``Environment.snapshot`` returned."""
    contributions: Sequence[Contribution] = ()


@dataclass(eq=False)
class Episode:
    """An agent's turns in one environment, from the goal to the reward."""

    environment: Environment
    task: int
    held_out: bool = False
    difficulty: int | None = None
    """None means the environment's own difficulty."""
    attempt: int = 0
    """Tells attempts at the same task apart, so that they sample differently."""
    budget: int = DEFAULT_CONTEXT
    """The tokens of context that the policy is shown."""
    max_steps: int | None = None
    resumed: Checkpoint | None = None
    """A checkpoint to go on from."""
    on_step: Callable[["Episode", Exchange], None] | None = None
    retries: int = 0
    """How many mistakes in a row are hidden from the policy, which then takes the step afresh.
    Unless this is 0, a busy tool's error is hidden too, and does not count as a mistake."""

    author: Author | None = field(default=None, init=False)
    """The policy that took the first turn."""
    memory: Any = field(default=None, init=False)
    """Whatever the policy keeps between turns, such as a model's key-value cache."""

    def begin(self) -> None:
        """Set the task up, in a copy of the environment that belongs to this episode alone."""
        self.environment = self.environment.twin()
        goal = self.environment.reset(self.task, held_out=self.held_out, difficulty=self.difficulty)
        self.tools = self.environment.tools()
        self.messages: list[Message] = [turn("user", goal)]
        """The whole episode. The policy sees only ``context``."""
        self.context = Context(goal, self.budget)
        self.contributions: list[Contribution] = []
        """If a team takes the turns, what its members have said."""
        self.turns = 0
        self._mistakes_in_a_row = 0
        self._finished = False
        if self.resumed:
            self.environment.restore(self.resumed.snapshot)
            self.contributions += self.resumed.contributions
            for exchange in exchanges(self.resumed.messages):
                self._append(exchange)

    def take(self, text: str, calls: Sequence[Call]) -> None:
        """Carry out a turn of the policy. With no call, it is the last, unless more is asked."""
        if not calls and not text.strip():
            text = _NOTHING
        message = assistant_turn(self.turns, text, storable_calls(calls))
        exchange = [message]
        for call in message.get("tool_calls", ()):
            result = self.environment.step(call["function"]["name"], call["function"]["arguments"])
            exchange.append(turn("tool", result) | {"tool_call_id": call["id"]})
        if not calls and (request := self.environment.hear(words_in(message))):
            exchange.append(turn("user", request))
        self._append(exchange)
        if self.on_step:
            self.on_step(self, exchange)

    @property
    def is_over(self) -> bool:
        return self._finished or self.turns >= (self.max_steps or self._default_max_steps())

    def finish(self) -> Trajectory:
        """Have the environment verify the work, and return the trajectory."""
        self.memory = None
        environment = self.environment
        rewards = environment.rewards()
        author = self.author or Author("")
        return Trajectory(
            environment=ENVIRONMENTS.describe(environment),
            task=self.task,
            held_out=self.held_out,
            difficulty=environment.level,
            policy=author.policy,
            adapter=author.adapter,
            version=author.version,
            ended="finished" if self._finished else "out of steps",
            reward=environment.reward(rewards),
            rewards=rewards,
            messages=[dict(message) for message in self.messages],
            tools=self.tools,
            team=self.contributions or None,
        )

    def _append(self, exchange: Exchange) -> None:
        """Record an exchange, and show it to the policy unless ``retries`` hides it."""
        self.messages += exchange
        self.turns += 1
        got_no_reply = len(exchange) == 1
        self._finished = got_no_reply or self.environment.done

        failed = has_failed(exchange)
        if not failed:
            self._mistakes_in_a_row = 0
        elif is_mistake(exchange):
            self._mistakes_in_a_row += 1
        is_hidden = failed and self.retries > 0 and self._mistakes_in_a_row <= self.retries
        if not is_hidden:
            self.context.add(exchange)

    def _default_max_steps(self) -> int:
        """1.5 times the steps that the task needs, and more for calls that find their tool busy."""
        flakiness = self.environment.flakiness
        return math.ceil((1.5 * self.environment.steps_needed() + 30 * flakiness) / (1 - flakiness))


def words_in(message: Message) -> str:
    """What the agent said in a turn."""
    return "" if message["content"] == _NOTHING else message["content"]


def storable_calls(calls: Sequence[Call]) -> list[ProposedCall]:
    """As many of ``calls`` as a turn may make, with arguments that are plain JSON."""
    storable = []
    for call in calls[:_MAX_CALLS_PER_TURN]:
        arguments = json.loads(json.dumps(call.arguments, default=_to_json_value))
        storable.append(ProposedCall(name=call.name, arguments=arguments))
    return storable


def assistant_turn(step: int, text: str, calls: Sequence[ProposedCall]) -> Message:
    """The message for a step's turn, the same in an episode and in a team's training rows."""
    message = turn("assistant", text)
    if not calls:
        return message
    entries = [
        tool_call(call.name, call.arguments, f"c{step:06}{number:02}")
        for number, call in enumerate(calls)
    ]
    return message | {"tool_calls": entries}


def _to_json_value(value: Any) -> Any:
    """``Environment.expert`` often passes NumPy's numbers, which it drew from its generator."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
