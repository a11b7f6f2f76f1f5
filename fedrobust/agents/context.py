"""The context that a policy is shown of a long episode, and the windows that it trains on.

When the steps no longer fit, a new window begins with the goal, the plan, the latest notes and the
last few steps. Between such cuts a window only grows, so a model's cache stays valid.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any

from fedrobust.agents.environments.tools import BUSY, ERROR, signature
from fedrobust.data.samples import Message, Sample, turn

_CHARACTERS_IN_A_TOKEN, _FRAMING_TOKENS = 3, 10

Exchange = Sequence[Message]
"""An assistant's turn, and the results of its calls."""


class Context:
    """``budget`` is in tokens, estimated from the text so that it suits any policy."""

    def __init__(self, goal: str, budget: int) -> None:
        self._goal, self._budget = goal, budget
        self._plan, self._notes = "", list[str]()
        self._opening, self._exchanges = turn("user", goal), list[Exchange]()
        self._used = _size([self._opening])

    @property
    def messages(self) -> list[Message]:
        return [self._opening, *(message for each in self._exchanges for message in each)]

    def with_message(self, text: str) -> "Context":
        """A copy to read, in which a team's message follows the goal."""
        told = copy.copy(self)
        told._opening = turn("user", "\n".join(filter(None, [self._opening["content"], text])))
        return told

    def add(self, exchange: Exchange) -> list[Message] | None:
        """Returns the window that this filled, if it did."""
        self._remember(exchange)
        self._exchanges.append(exchange)
        self._used += _size(exchange)
        if self._used <= self._budget:
            return None
        full = self.messages
        notes = _latest([[turn("user", note)] for note in self._notes], self._budget // 6)
        self._notes = self._notes[len(self._notes) - len(notes) :]
        parts = [
            self._goal,
            self._plan and f"Plan: {self._plan}",
            *(f"Note: {n}" for n in self._notes),
        ]
        self._opening = turn("user", "\n".join(filter(None, parts)))
        self._exchanges = _latest(self._exchanges, self._budget // 2)
        self._used = _size(self.messages)
        return full

    def _remember(self, exchange: Exchange) -> None:
        for call, result in zip(exchange[0].get("tool_calls", ()), exchange[1:], strict=False):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name in ("plan", "note") and not result["content"].startswith(ERROR):
                if name == "plan":
                    self._plan = str(arguments["text"])
                else:
                    self._notes.append(str(arguments["text"]))


def exchanges(messages: Sequence[Message]) -> Iterator[Exchange]:
    starts = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    return (messages[a:b] for a, b in zip(starts, [*starts[1:], len(messages)], strict=False))


def has_failed(exchange: Exchange) -> bool:
    """Whether there were calls, and every one met an error."""
    return bool(exchange[1:]) and all(each["content"].startswith(ERROR) for each in exchange[1:])


def is_mistake(exchange: Exchange) -> bool:
    """Whether every call failed, and by the agent's own doing."""
    return has_failed(exchange) and all(each["content"] != BUSY for each in exchange[1:])


def without_mistakes(messages: Sequence[Message]) -> list[Message]:
    right = (each for each in exchanges(messages) if not is_mistake(each))
    return [messages[0], *(message for each in right for message in each)]


def recovering(messages: Sequence[Message]) -> list[Message]:
    """Mistakes are not trained, but stay in view, so that the next turn teaches how to go on."""
    steps = (untrained(each, is_mistake(each)) for each in exchanges(messages))
    return [messages[0], *(message for each in steps for message in each)]


def windows(messages: Sequence[Message], budget: int) -> Iterator[list[Message]]:
    """Each turn is trained once, after just what the policy saw."""
    context, carried = Context(messages[0]["content"], budget), 1
    for exchange in exchanges(messages):
        if full := context.add(exchange):
            yield from _if_trained(untrained(full, carried))
            carried = len(context.messages)
    yield from _if_trained(untrained(context.messages, carried))


def _if_trained(window: list[Message]) -> Iterator[list[Message]]:
    """A row's last answer is always trained, so any untrained ones at its end are cut off."""
    turns = [at for at, each in enumerate(window) if each["role"] == "assistant"]
    while turns and window[turns[-1]].get("weight") == 0:
        window = window[: turns.pop()]
    if turns:
        yield window


def shown(messages: Sequence[Message], tools: Sequence[Any], *, schemas: bool) -> Sample:
    """Schemas take hundreds of tokens. A tuned model needs only the tools' names and arguments."""
    if schemas:
        return Sample(list(messages), tools)
    return Sample([turn("system", f"Tools: {', '.join(map(signature, tools))}"), *messages])


def budget_within(max_length: int) -> int:
    """A quarter is left for the tools and the reply."""
    return 3 * max_length // 4


def untrained(messages: Sequence[Message], count: int) -> list[Message]:
    return [
        {**each, "weight": 0} if at < count and each["role"] == "assistant" else each
        for at, each in enumerate(messages)
    ]


def _size(messages: Sequence[Message]) -> int:
    calls = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    characters = sum(len(each["content"]) for each in messages) + len(json.dumps(calls))
    return characters // _CHARACTERS_IN_A_TOKEN + _FRAMING_TOKENS * len(messages)


def _latest(items: Sequence[Exchange], room: int) -> list[Exchange]:
    """The last, and as many before it as fit."""
    kept: list[Exchange] = []
    for each in reversed(items):
        if (room := room - _size(each)) < 0 and kept:
            break
        kept.append(each)
    return kept[::-1]
