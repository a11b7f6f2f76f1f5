"""Read a preference pair's two sides, the chosen and the rejected, as whole conversations.

Files spell a side in three ways: as the text of an answer, as a list of turns, or as a transcript
with ``Human:`` and ``Assistant:``. The prompt may be in a column of its own, inside each side, or
in both places.
"""

import os
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from fedrobust.data.cells import text_of
from fedrobust.data.conversations import Turns, messages_of, turns_in
from fedrobust.data.rows import BadRowError
from fedrobust.data.samples import turn

PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("chosen_answer", "rejected_answer"),
    ("chosen_completion", "rejected_completion"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
)
"""The columns of the chosen and the rejected side, in the order in which they are tried."""

_SPEAKER = re.compile(r"(?:\n\n|\A\s*)(Human|Assistant): ?")
"""What opens each turn of a transcript in Anthropic's form."""


def read_sides(
    prompt: Turns, row: Mapping[str, Any], columns: tuple[str, str], notes: set[str]
) -> tuple[Turns, Turns]:
    """Return the chosen and the rejected conversation, each from its prompt to its last answer.

    Args:
        prompt: The turns in the row's prompt column. Empty if the row has no such column.
        row: The cells, by column name.
        columns: The columns of the chosen and the rejected side.
        notes: Gains a sentence for each guess.
    """
    chosen_column, rejected_column = columns
    chosen_cell, rejected_cell = row[chosen_column], row[rejected_column]
    if len(prompt) == 1 and _SPEAKER.match(prompt[0]["content"]):
        prompt = _parse_transcript(prompt[0]["content"])

    if not prompt and _is_plain_text(chosen_cell) and _is_plain_text(rejected_cell):
        shared_words = _shared_first_words(chosen_cell, rejected_cell)
        if shared_words.strip():
            prompt = [turn("user", shared_words.strip())]
        chosen_cell = chosen_cell.removeprefix(shared_words)
        rejected_cell = rejected_cell.removeprefix(shared_words)
        notes.add("With no prompt column, the words that open both answers are taken as the prompt")

    chosen = _read_side(chosen_cell, chosen_column, prompt, other_side=[], notes=notes)
    rejected = _read_side(rejected_cell, rejected_column, prompt, chosen, notes)
    if chosen == rejected:
        notes.add("A pair's two sides are the same, so it teaches no preference")
    return chosen, rejected


def _read_side(
    cell: object, column: str, prompt: Turns, other_side: Turns, notes: set[str]
) -> Turns:
    """Return one side's whole conversation.

    A side that is only an answer follows ``prompt``, or else the prompt inside ``other_side``.
    """
    side = _turns_of_side(cell, repr(column), notes)
    if side[0]["role"] == "assistant":
        side = _without_last_answer(prompt or other_side) + side
    elif column != "messages":  # which is a whole conversation
        side = _with_missing_prompt_turns(prompt, side, notes)
    while side and side[-1]["role"] != "assistant":
        side.pop()
    if len(side) < 2:
        raise BadRowError(f"{column!r} needs an answer, and a prompt in it or beside it")
    return side


def _turns_of_side(cell: object, what: str, notes: set[str]) -> Turns:
    raw_turns = turns_in(cell)
    if raw_turns:
        return messages_of(raw_turns, what, notes, allow_empty_answer=True)
    text = text_of(cell, what)
    if not text.strip():
        raise BadRowError(f"the answer ({what}) is empty or missing")
    if _SPEAKER.match(text):
        return _parse_transcript(text)
    return [turn("assistant", text)]


def _with_missing_prompt_turns(prompt: Turns, side: Turns, notes: set[str]) -> Turns:
    """Put the first turns of ``prompt``, such as a system turn, before a side that lacks them.

    If those turns end with a user turn, the side has a different prompt, and keeps only its own.
    """
    texts_in_side = {message["content"].strip() for message in side}

    def is_missing(message: Mapping[str, Any]) -> bool:
        return message["content"].strip() not in texts_in_side

    missing = list(takewhile(is_missing, prompt))
    if missing and missing[-1]["role"] == "user":
        notes.add("The prompt's column is left out, since each side has a prompt of its own")
        return side
    return missing + side


def _is_plain_text(cell: object) -> bool:
    """Whether a cell is text that holds neither a transcript nor turns as JSON."""
    return isinstance(cell, str) and not _SPEAKER.match(cell) and not turns_in(cell)


def _shared_first_words(chosen: str, rejected: str) -> str:
    """Return the whole words that both texts begin with, and the white space after them."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    last_gap = max(shared.rfind(" "), shared.rfind("\n"))
    return shared[: last_gap + 1]


def _parse_transcript(text: str) -> Turns:
    _, *parts = _SPEAKER.split(text)  # a speaker, a text, a speaker, a text, and so on
    return [
        turn("user" if speaker == "Human" else "assistant", content)
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def _without_last_answer(turns: Turns) -> Turns:
    if turns and turns[-1]["role"] == "assistant":
        return turns[:-1]
    return turns
