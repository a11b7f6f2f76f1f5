"""The part of a long episode that a policy is shown, and the training rows that match it.

An episode is a goal followed by exchanges. The policy sees a *window* of it. When the exchanges no
longer fit, a new window begins with the goal, the plan, the latest notes and the last few
exchanges. Between such cuts a window only grows, so a model's key-value cache stays valid.
"""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from fedrobust.agents.environments.tools import BUSY, ERROR, signature
from fedrobust.agents.trajectories import calls_in
from fedrobust.data.samples import Message, Sample, turn

_CHARACTERS_PER_TOKEN = 3
_FRAMING_TOKENS_PER_MESSAGE = 10

Exchange = Sequence[Message]
"""One step of an episode: an assistant's turn, followed by its calls' results or a new request."""


class Context:
    """The current window of an episode.

    ``budget`` is its size in tokens. Sizes are estimated from the text, so they suit any policy.
    """

    def __init__(self, goal: str, budget: int) -> None:
        self._goal = goal
        self._budget = budget
        self._plan = ""
        self._notes: list[str] = []
        self._first_turn: Message = turn("user", goal)
        self._exchanges: list[Exchange] = []
        self._tokens_used = _estimate_tokens([self._first_turn])

    @property
    def messages(self) -> list[Message]:
        return _join(self._first_turn, self._exchanges)

    def with_message(self, text: str) -> "Context":
        """A copy, only for reading, in which a message from a team mate follows the goal."""
        view = copy.copy(self)
        view._first_turn = _user_turn([self._first_turn["content"], text])
        return view

    def add(self, exchange: Exchange) -> list[Message] | None:
        """Append an exchange. If that fills the window, start a new one and return the full one."""
        if exchange[-1]["role"] == "user":  # a new request stands alone, as the first one did
            full_window = [*self.messages, exchange[0]]
            self._goal, self._exchanges = exchange[-1]["content"], []
            self._start_new_window()
            return full_window
        self._record_plan_and_notes(exchange)
        self._exchanges.append(exchange)
        self._tokens_used += _estimate_tokens(exchange)
        if self._tokens_used <= self._budget:
            return None
        full_window = self.messages
        self._start_new_window()
        return full_window

    def _record_plan_and_notes(self, exchange: Exchange) -> None:
        assistant_turn, *results = exchange
        for call, result in zip(calls_in(assistant_turn), results, strict=False):
            if result["content"].startswith(ERROR):
                continue
            if call["name"] == "plan":
                self._plan = str(call["arguments"]["text"])
            elif call["name"] == "note":
                self._notes.append(str(call["arguments"]["text"]))

    def _start_new_window(self) -> None:
        """Keep notes for a sixth of the budget, and exchanges for half of it."""
        note_sizes = [_estimate_tokens([turn("user", note)]) for note in self._notes]
        self._notes = self._notes[_first_that_fits(note_sizes, self._budget // 6) :]
        exchange_sizes = [_estimate_tokens(exchange) for exchange in self._exchanges]
        self._exchanges = self._exchanges[_first_that_fits(exchange_sizes, self._budget // 2) :]

        lines = [self._goal]
        if self._plan:
            lines.append(f"Plan: {self._plan}")
        lines += [f"Note: {note}" for note in self._notes]
        self._first_turn = _user_turn(lines)
        self._tokens_used = _estimate_tokens(self.messages)


def context_budget(max_length: int) -> int:
    """The budget that suits a model's ``max_length``. A quarter is left for the tools and reply."""
    return 3 * max_length // 4


# Exchanges


def exchanges(messages: Sequence[Message]) -> Iterator[Exchange]:
    """Split an episode's messages into exchanges. The goal belongs to none."""
    bounds = [*_assistant_indices(messages), len(messages)]
    return (messages[start:end] for start, end in pairwise(bounds))


def has_failed(exchange: Exchange) -> bool:
    """Whether the turn made calls, and all of them met an error."""
    results = [message for message in exchange if message["role"] == "tool"]
    return bool(results) and all(result["content"].startswith(ERROR) for result in results)


def is_mistake(exchange: Exchange) -> bool:
    """Whether all calls failed by the agent's own fault, and none because its tool was busy."""
    _, *results = exchange
    return has_failed(exchange) and all(result["content"] != BUSY for result in results)


# Training rows


def drop_mistakes(messages: Sequence[Message]) -> list[Message]:
    """The episode without the exchanges that were mistakes."""
    kept = [exchange for exchange in exchanges(messages) if not is_mistake(exchange)]
    return _join(messages[0], kept)


def mask_mistakes(messages: Sequence[Message]) -> list[Message]:
    """Keep mistakes in view but out of the loss, so that the next turn teaches how to recover."""
    masked = [
        mask_turns(exchange) if is_mistake(exchange) else exchange
        for exchange in exchanges(messages)
    ]
    return _join(messages[0], masked)


def mask_turns(messages: Sequence[Message]) -> list[Message]:
    """Give every assistant turn the weight 0, which leaves it out of the loss."""
    return [
        {**message, "weight": 0} if message["role"] == "assistant" else message
        for message in messages
    ]


def training_windows(messages: Sequence[Message], budget: int) -> Iterator[list[Message]]:
    """Cut an episode as ``Context`` does, so each turn is trained after just what the policy saw.

    Turns that a window carries over from the previous one are masked, so each is trained once.
    """
    context = Context(messages[0]["content"], budget)
    carried_over = 1
    for exchange in exchanges(messages):
        full_window = context.add(exchange)
        if full_window:
            yield from _trainable(full_window, carried_over)
            carried_over = len(context.messages)
    yield from _trainable(context.messages, carried_over)


def to_sample(messages: Sequence[Message], tools: Sequence[Any], *, schemas: bool) -> Sample:
    """Make a row of a window and its tools.

    Schemas take hundreds of tokens, and a tuned model does not need them. So without ``schemas``, a
    system turn lists only the tools' names and parameters.
    """
    if schemas or not tools:
        return Sample(list(messages), tools)
    return Sample([turn("system", f"Tools: {', '.join(map(signature, tools))}"), *messages])


def _trainable(window: list[Message], carried_over: int) -> list[list[Message]]:
    """The window with its first ``carried_over`` messages masked, unless nothing is left to train.

    Training always learns a row's last turn, so masked turns at the end are cut off.
    """
    window = mask_turns(window[:carried_over]) + window[carried_over:]
    for index in reversed(_assistant_indices(window)):
        if window[index].get("weight") != 0:
            return [window]
        window = window[:index]
    return []


def _assistant_indices(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _join(first_turn: Message, steps: Iterable[Exchange]) -> list[Message]:
    return [first_turn, *chain.from_iterable(steps)]


def _user_turn(lines: Sequence[str]) -> Message:
    return turn("user", "\n".join(line for line in lines if line))


def _estimate_tokens(messages: Sequence[Message]) -> int:
    calls = [call for message in messages for call in calls_in(message)]
    characters = sum(len(message["content"]) for message in messages) + len(json.dumps(calls))
    return characters // _CHARACTERS_PER_TOKEN + _FRAMING_TOKENS_PER_MESSAGE * len(messages)


def _first_that_fits(sizes: Sequence[int], budget: int) -> int:
    """The index from which the items together fit in ``budget``. The last item is always kept."""
    first = len(sizes)
    total = 0
    for size in reversed(sizes):
        total += size
        if total > budget and first < len(sizes):
            break
        first -= 1
    return first
