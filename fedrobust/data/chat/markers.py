"""Track where each turn ends in a chat template's output, since templates seldom mark that.

Before rendering, each turn's text gets a marker at its end. The marker for turn 3 is ``§3§``, and
that for its reasoning is ``§r3§``, where ``§`` stands for a *delimiter*: a character that the
conversation does not have. ``remove_markers`` then takes them out, and notes where they were.
"""

import itertools
import json
import re
from typing import NamedTuple

from fedrobust.data.chat.template import TemplateError
from fedrobust.data.samples import REASONING, Message

_FIRST_PRIVATE_CHARACTER = 0xF0000  # the start of one of Unicode's private-use planes
_MARKER_NAME = re.compile("r?[0-9]{1,9}")


class TrackedText(NamedTuple):
    """A template's output without its markers, and what the markers showed."""

    text: str
    turn_ends: dict[int, int]
    """For each rendered turn's index, where its content ends in ``text``, in the text's order."""
    turns_with_reasoning: set[int]
    """The indices of the turns whose reasoning was rendered."""


def unused_characters(conversation: object, count: int) -> list[str]:
    """Return private-use characters that occur nowhere in ``conversation``."""
    used = set(json.dumps(conversation, ensure_ascii=False))
    candidates = map(chr, itertools.count(_FIRST_PRIVATE_CHARACTER))
    unused = (character for character in candidates if character not in used)
    return list(itertools.islice(unused, count))


def add_markers(message: Message, index: int, delimiter: str) -> Message:
    """Mark the end of a turn, and of its reasoning.

    A turn with tool calls is marked after the name of its last call. An empty system turn stays
    empty.
    """
    marker = f"{delimiter}{index}{delimiter}"
    if message.get(REASONING):
        reasoning_marker = f"{delimiter}r{index}{delimiter}"
        message = {**message, REASONING: _append_marker(message[REASONING], reasoning_marker)}
    if message.get("tool_calls"):
        *earlier_calls, last_call = message["tool_calls"]
        name = _append_marker(last_call["function"]["name"], marker)
        marked_call = last_call | {"function": last_call["function"] | {"name": name}}
        return {**message, "tool_calls": [*earlier_calls, marked_call]}
    if message["role"] == "system" and not message["content"]:
        return message
    return {**message, "content": _append_marker(message["content"], marker)}


def remove_markers(rendered: str, delimiter: str) -> TrackedText:
    """Take the markers out of a template's output, and note their positions."""
    parts = rendered.split(delimiter)
    texts = parts[::2]
    marker_names = parts[1::2]

    turn_ends: dict[int, int] = {}
    turns_with_reasoning = set()
    position = 0
    for text_before, name in zip(texts, marker_names, strict=False):
        position += len(text_before)
        if not _MARKER_NAME.fullmatch(name):
            raise TemplateError("it cuts or rewrites a turn's text")
        if name.startswith("r"):
            turns_with_reasoning.add(int(name[1:]))
        else:
            # A template may repeat a tool's name above its result, so the first position counts.
            turn_ends.setdefault(int(name), position)
    return TrackedText("".join(texts), turn_ends, turns_with_reasoning)


def _append_marker(text: str, marker: str) -> str:
    """Put the marker before any trailing white space, so that a template can still trim that."""
    body = text.rstrip()
    return body + marker + text[len(body) :]
