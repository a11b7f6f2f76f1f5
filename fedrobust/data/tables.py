"""Find a table's header, and name the cells under it. The CSV and xlsx readers share this.

Here a *line* is a ``Row`` whose value is a list of cells, or else a ``BadRowError``. The header
need not be the first line, since exported tables often have a title above it.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from fedrobust.data.rows import BadRowError, Reading, Recogniser, Row
from fedrobust.data.shapes import MAX_NAME_CHARACTERS, normalise_column_name
from fedrobust.errors import InputError

HEADER_SEARCH_LINES = 30
"""How many non-blank lines are searched for the header."""
_LATE_HEADER_SEARCH_LINES = 2000
"""If that search fails, how many lines are searched in order to explain the failure."""


def is_blank(line: Row) -> bool:
    return isinstance(line.value, list) and not "".join(line.value).strip(" \t\xa0\x1a")


def find_header(lines: Iterable[Row], recognises: Recogniser) -> int | None:
    """Return the position of the first line whose cells are known column names."""
    for position, (_, cells) in enumerate(lines):
        if isinstance(cells, list) and recognises(cells):
            return position
    return None


def refuse_late_header(path: Path, lines: Iterator[Row], recognises: Recogniser) -> None:
    """After a failed search, raise an error that says so if the header is merely too far down."""
    for lines_above, (place, cells) in enumerate(islice(lines, _LATE_HEADER_SEARCH_LINES)):
        if isinstance(cells, list) and recognises(cells):
            raise InputError(
                f"{path}, {place}: the header has {lines_above:,} lines above it, and the limit is "
                f"{HEADER_SEARCH_LINES - 1}. Delete those lines."
            )


def likeliest_header(lines: Iterable[Row]) -> list[str]:
    """Guess the column names, for an error message: the first line with the most filled cells."""
    widest: list[str] = []
    for _, cells in lines:
        if isinstance(cells, list):
            filled = [cell for cell in cells if cell.strip()]
            if len(filled) > len(widest):
                widest = filled
    return widest


def rows_under_header(
    path: Path, lines: Iterator[Row], header_position: int, reading: Reading
) -> Iterator[Row]:
    """Yield each line under the header, as cells by column name. ``lines`` has no blank line.

    Files that were joined end to end repeat the header. A repeat is passed over, unless its
    columns are in another order: the rows after it would then be misread, so it is refused.
    """
    for title in islice(lines, header_position):
        reading.notes.append(f"{path}, {title.place}: passed over, as it is above the header.")
    names = [normalise_column_name(name) for name in next(lines).value]
    while not names[-1]:
        names.pop()

    width = len(names)
    repeats = 0
    for place, cells in lines:
        if isinstance(cells, BadRowError):
            yield Row(place, cells)
        elif len(cells) > width and "".join(cells[width:]).strip():
            cause = f"it has {len(cells)} cells, and the header has {width}"
            yield Row(place, BadRowError(f"{cause}; a cell that holds the separator needs quotes"))
        elif _is_same_header(cells, names):
            repeats += 1
        elif _is_reordered_header(cells, names):
            cause = "it is a header in another order. Split the file there, and name their folder"
            raise InputError(f"{path}, {place}: {cause}.")
        else:
            padded = cells + [""] * (width - len(cells))
            yield Row(place, dict(zip(names, padded, strict=False)))
    if repeats:
        reading.notes.append(f"{path}: passed over {repeats} repeat(s) of the header.")


def _is_same_header(cells: list[str], names: list[str]) -> bool:
    # This runs for every row, so the first cell is tried alone, which is nearly always enough.
    if normalise_column_name(cells[0][:MAX_NAME_CHARACTERS]) != names[0]:
        return False
    return [normalise_column_name(cell) for cell in cells[: len(names)]] == names


def _is_reordered_header(cells: list[str], names: list[str]) -> bool:
    if len(cells[0]) >= MAX_NAME_CHARACTERS or normalise_column_name(cells[0]) not in names:
        return False
    return sorted(normalise_column_name(cell) for cell in cells[: len(names)]) == sorted(names)
