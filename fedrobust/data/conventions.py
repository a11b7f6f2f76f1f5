"""A file's conventions: the things that one row leaves open, but that many rows settle.

A column named ``label`` may hold a class, or may mark an answer as good or bad. The answer ``1``
to a multiple-choice question may be a choice's text or its position. ``Shapes.study_file`` reads
a file's first rows ahead, and this module decides both from them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fedrobust.data import choices, labels

STUDIED_ROWS = 256
"""How many rows are read ahead."""
MAX_STUDIED_ROWS = 1 << 18
"""How many rows may be read ahead while all have the same label, as in a sorted file."""


@dataclass(frozen=True)
class Conventions:
    """How one file marks bad answers, and how its answers refer to choices."""

    label_column: str | None = None
    """The column that marks answers as good or bad, if the file has one."""
    answer_styles: Sequence[str] = ()
    """The keys of ``choices.ANSWER_STYLES`` that fit the file. The first is used. If none fits,
    the choices are not listed in the prompts."""

    @staticmethod
    def infer(
        rows: Sequence[Mapping[str, Any]],
        prompt_column: str,
        answer_column: str | None,
        rules_version: int,
    ) -> "Conventions":
        """Decide the conventions from a file's first rows."""
        questions = []
        for row in rows[:STUDIED_ROWS]:
            row_choices = choices.choices_in(row)
            if row_choices:
                questions.append((row.get(answer_column or ""), row_choices))
        answer_styles = choices.fitting_styles(questions)
        label_column = labels.find_label_column(rows, prompt_column, answer_column, rules_version)
        return Conventions(label_column, answer_styles)


@lru_cache(maxsize=4096)
def needs_study(column: str) -> bool:
    """Whether a column with this name may hold labels or choices."""
    return column in labels.ALL_COLUMNS or bool(choices.COLUMN.fullmatch(column))
