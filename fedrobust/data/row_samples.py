"""Make samples from one row whose shape is known, and note whatever of the row is left out.

Besides its shape's columns, a row may have optional ones that change its meaning: a system prompt,
earlier exchanges, tools, choices, reasoning, a weight or a label. This module reads them all.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from fedrobust.data import choices, conversations, labels, preferences
from fedrobust.data.cells import is_filled, list_of, looks_like_json, text_of
from fedrobust.data.conventions import Conventions
from fedrobust.data.conversations import REASONING_KEYS, Turns, messages_of, turns_in
from fedrobust.data.rows import BadRowError, UnwantedRowError
from fedrobust.data.samples import ALSO_ACCEPTED, REASONING, UNANSWERED, Sample, turn

CONTEXT_COLUMNS = ("input", "context")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIR_PROMPT_COLUMNS = (
    *_CHAT_COLUMNS,
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    *CONTEXT_COLUMNS,
)
"""Where a preference pair's prompt is looked for, in this order."""
_WEIGHT_COLUMNS = ("weight", "loss_weight", "train")
_WEIGHT_AND_REASONING_COLUMNS = frozenset((*_WEIGHT_COLUMNS, *REASONING_KEYS))

_MEANINGFUL_COLUMN = re.compile(
    rf"{conversations.REASONING_NAME.pattern}"
    r"|^(choices|options|endings|(sample_)?weight|article|passage)$"
    r"|^(option|choice)_?[a0-1]$"
)
"""Columns that change what a row means, so that leaving one out deserves a note."""
_ACCEPTED_ANSWERS_COLUMN = re.compile(r"answer|alias|accepted|reference")
"""A list in such a column holds alternative answers, and not the parts of one answer."""
_PYTHON_LIST_OF_TURNS = re.compile(r"\[\{'(role|from|content)': ")
_NOTHING_TO_TRAIN = "in which no answer is marked for training"


class RowReader:
    """Reads one row. Call one of the ``read_`` methods, and then ``collect_notes``.

    Args:
        row: The cells, by normalised column name.
        shape_columns: The columns of the row's shape.
        conventions: What the file's labels and multiple-choice answers mean.
        user_named_columns: The user named the prompt's and the answer's column. Columns of choices
            and of reasoning are then not read.
        rules_version: See ``rows.RULES``.
    """

    def __init__(
        self,
        row: Mapping[str, Any],
        shape_columns: Sequence[str],
        conventions: Conventions,
        *,
        user_named_columns: bool,
        rules_version: int,
    ) -> None:
        self._row = row
        self._conventions = conventions
        self._user_named_columns = user_named_columns
        self._rules_version = rules_version

        # These are filled in as the row is read.
        self._used_columns = set(shape_columns)
        self._listed_choices: choices.Choices = {}
        self._also_accepted: Sequence[str] = ()
        self._notes: set[str] = set()

    def read_answered(
        self, prompt_column: str, answer_column: str | None, context_columns: Sequence[str]
    ) -> Sample:
        """Read a prompt and an answer, or with no ``answer_column``, a whole conversation."""
        if answer_column is None:
            messages = self._conversation_in(prompt_column)
        else:
            list_choices = bool(self._conventions.answer_styles)
            messages = self._prompt_turns(prompt_column, context_columns, list_choices=list_choices)
            messages += self._answer_turns(answer_column)

        if self._rules_version == 1:
            for message in messages:
                message.pop(REASONING, None)
                message.pop("weight", None)
            return self._make_sample(messages)

        sample = self._make_sample(self._up_to_last_trained_answer(messages))
        if not _WEIGHT_AND_REASONING_COLUMNS.isdisjoint(self._row):
            self._require_nonzero_weight()
            self._add_reasoning_column(cast(dict[str, Any], sample.messages[sample.answer_index]))
        label_column = self._conventions.label_column
        if label_column:
            self._used_columns.add(label_column)
            sample = replace(sample, good=labels.is_good(self._row, label_column))
        return sample

    def read_preference_pair(self, chosen_column: str, rejected_column: str) -> Sample:
        """Read a chosen and a rejected conversation, and their prompt if it has a column."""
        prompt, prompt_tools = self._pair_prompt()
        chosen_turns, rejected_turns = preferences.read_sides(
            prompt, self._row, (chosen_column, rejected_column), self._notes
        )
        chosen = self._make_sample(chosen_turns)
        rejected = self._make_sample(rejected_turns)
        tools = chosen.tools or prompt_tools or ()
        return replace(chosen, tools=tools, rejected=rejected.messages)

    def read_instances(self, instruction_column: str) -> list[Sample]:
        """Read a self-instruct row: one instruction, with an input and output for each sample."""
        instances = list_of(self._row["instances"], "'instances'")
        if not instances or not all(isinstance(instance, Mapping) for instance in instances):
            raise BadRowError("'instances' must list objects that have an input and an output")
        instruction = self._row[instruction_column]
        samples = []
        for instance in instances:
            prompt = _user_turn(instruction, [instance.get("input")], instruction_column)
            answer = _assistant_turn(instance.get("output"), "output")
            samples.append(self._make_sample([prompt, answer]))
        return samples

    def read_unanswered(self, prompt_column: str, context_columns: Sequence[str]) -> Sample:
        """Read only the prompt, and put a placeholder where the answer would be."""
        if prompt_column in _CHAT_COLUMNS:
            prompt = self._conversation_in(prompt_column)
        else:
            list_choices = self._rules_version >= 2
            prompt = self._prompt_turns(prompt_column, context_columns, list_choices=list_choices)
        while prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        return self._make_sample([*prompt, turn("assistant", UNANSWERED)])

    def collect_notes(self) -> set[str]:
        """Return the notes from reading, with one for each meaningful column that was not used."""
        for name in filter(_deserves_note, self._row):
            cell = self._row[name]
            if name in self._used_columns or not is_filled(cell):
                continue
            if conversations.MEDIA_NAME.search(name):
                self._notes.add(conversations.media_note(name))
            elif name in labels.COLUMNS:
                if labels.looks_bad(cell):
                    self._notes.add(f"The column {name!r} is left out, as it seems to hold classes")
            elif self._user_named_columns:
                self._notes.add(f"The column {name!r} is left out, since the prompt's was named")
            else:
                self._notes.add(f"The column {name!r} is left out")
        return self._notes

    # The prompt

    def _prompt_turns(
        self, column: str, context_columns: Sequence[str], *, list_choices: bool = False
    ) -> Turns:
        """Return the turns before the answer."""
        turns = self._turns_in_cell(column, is_answer=False)
        if turns:
            return turns
        context = [self._row.get(name) for name in context_columns]
        prompt = _user_turn(self._row[column], context, column)
        self._used_columns.update(context_columns)
        if list_choices and not self._user_named_columns:
            self._listed_choices = choices.choices_in(self._unused_cells())
            if self._listed_choices:
                self._used_columns.update(filter(choices.COLUMN.fullmatch, self._row))
                prompt["content"] += f"\n\n{choices.format_choices(self._listed_choices)}"
        return [*self._history_turns(), prompt]

    def _history_turns(self) -> Turns:
        """Read the column ``history``, which holds turns, or Alpaca's ``[[prompt, answer], …]``."""
        history = self._optional_list("history")
        raw_turns = turns_in(history)
        if raw_turns:
            return messages_of(raw_turns, "'history'", self._notes)
        if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
            raise BadRowError("'history' must list pairs of a prompt and an answer")
        turns = []
        for prompt, answer in history:
            turns += [
                _user_turn(prompt, context=[], column="history"),
                _assistant_turn(answer, "history"),
            ]
        return turns

    def _pair_prompt(self) -> tuple[Turns, list[Any]]:
        """Return the turns in a preference pair's prompt column, and any tools listed there."""
        cells = self._unused_cells()
        column = next((name for name in _PAIR_PROMPT_COLUMNS if is_filled(cells.get(name))), None)
        if column is None:
            return [], []
        self._used_columns.add(column)

        cell = cells[column]
        if isinstance(cell, Mapping) and "messages" in cell:  # OpenAI's form
            turns = messages_of(cell["messages"], repr(column), self._notes)
            return turns, list_of(cell.get("tools"), "'tools'")
        raw_turns = turns_in(cell)
        if raw_turns:
            return messages_of(raw_turns, repr(column), self._notes), []
        return self._prompt_turns(column, [name for name in CONTEXT_COLUMNS if name != column]), []

    # The answer

    def _answer_turns(self, column: str) -> Turns:
        """Return the answer, which is one assistant turn unless the cell itself holds turns."""
        cell = self._row[column]
        if self._rules_version >= 3 and not self._listed_choices:
            accepted = _accepted_answers(cell, column)
            if accepted:
                self._also_accepted = accepted[1:]
                if self._also_accepted:
                    self._notes.add(f"The first answer in {column!r} is trained, and any is right")
                return [turn("assistant", accepted[0])]
            if _is_json_answer(cell):
                return [turn("assistant", json.dumps(cell, ensure_ascii=False, default=str))]

        turns = self._turns_in_cell(column, is_answer=True)
        if turns:
            return turns
        if self._listed_choices:
            return [_assistant_turn(self._chosen_lines(cell), column)]
        if isinstance(cell, list) and len(cell) > 1:
            self._notes.add(f"The items in {column!r} are joined with semicolons")
        return [_assistant_turn(cell, column)]

    def _chosen_lines(self, answer: object) -> list[str]:
        """Return the lines of the listed choices that ``answer`` refers to."""
        style, *other_styles = self._conventions.answer_styles
        if other_styles:
            self._notes.add(
                f"Answers are read as a choice's {style}, though its {other_styles[0]} fits"
            )
        return choices.chosen_lines(style, answer, self._listed_choices)

    def _up_to_last_trained_answer(self, messages: Turns) -> Turns:
        """Cut the conversation after its last trained answer.

        ``messages_of`` gives a ``weight``, always 0, only to the answers that are not trained.
        """
        if not any("weight" in message for message in messages):
            return messages
        roles = [message["role"] for message in messages]
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        trained = [index for index in answers if "weight" not in messages[index]]
        if not trained:
            raise UnwantedRowError(_NOTHING_TO_TRAIN)
        if trained[-1] == answers[-1]:
            return messages
        self._notes.add("The turns after the last answer that is marked for training are left out")
        return messages[: trained[-1] + 1]

    def _require_nonzero_weight(self) -> None:
        """Leave the row out if one of its columns says that it is not to be trained."""
        cells = self._unused_cells()
        weights = {column: cells[column] for column in _WEIGHT_COLUMNS if column in cells}
        if conversations.weight_in(weights) == 0:
            raise UnwantedRowError(_NOTHING_TO_TRAIN)

    def _add_reasoning_column(self, answer: dict[str, Any]) -> None:
        """Give the answer the reasoning in the row's columns, unless it has its own."""
        if self._user_named_columns or REASONING in answer:
            return
        cells = self._unused_cells()
        reasoning = conversations.reasoning_in(cells, answer["content"])
        if reasoning:
            answer[REASONING] = reasoning
        self._used_columns.update(key for key in REASONING_KEYS if isinstance(cells.get(key), str))

    # Steps that every kind of row shares

    def _conversation_in(self, column: str) -> Turns:
        return messages_of(self._row[column], repr(column), self._notes)

    def _turns_in_cell(self, column: str, *, is_answer: bool) -> Turns:
        """Return the turns that a prompt's or an answer's cell holds, or none for plain text.

        JSON text counts as turns only if it suits its column: an answer begins with an assistant
        turn, and a prompt does not end with one. Other JSON text is about a conversation, as in a
        row that classifies one, and it stays text.
        """
        cell = self._row[column]
        is_text = isinstance(cell, str)
        if is_text:
            if not looks_like_json(cell):
                return []
            if _PYTHON_LIST_OF_TURNS.match(cell):
                self._notes.add(
                    f"{column!r} holds Python's text for a list, not JSON, and stays text"
                )
            if self._rules_version == 1:
                return []
        raw_turns = turns_in(cell)
        if not raw_turns:
            return []
        if is_text:
            if is_answer and conversations.role_of(raw_turns[0]) != "assistant":
                return []
            if not is_answer and conversations.role_of(raw_turns[-1]) == "assistant":
                return []
        return messages_of(raw_turns, repr(column), self._notes)

    def _make_sample(self, messages: Turns) -> Sample:
        """Make a sample of ``messages``, with the row's system prompt, tools and other answers."""
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRowError("the conversation has no assistant turn to train on")
        system_prompt = self._system_prompt()
        if system_prompt.strip() and messages[0]["role"] != "system":
            messages = [turn("system", system_prompt), *messages]
        if len(messages) == 1:
            raise BadRowError("the conversation has an answer and no prompt")

        tools = self._optional_list("tools") or self._optional_list("functions")
        if self._rules_version >= 2:
            tools = [conversations.parse_tool(tool) for tool in tools]
        also_accepted = list(self._also_accepted)
        for answer in self._optional_list(ALSO_ACCEPTED):
            also_accepted.append(text_of(answer, repr(ALSO_ACCEPTED)))
        return Sample(messages, tools or (), self._row, also_accepted=tuple(also_accepted))

    def _system_prompt(self) -> str:
        for column in _SYSTEM_COLUMNS:
            if self._row.get(column):
                return text_of(self._row[column], repr(column))
        return ""

    def _optional_list(self, column: str) -> list[Any]:
        """Return the list in a column, if any. A column of plain words only shares the name."""
        cell = self._row.get(column)
        if cell is None or (isinstance(cell, str) and not looks_like_json(cell)):
            return []
        return list_of(cell, repr(column))

    def _unused_cells(self) -> dict[str, Any]:
        return {name: cell for name, cell in self._row.items() if name not in self._used_columns}


@lru_cache(maxsize=4096)
def _deserves_note(column: str) -> bool:
    """Whether the user should be told if a column with this name is left out."""
    if column in CONTEXT_COLUMNS or column in labels.COLUMNS:
        return True
    return bool(conversations.MEDIA_NAME.search(column) or _MEANINGFUL_COLUMN.search(column))


def _user_turn(prompt: object, context: list[Any], column: str) -> dict[str, Any]:
    """Join a prompt and its context with blank lines. ``column`` is for error messages."""
    parts = [text_of(prompt, repr(column))]
    parts += [text_of(cell, "the context") for cell in context]
    text = "\n\n".join(part for part in parts if part.strip())
    if not text:
        raise BadRowError(f"the prompt ({column!r}) is empty or missing")
    return turn("user", text)


def _assistant_turn(answer: object, column: str) -> dict[str, Any]:
    """Make a turn of an answer. A list, such as several labels, is joined with semicolons."""
    parts = answer if isinstance(answer, list) else [answer]
    text = "; ".join([text_of(part, repr(column)) for part in parts])
    if not text.strip():
        raise BadRowError(f"the answer ({column!r}) is empty or missing")
    return turn("assistant", text)


def _accepted_answers(cell: object, column: str) -> list[str]:
    """Return the distinct texts in ``cell``, if it lists answers of which any one is right."""
    if not _ACCEPTED_ANSWERS_COLUMN.search(column):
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
