"""Recognise a row's shape from its column names, and make samples of it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from fedrobust.data import labels
from fedrobust.data.conventions import MAX_STUDIED_ROWS, STUDIED_ROWS, Conventions, may_need_study
from fedrobust.data.conversations import is_filled
from fedrobust.data.preferences import PAIRS
from fedrobust.data.row_samples import CONTEXT, RowReader
from fedrobust.data.rows import RULES, BadRowError, Row
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, quote

_GAPS = re.compile(r"[\s_-]+")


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
    is_pair: bool = False
    """Whether ``prompt`` and ``answer`` are instead a preference pair's chosen and rejected."""

    @property
    def columns(self) -> list[str]:
        return [self.prompt] if self.answer is None else [self.prompt, self.answer]


def _pair(prompt: str, answer: str) -> Shape:
    return Shape(f"{prompt}/{answer}", prompt, answer, tuple(c for c in CONTEXT if c != prompt))


# The first tier with a match decides. Two matches in one tier are ambiguous.
_TIERS = (
    (Shape("messages", "messages"),),
    (Shape("ShareGPT", "conversations"), Shape("ShareGPT", "conversation")),
    (
        Shape("Alpaca", "instruction", "output", CONTEXT),
        Shape("Dolly", "instruction", "response", CONTEXT),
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
    (_pair("question", "answerkey"),),
    (_pair("question", "answers"),),
    (_pair("text", "label_text"),),
    (_pair("text", "label"),),
    (_pair("text", "category"), _pair("text", "intent")),
    (Shape("trajectory", "history"),),
    (Shape("trajectory", "trajectory"),),
)

_PREFERENCE_TIERS = tuple((Shape("preference pairs", *pair, is_pair=True),) for pair in PAIRS)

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


class Shapes:
    """The built-in shapes, or the one that the user's ``prompt`` and ``response`` columns make.

    With ``unanswered``, rows need only a prompt, and any answer is replaced by a placeholder.
    ``rules`` is ``data.reading``.
    """

    def __init__(
        self,
        prompt: str | None = None,
        response: str | None = None,
        *,
        unanswered: bool = False,
        rules: int = RULES,
    ) -> None:
        self.rules, self._conventions = rules, Conventions()
        self._prompts = ((tidy(prompt),) if prompt else _PROMPTS) if unanswered else ()
        if not unanswered and (prompt is None) != (response is None):
            raise InputError("Name both columns, with --prompt and --response, or neither.")
        self._named = None
        if prompt is not None and response is not None and not unanswered:
            self._named = Shape("named columns", tidy(prompt), tidy(response))
        self.notes = Counter[str]()
        """What was left out of rows, or guessed, and in how many."""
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

    def studied(self, source: object, rows: Iterator[Row]) -> Iterator[Row]:
        """One file's ``rows``, after a look at the first few if it has labels or choices."""
        self._conventions = Conventions()
        for row in rows:
            names = row.value if isinstance(row.value, dict) and self.rules > 1 else ()
            if not any(may_need_study(tidy(str(name))) for name in names):
                yield row
                continue
            head = [row, *islice(rows, STUDIED_ROWS - 1)]
            located = self._all_located(head)
            while self.rules > 2 and located and len(head) < MAX_STUDIED_ROWS:
                undecided = labels.may_be_sorted([cells for _, cells in located])
                more = list(islice(rows, len(head))) if undecided else []
                if not more:
                    break
                head += more
                located += self._all_located(more)
            if located:
                shape, cells = located[0][0], [own for _, own in located]
                if self._prompts:  # a prompt has no answer for a label to be about
                    cells = [_without_labels(row) for row in cells]
                try:
                    self._conventions = Conventions.of(
                        cells, shape.prompt, shape.answer, self.rules
                    )
                except BadRowError as problem:
                    raise InputError(f"{source}: {problem}.") from None
            yield from head
            yield from rows

    def _all_located(self, rows: list[Row]) -> list[tuple[Shape, dict[str, Any]]]:
        located = []
        for _, value in rows:
            with suppress(BadRowError):  # it is reported when its turn comes
                located.append(self._located(value))
        return located

    def samples(self, row: object) -> tuple[str, list[Sample]]:
        """The name of the row's shape, and its samples. Raises :class:`BadRowError`."""
        shape, columns = self._located(row)
        named = bool(self._named)
        reader = RowReader(columns, shape.columns, self._conventions, named=named, rules=self.rules)
        if self._prompts:
            samples = [reader.unanswered(shape.prompt, shape.context)]
        elif shape.is_pair:
            samples = [reader.pair(*shape.columns)]
        elif shape.name == "self-instruct":
            samples = reader.instances(shape.prompt)
        else:
            samples = [reader.answered(shape.prompt, shape.answer, shape.context)]
        for note in reader.notes():
            self.notes[note] += 1
        return shape.name, samples

    def _located(self, row: object) -> tuple[Shape, dict[str, Any]]:
        """The row's shape, and its cells by tidied name."""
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
        if shape.is_pair:  # beside a plain shape, blanks and flags are no answers
            rest = tuple(n for n in filled if n not in shape.columns or _is_answer(columns[n]))
            shape = self._shape(rest) if self._matches(rest) else shape
        return shape, columns

    def _match(self, names: tuple[str, ...]) -> list[Shape]:
        if self._prompts:
            context = CONTEXT if len(self._prompts) > 1 else ()
            named = (name for name in self._prompts if name in names)
            return [Shape(n, n, None, tuple(c for c in context if c != n)) for n in named][:1]
        tiers = (*_PREFERENCE_TIERS, *_TIERS) if self.rules > 1 else _TIERS
        for tier in [(self._named,)] if self._named else tiers:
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


def _is_answer(cell: object) -> bool:
    return isinstance(cell, str | list | dict) and is_filled(cell)


def _without_labels(cells: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: cell
        for name, cell in cells.items()
        if name not in (*labels.COLUMNS, *labels.POSSIBLE_COLUMNS)
    }
