"""Recognise a row's shape from its column names, and make samples of the row.

A *shape* says which columns hold the prompt and the answer. For example, the Alpaca shape has
``instruction`` and ``output``. To support other column names, add a shape to ``_TIERS``.

    shapes = Shapes()
    for row in shapes.study_file(path, rows):
        shape_name, samples = shapes.make_samples(row.value)
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from fedrobust.data import labels
from fedrobust.data.cells import is_filled
from fedrobust.data.conventions import MAX_STUDIED_ROWS, STUDIED_ROWS, Conventions, needs_study
from fedrobust.data.preferences import PAIR_COLUMNS
from fedrobust.data.row_samples import CONTEXT_COLUMNS, RowReader
from fedrobust.data.rows import RULES_VERSION, BadRowError, Row
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, quote

MAX_NAME_CHARACTERS = 200
"""When a cell is tried as a column's name, only this much of it is looked at."""

_WORD_GAPS = re.compile(r"[\s_-]+")


@lru_cache(maxsize=4096)
def normalise_column_name(name: str) -> str:
    """Normalise a column's name: lower case, no invisible marks, and ``_`` between words."""
    visible = name.replace("\ufeff", "").replace("\u200b", "")
    return _WORD_GAPS.sub("_", visible.strip().casefold())


@dataclass(frozen=True)
class Shape:
    """The columns in which a row keeps its prompt and its answer."""

    name: str
    prompt: str
    answer: str | None = None
    """None if the column ``prompt`` holds the whole conversation."""
    context: tuple[str, ...] = ()
    """Columns whose text, if there is any, follows the prompt after a blank line."""
    is_preference_pair: bool = False
    """If so, ``prompt`` and ``answer`` are instead the columns of the chosen and rejected side."""

    @property
    def columns(self) -> list[str]:
        """The columns that a row must have."""
        return [self.prompt] if self.answer is None else [self.prompt, self.answer]


def _context_beside(prompt: str) -> tuple[str, ...]:
    return tuple(column for column in CONTEXT_COLUMNS if column != prompt)


def _two_columns(prompt: str, answer: str) -> Shape:
    return Shape(f"{prompt}/{answer}", prompt, answer, _context_beside(prompt))


# The first tier with a matching shape decides. A row that matches two shapes of that tier is
# ambiguous, and is refused.
_TIERS = [
    [Shape("messages", "messages")],
    [Shape("ShareGPT", "conversations"), Shape("ShareGPT", "conversation")],
    [
        Shape("Alpaca", "instruction", "output", CONTEXT_COLUMNS),
        Shape("Dolly", "instruction", "response", CONTEXT_COLUMNS),
        Shape("self-instruct", "instruction", "instances"),
        Shape("HumanEval", "prompt", "canonical_solution"),
        _two_columns("prompt", "completion"),
        _two_columns("prompt", "response"),
        _two_columns("question", "answer"),
    ],
    [
        _two_columns("prompt", "answer"),
        _two_columns("question", "response"),
        _two_columns("query", "response"),
    ],
    [_two_columns("instruction", "answer"), _two_columns("instruction", "completion")],
    [
        _two_columns("prompt", "output"),
        _two_columns("question", "output"),
        _two_columns("query", "output"),
    ],
    [_two_columns("input", "output")],
    [_two_columns("question", "answerkey")],
    [_two_columns("question", "answers")],
    [_two_columns("text", "label_text")],
    [_two_columns("text", "label")],
    [_two_columns("text", "category"), _two_columns("text", "intent")],
    [Shape("trajectory", "history")],
    [Shape("trajectory", "trajectory")],
]

# These are tried before _TIERS.
_PREFERENCE_TIERS = [
    [Shape("preference pairs", chosen, rejected, is_preference_pair=True)]
    for chosen, rejected in PAIR_COLUMNS
]

# Where a prompt is looked for, in this order, when rows need no answer.
_PROMPT_COLUMNS = (
    "messages",
    "conversations",
    "instruction",
    "prompt",
    "question",
    "query",
    "input",
    "text",
)

_Cells = dict[str, Any]
"""A row's cells, by normalised column name."""


class Shapes:
    """The shapes that one source's rows may have.

    Args:
        prompt: The prompt's column, if the user names it. The built-in shapes are then not tried.
        response: The answer's column, if the user names it.
        prompts_only: Rows need only a prompt, and every sample gets a placeholder answer.
        rules_version: See ``rows.RULES``.
    """

    def __init__(
        self,
        prompt: str | None = None,
        response: str | None = None,
        *,
        prompts_only: bool = False,
        rules_version: int = RULES_VERSION,
    ) -> None:
        self.rules_version = rules_version
        self.notes = Counter[str]()
        """Each note on what was guessed or left out, with the number of rows that it is about."""
        self._prompts_only = prompts_only
        self._named_prompt = normalise_column_name(prompt) if prompt else None
        self._named_shape: Shape | None = None
        if not prompts_only:
            if prompt is not None and response is not None:
                self._named_shape = Shape(
                    "named columns", normalise_column_name(prompt), normalise_column_name(response)
                )
            elif prompt is not None or response is not None:
                raise InputError("Name both columns, with --prompt and --response, or neither.")
        self._tiers = self._tiers_to_try()
        self._conventions = Conventions()
        self._matching_shapes = lru_cache(maxsize=256)(self._search_tiers)

    def recognises(self, names: Collection[str]) -> bool:
        """Whether columns with these names fit some shape."""
        normalised = tuple(normalise_column_name(name[:MAX_NAME_CHARACTERS]) for name in names)
        return bool(self._matching_shapes(normalised))

    def unknown_columns_error(self, source: object, names: Collection[str]) -> InputError:
        """Make the error for a table in which no header is recognised."""
        return InputError(f"{source}: {self._why_no_shape_fits(names)}.")

    def check_header(self, source: object, names: Collection[str]) -> None:
        """Refuse a header that fits two shapes, or that repeats one of its shape's columns."""
        try:
            self._only_shape(tuple(map(normalise_column_name, names)))
        except BadRowError as problem:
            raise InputError(f"{source}: {problem}.") from None

    def study_file(self, source: object, rows: Iterator[Row]) -> Iterator[Row]:
        """Yield one file's rows unchanged, and learn the file's conventions on the way.

        At the first row that may have labels or choices, more rows are read ahead to settle what
        those mean. ``make_samples`` then follows the conventions, until the next file.
        """
        self._conventions = Conventions()
        for row in rows:
            if self._needs_study(row.value):
                yield from self._learn_conventions(source, row, rows)
                yield from rows
                return
            yield row

    def make_samples(self, row: object) -> tuple[str, list[Sample]]:
        """Return the name of the row's shape, and the row's samples.

        Raises:
            BadRowError: The row is broken.
            UnwantedRowError: The row marks no answer for training.
        """
        shape, cells = self._shape_and_cells(row)
        reader = RowReader(
            cells,
            shape.columns,
            self._conventions,
            user_named_columns=self._named_shape is not None,
            rules_version=self.rules_version,
        )
        if self._prompts_only:
            samples = [reader.read_unanswered(shape.prompt, shape.context)]
        elif shape.is_preference_pair:
            samples = [reader.read_preference_pair(*shape.columns)]
        elif shape.name == "self-instruct":
            samples = reader.read_instances(shape.prompt)
        else:
            samples = [reader.read_answered(shape.prompt, shape.answer, shape.context)]
        for note in reader.collect_notes():
            self.notes[note] += 1
        return shape.name, samples

    def _tiers_to_try(self) -> Sequence[Sequence[Shape]]:
        if self._prompts_only:
            if self._named_prompt is not None:
                return [[Shape(self._named_prompt, self._named_prompt)]]
            return [
                [Shape(name, prompt=name, answer=None, context=_context_beside(name))]
                for name in _PROMPT_COLUMNS
            ]
        if self._named_shape:
            return [[self._named_shape]]
        if self.rules_version >= 2:
            return _PREFERENCE_TIERS + _TIERS
        return _TIERS

    def _needs_study(self, row: object) -> bool:
        if self.rules_version < 2 or not isinstance(row, dict):
            return False
        return any(needs_study(normalise_column_name(str(name))) for name in row)

    def _learn_conventions(self, source: object, first: Row, rest: Iterator[Row]) -> list[Row]:
        """Read rows ahead, set the conventions from them, and return the rows that were read."""
        read_ahead = [first, *islice(rest, STUDIED_ROWS - 1)]
        shaped_rows = self._shapes_and_cells(read_ahead)
        if not shaped_rows:
            return read_ahead

        # In a file that is sorted by label, the first rows show only one of the label's values.
        while self.rules_version >= 3 and len(read_ahead) < MAX_STUDIED_ROWS:
            if not labels.may_be_sorted([cells for _, cells in shaped_rows]):
                break
            more = list(islice(rest, len(read_ahead)))
            if not more:
                break
            read_ahead += more
            shaped_rows += self._shapes_and_cells(more)

        shape, _ = shaped_rows[0]
        rows = [cells for _, cells in shaped_rows]
        if self._prompts_only:  # a prompt has no answer for a label to be about
            rows = [_without_labels(cells) for cells in rows]
        try:
            self._conventions = Conventions.infer(
                rows, shape.prompt, shape.answer, self.rules_version
            )
        except BadRowError as problem:
            raise InputError(f"{source}: {problem}.") from None
        return read_ahead

    def _shapes_and_cells(self, rows: list[Row]) -> list[tuple[Shape, _Cells]]:
        """Return the shape and the cells of each row that is not broken."""
        shaped_rows = []
        for row in rows:
            with suppress(BadRowError):  # make_samples reports it later
                shaped_rows.append(self._shape_and_cells(row.value))
        return shaped_rows

    def _shape_and_cells(self, row: object) -> tuple[Shape, _Cells]:
        if not isinstance(row, Mapping):
            row = self._with_column_names(row)
        names = tuple(normalise_column_name(str(key)) for key in row)
        cells = dict(zip(names, row.values(), strict=True))

        # A table that mixes shapes has every column in every row, with nulls in the unused ones.
        filled_names = tuple(
            name for name, cell in zip(names, row.values(), strict=True) if cell is not None
        )
        shape = self._only_shape(filled_names if self._matching_shapes(filled_names) else names)

        if shape.is_preference_pair:
            # "chosen" and "rejected" may hold blanks or flags, beside columns of another shape.
            usable_names = tuple(
                name
                for name in filled_names
                if name not in shape.columns or _can_be_answer(cells[name])
            )
            if self._matching_shapes(usable_names):
                shape = self._only_shape(usable_names)
        return shape, cells

    def _with_column_names(self, row: object) -> Mapping[Any, Any]:
        """Give column names to a row that is a bare text or list."""
        if isinstance(row, str) and self._prompts_only:
            return {"prompt" if self._named_prompt is None else self._named_prompt: row}
        if not isinstance(row, list):
            raise BadRowError(f"{quote(row)} is not an object with named columns")
        if row and isinstance(row[0], Mapping):
            return {"messages": row}
        if self._named_shape:  # the user names positions, from 1
            return dict(enumerate(row, 1))
        if len(row) != 2:
            raise BadRowError(
                f"{quote(row)} is not an object with named columns; for lists, give positions, "
                "such as --prompt 1 --response 2"
            )
        if all(isinstance(cell, str) for cell in row) and self.recognises(row):
            raise BadRowError(f"{quote(row)} looks like a header. Use objects, or save as CSV")
        return {"prompt": row[0], "response": row[1]}

    def _search_tiers(self, names: tuple[str, ...]) -> list[Shape]:
        """Return the matching shapes of the first tier that has any."""
        present = set(names)
        for tier in self._tiers:
            matches = [shape for shape in tier if present.issuperset(shape.columns)]
            if matches:
                return matches
        return []

    def _only_shape(self, names: tuple[str, ...]) -> Shape:
        """Return the one shape that these columns fit, or raise ``BadRowError``."""
        matches = self._matching_shapes(names)
        if not matches:
            raise BadRowError(self._why_no_shape_fits(names))
        if len(matches) > 1:
            options = " or ".join("/".join(shape.columns) for shape in matches)
            raise BadRowError(f"the sample could be {options}. Choose with --prompt and --response")
        shape = matches[0]
        for column in (*shape.columns, *shape.context):
            if names.count(column) > 1:
                raise BadRowError(f"two columns are named {column!r}. Rename or remove one")
        return shape

    def _why_no_shape_fits(self, names: Collection[str]) -> str:
        actual = list_columns(names)
        if self._prompts_only:
            expected = " or ".join(repr(shape.prompt) for (shape,) in self._tiers)
            return f"no column is named {expected}. They are {actual}"
        if self._named_shape:
            expected = " and ".join(map(quote, self._named_shape.columns))
            return f"{expected} are not both among the columns, which are {actual}"
        return (
            f"no known shape fits the columns, which are {actual}. Name the two to use with "
            "--prompt and --response (in a scenario, data.prompt and data.response), under a "
            "header row"
        )


def list_columns(names: Collection[str]) -> str:
    """List a file's column names for an error message."""
    return ", ".join(quote(name, 40) for name in list(names)[:30]) or "none"


def _can_be_answer(cell: object) -> bool:
    return isinstance(cell, str | list | dict) and is_filled(cell)


def _without_labels(cells: _Cells) -> _Cells:
    return {name: cell for name, cell in cells.items() if name not in labels.ALL_COLUMNS}
