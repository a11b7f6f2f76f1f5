"""Preference pairs: the chosen and the rejected conversation, however a file spells them."""

import os
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from fedrobust.data.conversations import messages_of, text_of, turns_in
from fedrobust.data.rows import BadRowError
from fedrobust.data.samples import turn

Turns = list[dict[str, Any]]

PAIRS = (
    ("chosen", "rejected"),
    *((f"chosen_{n}", f"rejected_{n}") for n in ("messages", "response", "answer", "completion")),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
)
"""The columns of the chosen and the rejected side."""

_SPEAKER = re.compile(r"(?:\n\n|\A\s*)(Human|Assistant): ?")


def sides(
    before: Turns, row: Mapping[str, Any], columns: tuple[str, str], notes: set[str]
) -> tuple[Turns, Turns]:
    """The chosen and the rejected conversation. ``before`` is the prompt, if it has a column."""
    if len(before) == 1 and _SPEAKER.match(before[0]["content"]):
        before = _transcript(before[0]["content"])
    cells = [row[column] for column in columns]
    if not before and all(isinstance(cell, str) and not _is_whole(cell) for cell in cells):
        common = os.path.commonprefix(cells)  # noqa: RUF071 (these are not paths)
        prompt = common[: max(map(common.rfind, " \n")) + 1]
        before = [turn("user", prompt.strip())] if prompt.strip() else []
        cells = [cell.removeprefix(prompt) for cell in cells]
        notes.add("With no prompt column, the words that open both answers are taken as the prompt")
    conversations: list[Turns] = []
    for column, cell in zip(columns, cells, strict=True):
        own = _side(cell, repr(column), notes)
        if own[0]["role"] == "assistant":
            own = _without_answer(before or (conversations or [[]])[0]) + own
        elif column != "messages":
            own = _after(before, own, notes)
        while own and own[-1]["role"] != "assistant":
            own.pop()
        if len(own) < 2:
            raise BadRowError(f"{column!r} needs an answer, and a prompt in it or beside it")
        conversations.append(own)
    if conversations[0] == conversations[1]:
        notes.add("A pair's two sides are the same, so it teaches no preference")
    return conversations[0], conversations[1]


def _after(before: Turns, own: Turns, notes: set[str]) -> Turns:
    """A side that has a prompt of its own, after the turns of ``before`` that it lacks."""
    said = {message["content"].strip() for message in own}
    lacking = list(takewhile(lambda message: message["content"].strip() not in said, before))
    if lacking and lacking[-1]["role"] == "user":
        notes.add("The prompt's column is left out, since each side has a prompt of its own")
        return own
    return lacking + own


def _is_whole(text: str) -> bool:
    return bool(_SPEAKER.match(text) or turns_in(text))


def _side(cell: object, what: str, notes: set[str]) -> Turns:
    if turns := turns_in(cell):
        return messages_of(turns, what, notes, may_be_empty=True)
    if not (text := text_of(cell, what)).strip():
        raise BadRowError(f"the answer ({what}) is empty or missing")
    return _transcript(text) if _SPEAKER.match(text) else [turn("assistant", text)]


def _transcript(text: str) -> Turns:
    """Anthropic's form, in which a blank line and ``Human:`` or ``Assistant:`` open each turn."""
    _, *parts = _SPEAKER.split(text)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return list(map(turn, roles, parts[1::2]))


def _without_answer(turns: Turns) -> Turns:
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
