"""What one row cannot settle, and a file's first rows can: what its labels and answers mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fedrobust.data import choices, labels

STUDIED_ROWS = 256
MAX_STUDIED_ROWS = 1 << 18
"""Where the first rows all have one label, as in a sorted file."""


@dataclass(frozen=True)
class Conventions:
    """How one file marks bad answers, and points to choices."""

    label: str | None = None
    """The column that calls answers good or bad."""
    pointers: Sequence[str] = ()
    """The ways that fit, of which the first is taken. With none, choices are not listed."""

    @staticmethod
    def of(
        rows: Sequence[Mapping[str, Any]], prompt: str, answer: str | None, rules: int
    ) -> "Conventions":
        """``prompt`` and ``answer`` are the shape's columns."""
        listed = ((row.get(answer or ""), choices.choices_in(row)) for row in rows[:STUDIED_ROWS])
        pointers = choices.pointers_that_fit([(said, own) for said, own in listed if own])
        return Conventions(labels.label_column(rows, prompt, answer, rules), pointers)


@lru_cache(maxsize=4096)
def may_need_study(column: str) -> bool:
    return column in (*labels.COLUMNS, *labels.POSSIBLE_COLUMNS) or bool(
        choices.COLUMN.fullmatch(column)
    )
