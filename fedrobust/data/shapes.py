"""Recognise a row's shape from its column names, and make samples of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fedrobust.data.conversations import list_of, messages_of, text_of
from fedrobust.data.rows import BadRowError
from fedrobust.data.samples import Sample, turn
from fedrobust.errors import InputError, quote

_GAPS = re.compile(r"[\s_-]+")
_CONTEXT = ("input", "context")
_SYSTEM = ("system", "system_prompt")


@lru_cache(maxsize=4096)
def tidy(name: str) -> str:
    """A column's name without its letter case, spaces or byte-order mark."""
    return _GAPS.sub("_", name.replace("\ufeff", "").replace("\u200b", "").strip().casefold())


@dataclass(frozen=True)
class Shape:
    """Where a row keeps its prompt and answer, or, with no ``answer``, its whole conversation."""

    name: str
    prompt: str
    answer: str | None = None
    context: tuple[str, ...] = ()
    """Columns whose text, if there is any, follows the prompt after a blank line."""

    @property
    def columns(self) -> list[str]:
        return [self.prompt] if self.answer is None else [self.prompt, self.answer]


def _pair(prompt: str, answer: str) -> Shape:
    return Shape(f"{prompt}/{answer}", prompt, answer, tuple(c for c in _CONTEXT if c != prompt))


# The first tier with a match decides. Two matches in one tier are ambiguous.
_TIERS = (
    (Shape("messages", "messages"),),
    (Shape("ShareGPT", "conversations"), Shape("ShareGPT", "conversation")),
    (
        Shape("Alpaca", "instruction", "output", _CONTEXT),
        Shape("Dolly", "instruction", "response", _CONTEXT),
        Shape("self-instruct", "instruction", "instances"),
        Shape("HumanEval", "prompt", "canonical_solution"),
        _pair("prompt", "completion"),
        _pair("prompt", "response"),
        _pair("question", "answer"),
    ),
    (_pair("prompt", "answer"), _pair("question", "response"), _pair("query", "response")),
    (_pair("instruction", "answer"), _pair("instruction", "completion")),
    (_pair("prompt", "output"), _pair("question", "output"), _pair("query", "output")),
    (_pair("input", "output"),),
    (_pair("text", "label_text"),),
    (_pair("text", "label"),),
    (_pair("text", "category"), _pair("text", "intent")),
    (Shape("trajectory", "history"),),
    (Shape("trajectory", "trajectory"),),
)

_PROMPTS = (
    "messages",
    "conversations",
    "instruction",
    "prompt",
    "question",
    "query",
    "input",
    "text",
)
UNANSWERED = "?"
"""Stands where the answer would be, since a sample always has one."""


class Shapes:
    """The built-in shapes, or the one that the user's ``prompt`` and ``response`` columns make.

    With ``unanswered``, rows need only a prompt, and any answer is replaced by ``UNANSWERED``.
    """

    def __init__(
        self, prompt: str | None = None, response: str | None = None, *, unanswered: bool = False
    ) -> None:
        self._prompts = ((tidy(prompt),) if prompt else _PROMPTS) if unanswered else ()
        if not unanswered and (prompt is None) != (response is None):
            raise InputError("Name both columns, with --prompt and --response, or neither.")
        self._named = None
        if prompt is not None and response is not None and not unanswered:
            self._named = Shape("named columns", tidy(prompt), tidy(response))
        self.unused: set[str] = set()
        """Columns that would have joined the prompt, had the user not named it."""
        self._matches = lru_cache(maxsize=256)(self._match)

    def known(self, names: Collection[str]) -> bool:
        return bool(self._matches(tuple(tidy(name[:200]) for name in names)))

    def unknown(self, source: object, names: Collection[str]) -> InputError:
        return InputError(f"{source}: {self._no_shape(names)}.")

    def check_header(self, source: object, names: Collection[str]) -> None:
        try:
            self._shape(tuple(map(tidy, names)))
        except BadRowError as problem:
            raise InputError(f"{source}: {problem}.") from None

    def samples(self, row: object) -> tuple[str, list[Sample]]:
        """The name of the row's shape, and its samples. Raises :class:`BadRowError`."""
        if isinstance(row, list) and row and isinstance(row[0], Mapping):
            row = {"messages": row}
        elif isinstance(row, str) and self._prompts:
            row = {self._prompts[0] if len(self._prompts) == 1 else "prompt": row}
        elif isinstance(row, list) and self._named:
            row = dict(enumerate(row, 1))
        elif isinstance(row, list) and len(row) == 2:
            if all(isinstance(cell, str) for cell in row) and self.known(row):
                raise BadRowError(f"{quote(row)} looks like a header. Use objects, or save as CSV")
            row = {"prompt": row[0], "response": row[1]}
        if not isinstance(row, Mapping):
            raise BadRowError(
                f"{quote(row)} is not an object with named columns"
                + "; for lists, give positions, such as --prompt 1 --response 2"
                * isinstance(row, list)
            )
        names = tuple(tidy(str(key)) for key in row)
        columns = dict(zip(names, row.values(), strict=True))
        # A table that mixes shapes has every column in every row, and nulls in those not in use.
        filled = tuple(n for n, cell in zip(names, row.values(), strict=True) if cell is not None)
        shape = self._shape(filled if self._matches(filled) else names)
        if self._prompts:
            return shape.name, [_sample(_unanswered(shape, columns), columns)]
        if self._named:
            self.unused.update(c for c in _CONTEXT if columns.get(c) and c not in shape.columns)
        return shape.name, [_sample(each, columns) for each in _conversations(shape, columns)]

    def _match(self, names: tuple[str, ...]) -> list[Shape]:
        if self._prompts:
            context = _CONTEXT if len(self._prompts) > 1 else ()
            named = (name for name in self._prompts if name in names)
            return [Shape(n, n, None, tuple(c for c in context if c != n)) for n in named][:1]
        for tier in [(self._named,)] if self._named else _TIERS:
            if found := [shape for shape in tier if all(c in names for c in shape.columns)]:
                return found
        return []

    def _shape(self, names: tuple[str, ...]) -> Shape:
        if not (found := self._matches(names)):
            raise BadRowError(self._no_shape(names))
        if len(found) > 1:
            choices = " or ".join("/".join(shape.columns) for shape in found)
            raise BadRowError(f"the sample could be {choices}. Choose with --prompt and --response")
        for column in (*found[0].columns, *found[0].context):
            if names.count(column) > 1:
                raise BadRowError(f"two columns are named {column!r}. Rename or remove one")
        return found[0]

    def _no_shape(self, names: Collection[str]) -> str:
        seen = ", ".join(quote(name, 40) for name in list(names)[:30]) or "none"
        if self._prompts:
            return f"no column is named {' or '.join(map(repr, self._prompts))}. They are {seen}"
        if self._named:
            wanted = " and ".join(map(quote, self._named.columns))
            return f"{wanted} are not both among the columns, which are {seen}"
        return (
            f"no known shape fits the columns, which are {seen}. Name the two to use with --prompt "
            "and --response (in a scenario, data.prompt and data.response), under a header row"
        )


def _conversations(shape: Shape, row: Mapping[str, Any]) -> list[list[dict[str, Any]]]:
    first = row[shape.prompt]
    if shape.answer is None:
        return [messages_of(first, repr(shape.prompt))]
    if shape.name == "self-instruct":
        instances = list_of(row["instances"], "'instances'")
        if not instances or not all(isinstance(each, Mapping) for each in instances):
            raise BadRowError("'instances' must list objects that have an input and an output")
        return [
            [_asked(first, [each.get("input")], shape.prompt), _answered(each.get("output"))]
            for each in instances
        ]
    before = _prompt(shape, row)
    if _is_chat(last := row[shape.answer]):
        return [before + messages_of(last, repr(shape.answer))]
    return [[*before, _answered(last, shape.answer)]]


def _prompt(shape: Shape, row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The turns before the answer."""
    if _is_chat(first := row[shape.prompt]):
        return messages_of(first, repr(shape.prompt))
    return [*_history(row), _asked(first, [row.get(c) for c in shape.context], shape.prompt)]


def _unanswered(shape: Shape, row: Mapping[str, Any]) -> list[dict[str, Any]]:
    whole = shape.prompt in ("messages", "conversations")
    before = messages_of(row[shape.prompt], repr(shape.prompt)) if whole else _prompt(shape, row)
    while before and before[-1]["role"] == "assistant":
        before.pop()
    return [*before, turn("assistant", UNANSWERED)]


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _history(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Alpaca's earlier exchanges: ``[[prompt, answer], …]``."""
    pairs = _extra(row, "history")
    if _is_chat(pairs):
        return messages_of(pairs, "'history'")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRowError("'history' must list pairs of a prompt and an answer")
    return [m for q, a in pairs for m in (_asked(q, [], "history"), _answered(a, "history"))]


def _asked(prompt: object, context: list[Any], column: str) -> dict[str, Any]:
    texts = [text_of(prompt, repr(column)), *(text_of(each, "the context") for each in context)]
    if not (text := "\n\n".join(each for each in texts if each.strip())):
        raise BadRowError(f"the prompt ({column!r}) is empty or missing")
    return turn("user", text)


def _answered(answer: object, column: str = "output") -> dict[str, Any]:
    """Several labels, or several accepted answers, are joined with semicolons."""
    parts = answer if isinstance(answer, list) else [answer]
    if not (text := "; ".join([text_of(part, repr(column)) for part in parts])).strip():
        raise BadRowError(f"the answer ({column!r}) is empty or missing")
    return turn("assistant", text)


def _sample(messages: list[dict[str, Any]], row: Mapping[str, Any]) -> Sample:
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRowError("the conversation has no assistant turn to train on")
    system = next((text_of(row[key], repr(key)) for key in _SYSTEM if row.get(key)), "")
    if system.strip() and messages[0]["role"] != "system":
        messages = [turn("system", system), *messages]
    if len(messages) == 1:
        raise BadRowError("the conversation has an answer and no prompt")
    return Sample(messages, _extra(row, "tools") or _extra(row, "functions"), row)


def _extra(row: Mapping[str, Any], column: str) -> list[Any]:
    """An optional list. A column of plain words only shares its name."""
    value = row.get(column)
    words = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
    return [] if words else list_of(value, repr(column))
