"""Make samples of one row whose shape is known, and note whatever of it is left out."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from fedrobust.data import choices, conversations, labels, preferences
from fedrobust.data.conventions import Conventions
from fedrobust.data.conversations import (
    REASONING_KEYS,
    is_filled,
    list_of,
    messages_of,
    text_of,
    turns_in,
)
from fedrobust.data.preferences import Turns
from fedrobust.data.rows import BadRowError, UnwantedRowError
from fedrobust.data.samples import ALSO_ACCEPTED, REASONING, UNANSWERED, Sample, turn

CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")
_CHATS = ("messages", "conversations", "conversation")
_PAIR_PROMPTS = (*_CHATS, "prompt", "instruction", "question", "query", "problem", *CONTEXT)
_MEANINGFUL = re.compile(
    rf"{conversations.REASONED.pattern}|^(choices|options|endings|(sample_)?weight|article|passage)$"
    r"|^(option|choice)_?[a0-1]$"
)
"""Columns that change what a row means, so that leaving one out deserves a note."""
_ACCEPTED_COLUMN = re.compile(r"answer|alias|accepted|reference")
_ROW_FLAGS = ("weight", "loss_weight", "train")
_ANNOTATIONS = frozenset((*_ROW_FLAGS, *REASONING_KEYS))
_PYTHON_TURNS = re.compile(r"\[\{'(role|from|content)': ")
_UNMARKED = "in which no answer is marked for training"


class RowReader:
    """``used`` are the shape's columns, which the user may have ``named``.

    Under ``rules`` 1, reasoning, weights, choices, labels and turns in JSON text are not read.
    Under 2, an answer cannot be an object, and every list is joined.
    """

    def __init__(
        self,
        row: Mapping[str, Any],
        used: Sequence[str],
        conventions: Conventions,
        *,
        named: bool,
        rules: int,
    ) -> None:
        self._row, self._used, self._conventions = row, set(used), conventions
        self._named, self._whole = named, rules > 1
        self._reads_structures = rules > 2
        self._also_accepted: Sequence[str] = ()
        self._notes: set[str] = set()
        self._choices: choices.Choices = {}

    def answered(self, prompt: str, answer: str | None, context: Sequence[str]) -> Sample:
        """With no ``answer`` column, ``prompt`` holds the whole conversation."""
        if answer is None:
            messages = self._messages(prompt)
        else:
            lists = bool(self._conventions.pointers)
            messages = self._prompt(prompt, context, lists=lists) + self._answer(answer)
        if not self._whole:
            for message in messages:
                message.pop(REASONING, None)
                message.pop("weight", None)
            return self._sample(messages)
        sample = self._sample(self._up_to_last_trained(messages))
        if not _ANNOTATIONS.isdisjoint(self._row):
            self._annotate(cast(dict[str, Any], sample.messages[sample.answer_index]))
        if not (label := self._conventions.label):
            return sample
        self._used.add(label)
        return replace(sample, good=labels.is_good(self._row, label))

    def pair(self, *columns: str) -> Sample:
        chosen, rejected = columns
        free = self._free()
        column = next((name for name in _PAIR_PROMPTS if is_filled(free.get(name))), "")
        before, tools = Turns(), []
        if isinstance(request := free.get(column), Mapping) and "messages" in request:
            before = messages_of(request["messages"], repr(column), self._notes)  # OpenAI's form
            tools = list_of(request.get("tools"), "'tools'")
        elif turns := turns_in(free.get(column)):
            before = messages_of(turns, repr(column), self._notes)
        elif column:
            before = self._prompt(column, [name for name in CONTEXT if name != column])
        self._used.add(column)
        both = preferences.sides(before, self._row, (chosen, rejected), self._notes)
        own, other = map(self._sample, both)
        return replace(own, tools=own.tools or tools or (), rejected=other.messages)

    def instances(self, prompt: str) -> list[Sample]:
        instances = list_of(self._row["instances"], "'instances'")
        if not instances or not all(isinstance(each, Mapping) for each in instances):
            raise BadRowError("'instances' must list objects that have an input and an output")
        asked = (_asked(self._row[prompt], [each.get("input")], prompt) for each in instances)
        answers = (_answered(each.get("output"), "output") for each in instances)
        return [self._sample(list(pair)) for pair in zip(asked, answers, strict=True)]

    def unanswered(self, prompt: str, context: Sequence[str]) -> Sample:
        chat = prompt in _CHATS
        before = (
            self._messages(prompt) if chat else self._prompt(prompt, context, lists=self._whole)
        )
        while before and before[-1]["role"] == "assistant":
            before.pop()
        return self._sample([*before, turn("assistant", UNANSWERED)])

    def notes(self) -> set[str]:
        """Once the samples are made."""
        for name in filter(_deserves_note, self._row):
            if name in self._used or not is_filled(cell := self._row[name]):
                continue
            if conversations.MEDIA.search(name):
                self._notes.add(conversations.media_note(name))
            elif name not in labels.COLUMNS:
                cause = ", since the prompt's was named" * self._named
                self._notes.add(f"The column {name!r} is left out{cause}")
            elif labels.looks_bad(cell):
                self._notes.add(f"The column {name!r} is left out, as it seems to hold classes")
        return self._notes

    def _annotate(self, answer: dict[str, Any]) -> None:
        """Apply the row's own flags and reasoning."""
        free = self._free()
        if conversations.weight_in({key: free[key] for key in _ROW_FLAGS if key in free}) == 0:
            raise UnwantedRowError(_UNMARKED)
        if not self._named and REASONING not in answer:
            if thought := conversations.reasoning_in(free, answer["content"]):
                answer[REASONING] = thought
            self._used.update(key for key in REASONING_KEYS if isinstance(free.get(key), str))

    def _free(self) -> dict[str, Any]:
        return {key: cell for key, cell in self._row.items() if key not in self._used}

    def _messages(self, column: str) -> Turns:
        return messages_of(self._row[column], repr(column), self._notes)

    def _turns(self, column: str, *, answers: bool) -> Turns:
        """Text counts as turns only if it asks, or ``answers``, as its column does.

        Other JSON text is about a conversation, as in a row that classifies one.
        """
        is_text = isinstance(cell := self._row[column], str)
        if is_text and not cell.lstrip().startswith(("[", "{")):
            return []
        if is_text and _PYTHON_TURNS.match(cell):
            self._notes.add(f"{column!r} holds Python's text for a list, not JSON, and stays text")
        if not (turns := turns_in(cell) if self._whole or not is_text else None):
            return []
        if (
            is_text
            and (conversations.role_of(turns[0 if answers else -1]) == "assistant") != answers
        ):
            return []
        return messages_of(turns, repr(column), self._notes)

    def _prompt(self, column: str, context: Sequence[str], *, lists: bool = False) -> Turns:
        """The turns before the answer, with any choices if it ``lists`` them."""
        if turns := self._turns(column, answers=False):
            return turns
        asked = _asked(self._row[column], [*map(self._row.get, context)], column)
        self._used.update(context)
        if lists and not self._named and (found := choices.choices_in(self._free())):
            self._choices = found
            self._used.update(filter(choices.COLUMN.fullmatch, self._row))
            asked["content"] += f"\n\n{choices.listed(found)}"
        return [*self._history(), asked]

    def _answer(self, column: str) -> Turns:
        if self._reads_structures and not self._choices:
            if accepted := _accepted_answers(self._row[column], column):
                first, *self._also_accepted = accepted
                if self._also_accepted:
                    self._notes.add(f"The first answer in {column!r} is trained, and any is right")
                return [turn("assistant", first)]
            if _is_json_answer(self._row[column]):
                text = json.dumps(self._row[column], ensure_ascii=False, default=str)
                return [turn("assistant", text)]
        if turns := self._turns(column, answers=True):
            return turns
        if not self._choices:
            if isinstance(self._row[column], list) and len(self._row[column]) > 1:
                self._notes.add(f"The items in {column!r} are joined with semicolons")
            return [_answered(self._row[column], column)]
        pointer, *others = self._conventions.pointers
        if others:
            self._notes.add(
                f"Answers are read as a choice's {pointer}, though its {others[0]} fits"
            )
        return [_answered(choices.named(pointer, self._row[column], self._choices), column)]

    def _history(self) -> Turns:
        """Alpaca's earlier exchanges: ``[[prompt, answer], …]``."""
        if turns := turns_in(pairs := self._extra("history")):
            return messages_of(turns, "'history'", self._notes)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRowError("'history' must list pairs of a prompt and an answer")
        return [m for q, a in pairs for m in (_asked(q, [], "history"), _answered(a, "history"))]

    def _up_to_last_trained(self, messages: Turns) -> Turns:
        if not any("weight" in message for message in messages):
            return messages
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        trained = [at for at in answers if "weight" not in messages[at]]
        if not trained:
            raise UnwantedRowError(_UNMARKED)
        if trained[-1] == answers[-1]:
            return messages
        self._notes.add("The turns after the last answer that is marked for training are left out")
        return messages[: trained[-1] + 1]

    def _sample(self, messages: Turns) -> Sample:
        row = self._row
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRowError("the conversation has no assistant turn to train on")
        system = next((text_of(row[key], repr(key)) for key in _SYSTEM if row.get(key)), "")
        if system.strip() and messages[0]["role"] != "system":
            messages = [turn("system", system), *messages]
        if len(messages) == 1:
            raise BadRowError("the conversation has an answer and no prompt")
        tools = self._extra("tools") or self._extra("functions")
        tools = [*map(conversations.tool_of, tools)] if self._whole else tools
        listed = [text_of(each, repr(ALSO_ACCEPTED)) for each in self._extra(ALSO_ACCEPTED)]
        also_accepted = (*self._also_accepted, *listed)
        return Sample(messages, tools or (), row, also_accepted=also_accepted)

    def _extra(self, column: str) -> list[Any]:
        """An optional list. A column of plain words only shares its name."""
        value = self._row.get(column)
        words = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
        return [] if words else list_of(value, repr(column))


@lru_cache(maxsize=4096)
def _deserves_note(column: str) -> bool:
    listed = column in (*CONTEXT, *labels.COLUMNS)
    return listed or any(each.search(column) for each in (conversations.MEDIA, _MEANINGFUL))


def _asked(prompt: object, context: list[Any], column: str) -> dict[str, Any]:
    texts = [text_of(prompt, repr(column)), *(text_of(each, "the context") for each in context)]
    if not (text := "\n\n".join(each for each in texts if each.strip())):
        raise BadRowError(f"the prompt ({column!r}) is empty or missing")
    return turn("user", text)


def _accepted_answers(cell: object, column: str) -> list[str]:
    """The texts in ``cell``, if its column lists answers of which any one is right."""
    if not _ACCEPTED_COLUMN.search(column):
        return []
    if isinstance(cell, Mapping) and cell.keys() == {"text", "answer_start"}:  # as in SQuAD
        cell = cell["text"]
    if not isinstance(cell, list) or any(isinstance(item, list | Mapping) for item in cell):
        return []
    texts = (text_of(item, repr(column)) for item in cell)
    return list(dict.fromkeys(text for text in texts if text.strip()))


def _is_json_answer(cell: object) -> bool:
    """Whether ``cell`` is an object, or a list of objects or lists, and not a conversation."""
    items = cell if isinstance(cell, list) else [cell]
    if any(map(conversations.looks_like_turn, items)):
        return False
    return any(isinstance(item, list | Mapping) for item in items)


def _answered(answer: object, column: str) -> dict[str, Any]:
    """Several labels are joined with semicolons."""
    parts = answer if isinstance(answer, list) else [answer]
    if not (text := "; ".join([text_of(part, repr(column)) for part in parts])).strip():
        raise BadRowError(f"the answer ({column!r}) is empty or missing")
    return turn("assistant", text)
