"""What the readers of all file formats share: the ``Row`` that they yield, errors and limits."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple

from fedrobust.errors import InputError

RULES_VERSION: Final = 3
"""The current version of the rules for reading and splitting rows.

A stored run must find the same rows when it is resumed, so it keeps the version that it began with
(``data.reading``). Functions take that version as ``rules_version``.

1. Reads prompts, answers, turns and tools, from every data file of a folder.
2. Also reads reasoning, weights, choices, labels, preference pairs and turns in JSON text. Drops
   the nulls that Arrow adds, and reads only one split of a folder.
3. Also reads answers that are objects, lists of accepted answers, and more words as labels. Passes
   over copies of files, tells a split's name from a topic, and holds rows out by their hash.
"""

MAX_ROW_CHARACTERS = 1 << 26
MAX_DEPTH = 100
"""The most levels of nesting in one row."""

FREE_EXPANSION_BYTES = 1 << 30
"""Any compressed file may expand to this size."""
MAX_EXPANSION_RATIO = 200
"""Beyond ``FREE_EXPANSION_BYTES``, a compressed file may expand to this many times its size."""

TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

Recogniser = Callable[[Collection[str]], bool]
"""Tells whether a sample can be made from columns with these names."""


class BadRowError(Exception):
    """One row is broken. The message is the cause, and the reader adds the file and the line."""


class UnwantedRowError(Exception):
    """A valid row has nothing to train. The message completes the note "Left out N row(s) ..."."""


class Row(NamedTuple):
    """One record of a file, and its place in the file."""

    place: str
    """Where a person would look for the record, such as ``line 7``."""
    value: Any
    """The record's content, or else the :class:`BadRowError` that says why it cannot be read.

    The error is yielded and not raised, so that reading can go on after a broken row.
    """


@dataclass
class Reading:
    """A report on the reading of one source, which is filled in as the samples stream."""

    rows: int = 0
    samples: int = 0
    skipped: int = 0
    """How many broken rows were skipped."""
    problems: list[str] = field(default_factory=list)
    """The place and cause of the first skipped rows."""
    shapes: dict[str, int] = field(default_factory=dict)
    """How many rows had each shape, such as ``Alpaca``."""
    notes: list[str] = field(default_factory=list)
    """For the user: each guess that was made, and everything that was passed over."""


def check_expansion(path: Path, expanded_bytes: int) -> None:
    """Refuse a compressed file that expands past the limit, as a decompression bomb does."""
    if expanded_bytes <= FREE_EXPANSION_BYTES:
        return
    if expanded_bytes > MAX_EXPANSION_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} expands to over 1 GiB and over {MAX_EXPANSION_RATIO} times its size, which is "
            "the limit. If it is real data, save it uncompressed as JSON Lines or CSV."
        )
