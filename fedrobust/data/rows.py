"""The rows that each file format's reader yields, and the limits that all share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple

from fedrobust.errors import InputError

RULES: Final = 3
"""The version of the rules for reading and splitting rows. A stored run keeps the one it had."""

MAX_ROW = 1 << 26
"""Characters in one row."""

MAX_DEPTH = 100
"""Levels of nesting in one row."""

FREE_EXPANSION = 1 << 30
MAX_RATIO = 200
"""A compressed file may expand to ``FREE_EXPANSION`` bytes, or to this many times its size."""

TOO_LONG = f"the row is over the limit of {MAX_ROW:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


class BadRowError(Exception):
    """One row cannot be used. The message is the cause."""


class UnwantedRowError(Exception):
    """A sound row has nothing to train. The message follows "left out N row(s)"."""


class Row(NamedTuple):
    """One record of a file, and where it stands."""

    place: str
    """Where a person would look for it, such as ``line 7``."""
    value: Any
    """Its content, or the :class:`BadRowError` that says why it has none."""


@dataclass
class Reading:
    """What happened while a source was read, filled in as it streams."""

    rows: int = 0
    samples: int = 0
    skipped: int = 0
    problems: list[str] = field(default_factory=list)
    """The place and cause of the first skipped rows."""
    shapes: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Each guess that was made, and whatever was passed over as not being a row."""


def check_expansion(path: Path, expanded: int) -> None:
    if expanded > FREE_EXPANSION and expanded > MAX_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} expands to over 1 GiB and over {MAX_RATIO} times its size, which is the "
            "limit. If it is real data, save it uncompressed as JSON Lines or CSV."
        )
