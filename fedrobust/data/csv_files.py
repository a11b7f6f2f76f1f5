"""Read rows from CSV and TSV. Every cell is text: ``NA``, ``null`` and ``007`` stay as they are.

The separator is not taken from the file's name. Each one is tried, and the separator under which a
header is recognised soonest is used. A stray quote costs one row, and not the rest of the file.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from fedrobust.data import tables
from fedrobust.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRowError, Reading, Row
from fedrobust.data.shapes import Shapes
from fedrobust.data.text_files import TextFile

MAX_ROW_LINES = 250_000

_SEPARATORS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
"""Excel's first line that declares the separator, such as ``sep=;``."""
_MAX_SUSPECT_ROWS_SHOWN = 5

_NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class _Layout:
    """One way to split a file into cells."""

    separator: str
    skip_spaces: bool
    """Whether spaces after a separator are padding, as in ``prompt, response``."""
    has_sep_line: bool


class _Header(NamedTuple):
    """A header, and the layout under which it was recognised."""

    position: int
    """How many non-blank lines are above it."""
    names: list[str]
    layout: _Layout


def csv_rows(file: TextFile, shapes: Shapes, reading: Reading) -> Iterator[Row]:
    """Yield each row under the header, as cells by column name."""
    # This limit is a setting of the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(file, shapes)
    if header is None:
        return
    shapes.check_header(file.path, header.names)

    separator = header.layout.separator
    lines = _lines_of_cells(file, header.layout)
    suspect_places: list[str] = []
    for row in tables.rows_under_header(file.path, lines, header.position, reading):
        if len(suspect_places) < _MAX_SUSPECT_ROWS_SHOWN and _swallows_rows(row.value, separator):
            suspect_places.append(row.place)
        yield row
    if suspect_places:
        reading.notes.append(
            f"{file.path}, {', '.join(suspect_places)}: a quoted cell holds lines that look like "
            'rows. If they are rows, a stray quote has joined them; write " as "" inside quotes.'
        )


def _find_header(file: TextFile, shapes: Shapes) -> _Header | None:
    """Try each layout, and return the earliest header, or the widest of those that tie.

    Return None for an empty file. Raise ``InputError`` for any other file with no known header.
    """
    sep_line = _SEP_LINE.fullmatch(next(file.lines(), ""))
    separators = sep_line[1] if sep_line else _SEPARATORS
    has_sep_line = sep_line is not None

    headers = []
    guessed_names = []
    for separator in separators:
        for skip_spaces in (False, True):
            lines = _lines_of_cells(file, _Layout(separator, skip_spaces, has_sep_line))
            first_lines = list(islice(lines, tables.HEADER_SEARCH_LINES))
            guessed_names.append(tables.likeliest_header(first_lines[:5]))
            position = tables.find_header(first_lines, shapes.recognises)
            if position is not None:
                names = first_lines[position].value
                is_padded = len(names) > 1 and (skip_spaces or _are_padded(names[1:]))
                layout = _Layout(separator, is_padded, has_sep_line)
                headers.append(_Header(position, names, layout))
                break
    if headers:
        return min(headers, key=_header_rank)

    for separator in separators:
        lines = _lines_of_cells(file, _Layout(separator, True, has_sep_line))
        tables.refuse_late_header(file.path, lines, shapes.recognises)
    if any(guessed_names):
        raise shapes.unknown_columns_error(file.path, max(guessed_names, key=len))
    return None


def _header_rank(header: _Header) -> tuple[int, int, str]:
    return header.position, -len(header.names), header.layout.separator


def _are_padded(names: list[str]) -> bool:
    """Whether each name has a space before it and none after it."""
    return all(name.startswith(" ") and name == name.rstrip() for name in names)


def _swallows_rows(row: object, separator: str) -> bool:
    """Whether a cell seems to hold whole rows, as happens between two stray quotes.

    Each full line of such a cell has as many separators as a row. A separator with a space after
    it is a sign of prose instead.
    """
    if not isinstance(row, dict):
        return False
    for cell in row.values():
        if "\n" in cell and f"{separator} " not in cell:
            full_lines = cell.split("\n")[:-1]
            if all(line.lstrip().count(separator) == len(row) - 1 for line in full_lines):
                return True
    return False


def _lines_of_cells(file: TextFile, layout: _Layout) -> Iterator[Row]:
    """Yield each record that is not blank, as a list of cells.

    A stray quote makes ``csv.reader`` take in later lines until it fails. The record's first line
    is then reported as broken, and a new reader starts at the line after it.
    """
    separator = layout.separator
    unread = _numbered_lines(file, after=1 if layout.has_sep_line else 0)
    to_reread: deque[_NumberedLine] = deque()
    record_lines: list[_NumberedLine] = []  # the lines of the record that is being parsed

    def feed_reader() -> Iterator[str]:
        """Yield lines, but stop, so that the reader fails, if a record grows past the limits."""
        continued_characters = 0
        while True:
            line = to_reread.popleft() if to_reread else next(unread, None)
            if line is None:
                return
            _, text = line
            continued_characters = continued_characters + len(text) if record_lines else 0
            record_lines.append(line)
            if continued_characters > MAX_ROW_CHARACTERS or len(record_lines) > MAX_ROW_LINES:
                return
            yield text.lstrip("\ufeff")

    while True:
        reader = csv.reader(
            feed_reader(), delimiter=separator, skipinitialspace=layout.skip_spaces, strict=True
        )
        try:
            for cells in reader:
                first_number, _ = record_lines[0]
                record_lines.clear()
                row = Row(f"line {first_number}", cells)
                if not tables.is_blank(row):
                    yield row
            return
        except csv.Error:
            (first_number, first_text), *later_lines = record_lines
            record_lines.clear()

        place = f"line {first_number}"
        exceeded_limit = _exceeded_limit(later_lines)
        last_number = _end_of_record(file, separator, first_number) if exceeded_limit else None
        if last_number is not None:
            # The quotes are sound, and the record is only too large. Go on after it.
            unread = _numbered_lines(file, after=last_number)
            to_reread.clear()
            yield Row(place, BadRowError(exceeded_limit))
            continue

        to_reread.extendleft(reversed(later_lines))
        if separator == "\t":
            # Many programs write TSV with no quoting at all, so there a quote is just a character.
            yield Row(place, first_text.rstrip("\n").split("\t"))
        else:
            cause = 'a quote is not closed; inside a quoted cell, write " as ""'
            yield Row(place, BadRowError(cause))


def _numbered_lines(file: TextFile, *, after: int) -> Iterator[_NumberedLine]:
    return islice(enumerate(file.lines(), 1), after, None)


def _exceeded_limit(later_lines: list[_NumberedLine]) -> str | None:
    """Name the limit that a record exceeds, if any, given its lines after the first."""
    if 1 + len(later_lines) > MAX_ROW_LINES:
        return f"a quoted cell is over the limit of {MAX_ROW_LINES:,} lines"
    if sum(len(text) for _, text in later_lines) > MAX_ROW_CHARACTERS:
        return TOO_LONG
    return None


def _end_of_record(file: TextFile, separator: str, first_number: int) -> int | None:
    """Return the number of the line on which a record ends, or None if its quotes are broken.

    The record is too large to hold in memory, so each of its lines is parsed alone.
    """
    inside_quotes = False
    for number, line in _numbered_lines(file, after=first_number - 1):
        if inside_quotes and '"' not in line:
            continue
        # A line that goes on with a quoted cell needs that cell's opening quote. If the line also
        # ends inside a cell, the reader goes on to the second line given here, a closing quote.
        text = f'"{line}' if inside_quotes else line
        reader = csv.reader([text, '"'], delimiter=separator, strict=True)
        try:
            next(reader)
        except csv.Error:
            return None
        inside_quotes = reader.line_num > 1
        if not inside_quotes:
            return number
    return None
