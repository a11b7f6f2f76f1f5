"""``Episode``: one attempt at one task."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedrobust.agents.context import Context, exchanges, has_failed, is_mistake
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.environments.tools import Call
from fedrobust.agents.trajectories import Contribution, Proposed, Trajectory
from fedrobust.data.samples import Message, tool_call, turn

DEFAULT_CONTEXT = 6000

_MOST_CALLS = 16
"""In one turn."""


@dataclass(frozen=True)
class Author:
    """Who takes the steps."""

    policy: str
    adapter: str | None = None
    version: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    """What an unfinished episode goes on from."""

    messages: Sequence[Message]
    """All but the goal."""
    snapshot: Mapping[str, Any]
    record: Sequence[Contribution] = ()


@dataclass(eq=False)
class Episode:
    """An agent's turns in one environment, from the goal to the reward."""

    environment: Environment
    task: int
    held_out: bool = False
    difficulty: int | None = None
    attempt: int = 0
    """Tells tries at the same task apart."""
    budget: int = DEFAULT_CONTEXT
    max_steps: int | None = None
    resumed: Checkpoint | None = None
    on_step: Callable[["Episode", Sequence[Message]], None] | None = None
    retries: int = 0
    """So many mistakes in a row are kept from the policy, which takes the step afresh. Unless it
    is 0, so is a busy tool's error, which does not count as one."""

    author: Author | None = field(default=None, init=False)
    memory: Any = field(default=None, init=False)
    """The policy's own, such as a model's cache."""

    def begin(self) -> None:
        own = self.environment = self.environment.twin()
        goal = own.reset(self.task, held_out=self.held_out, difficulty=self.difficulty)
        self.messages: list[Message] = [turn("user", goal)]
        self.context, self.tools = Context(goal, self.budget), own.tools()
        self.turns, self._mistakes, self._finished = 0, 0, False
        self.record = list(self.resumed.record if self.resumed else ())
        """In a team, what each member has said."""
        if self.resumed:
            own.restore(self.resumed.snapshot)
            for exchange in exchanges(self.resumed.messages):
                self._add(exchange)

    def take(self, text: str, calls: Sequence[Call]) -> None:
        """Carry a turn out. A turn with no call is the last."""
        text = text if calls or text.strip() else "(nothing)"
        exchange = [said := assistant_turn(self.turns, text, plain_calls(calls))]
        for call in said.get("tool_calls", ()):
            result = self.environment.step(call["function"]["name"], call["function"]["arguments"])
            exchange.append(turn("tool", result) | {"tool_call_id": call["id"]})
        self._add(exchange)
        if self.on_step:
            self.on_step(self, exchange)

    @property
    def is_over(self) -> bool:
        return self._finished or self.turns >= (self.max_steps or _enough(self.environment))

    def verified(self) -> Trajectory:
        own, self.memory = self.environment, None
        rewards = own.rewards()
        return Trajectory(
            environment=ENVIRONMENTS.describe(own),
            task=self.task,
            held_out=self.held_out,
            difficulty=own.level,
            **vars(self.author or Author("")),
            ended="finished" if self._finished else "out of steps",
            reward=own.reward(rewards),
            rewards=rewards,
            messages=[dict(message) for message in self.messages],
            tools=self.tools,
            team=self.record or None,
        )

    def _add(self, exchange: Sequence[Message]) -> None:
        self.messages += exchange
        failed = has_failed(exchange)
        self._mistakes = self._mistakes + is_mistake(exchange) if failed else 0
        if not (failed and self.retries and self._mistakes <= self.retries):
            self.context.add(exchange)
        self.turns += 1
        self._finished = len(exchange) == 1 or self.environment.done


def plain_calls(calls: Sequence[Call]) -> list[Proposed]:
    """Those that a turn may make, as they will be stored."""
    return [
        Proposed(name=call.name, arguments=json.loads(json.dumps(call.arguments, default=_plain)))
        for call in calls[:_MOST_CALLS]
    ]


def assistant_turn(step: int, text: str, calls: Sequence[Proposed]) -> Message:
    """The message for a step's turn, the same in an episode and in a team's training rows."""
    entries = [
        tool_call(call.name, call.arguments, f"c{step:06}{number:02}")
        for number, call in enumerate(calls)
    ]
    return turn("assistant", text) | ({"tool_calls": entries} if entries else {})


def _enough(environment: Environment) -> int:
    steps, flakiness = environment.steps_needed(), environment.flakiness
    return math.ceil((1.5 * steps + 30 * flakiness) / (1 - flakiness))


def _plain(value: Any) -> Any:
    """An expert's arguments are often NumPy's numbers, from its generator."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
