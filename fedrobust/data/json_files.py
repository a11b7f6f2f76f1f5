"""Read rows from JSON Lines, or from JSON documents such as one large array.

The content decides which of the two a file is, and its name does not. A broken line of JSON Lines
costs one row. A broken document cannot be read any further.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from fedrobust.data.json_values import DECODER, ObjectWithRepeatedKey, parse
from fedrobust.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRowError,
    Recogniser,
    Row,
)
from fedrobust.data.text_files import TextFile
from fedrobust.errors import InputError, quote

_BLOCK_CHARACTERS = 1 << 20
_BLANKS = " \t\n\ufeff\x1a"
"""White space, a byte-order mark, and DOS's end-of-file mark."""
_NOT_BLANK = re.compile(f"[^{_BLANKS}]")
_NEAR_END_CHARACTERS = 16
"""A syntax error this near the end of the buffer may only mean that a value is cut off there."""


def json_rows(file: TextFile, recognises: Recogniser) -> Iterator[Row]:
    """Yield each row. ``recognises`` tells an object that is a row from one that wraps rows."""
    if _is_json_lines(file):
        for number, line in enumerate(file.lines(), 1):
            text = line.strip(_BLANKS)
            if text:
                yield Row(f"line {number}", _value_or_error(text.removesuffix(",")))
        return

    with file.open() as stream:
        parser = _StreamingParser(file.path, stream)
        while character := parser.peek():
            if character == "[":
                yield from parser.read_array_items()
            else:
                yield from _rows_in_document(file.path, parser.read_value(), recognises)


def _value_or_error(text: str) -> Any:
    try:
        return parse(text)
    except BadRowError as problem:
        return problem


def _is_json_lines(file: TextFile) -> bool:
    """Whether a file has a whole value on each line, as opposed to values that span lines."""
    with file.open() as text:
        start = text.read(_BLOCK_CHARACTERS).lstrip(_BLANKS)
    lines = [line for line in start.split("\n") if line.strip(_BLANKS)][:20]
    if not lines or start[0] not in "[{":
        return True
    if len(lines) == 1:
        return False
    if start[0] == "[":
        return isinstance(_value_or_error(lines[0]), list)
    if lines[0].rstrip()[-1] in "[{":  # the first line of an indented document
        return False
    # The first row may be broken, so any early line that is a whole object counts.
    unindented = (line.rstrip().removesuffix(",") for line in lines if line.startswith("{"))
    return any(isinstance(_value_or_error(line), dict) for line in unindented)


def _rows_in_document(path: Path, document: Row, recognises: Recogniser) -> Iterator[Row]:
    """Yield the rows of a top-level value that is not an array.

    The value is itself one row, unless it holds a table by column, or wraps a list of rows as
    ``{"data": [...]}`` does.
    """
    value = document.value
    if not isinstance(value, dict) or not value or isinstance(value, ObjectWithRepeatedKey):
        yield document
        return
    if _is_table_by_column(value):
        first_column = next(iter(value.values()))
        for index in first_column:
            yield Row(f"row {index}", {name: cells[index] for name, cells in value.items()})
        return

    list_keys = [key for key in value if _is_list_of_rows(value[key])]
    if recognises(value) or not list_keys:
        yield document
        return
    if len(list_keys) > 1:
        raise InputError(
            f"{path} holds several lists of rows: {', '.join(map(quote, list_keys[:9]))}. "
            "Save the one that you want as a file of its own."
        )
    (key,) = list_keys
    for number, item in enumerate(value[key], 1):
        yield Row(f"item {number} of {quote(key)}", item)


def _is_list_of_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_table_by_column(table: dict[str, Any]) -> bool:
    """Whether this is how pandas saves by default: ``{"column": {"0": cell, …}, …}``."""
    columns = list(table.values())
    if not all(isinstance(cells, dict) for cells in columns):
        return False
    indices = columns[0].keys()
    if not indices or not all(index.isdigit() for index in indices):
        return False
    return all(cells.keys() == indices for cells in columns)


class _StreamingParser:
    """Parses JSON values from a stream, and holds about one array item in memory at a time."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path = path
        self._stream = stream
        self._buffer = ""
        self._position = 0  # in the buffer, of the next character to parse
        self._line_number = 1  # in the file, of that character

    def peek(self) -> str:
        """Skip blanks, and return the next character, or "" at the end of the file."""
        while True:
            match = _NOT_BLANK.search(self._buffer, self._position)
            if match:
                self._advance_to(match.start())
                return match[0]
            self._advance_to(len(self._buffer))
            if not self._read_more():
                return ""

    def read_array_items(self) -> Iterator[Row]:
        """Yield the items of the array whose ``[`` is the next character."""
        self._advance_to(self._position + 1)
        count = 0
        while self.peek() != "]":
            place, value = self.read_value()
            count += 1
            yield Row(f"{place} (item {count})", value)
            character = self.peek()
            if character == ",":
                self._advance_to(self._position + 1)
            elif character != "]":
                raise self._error("a comma is missing" if character else "the file is cut short")
        self._advance_to(self._position + 1)

    def read_value(self) -> Row:
        """Parse the next value. If the buffer ends inside it, read more and parse it again."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _NEAR_END_CHARACTERS
                may_be_cut_off = is_near_end or error.msg.startswith("Unterminated")
                if may_be_cut_off and self._read_more():
                    continue
                self._advance_to(error.pos)
                raise self._error(f"it is not valid JSON ({error.msg})") from None
            except ValueError:
                raise self._error("a number has thousands of digits") from None
            if end == len(self._buffer) and self._read_more():
                continue  # a number may have more digits
            row = Row(f"line {self._line_number}", value)
            self._advance_to(end)
            return row

    def _read_more(self) -> bool:
        """Add text to the buffer, and return whether there was any.

        The unparsed text is doubled, so that a long item is parsed only a few times.
        """
        unparsed = len(self._buffer) - self._position
        if unparsed > MAX_ROW_CHARACTERS:
            raise self._error(TOO_LONG)
        size = min(max(_BLOCK_CHARACTERS, unparsed), MAX_ROW_CHARACTERS + 1 - unparsed)
        text = self._stream.read(size)
        if not text:
            return False
        self._buffer = self._buffer[self._position :] + text
        self._position = 0
        return True

    def _advance_to(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _error(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}, line {self._line_number}: {cause}. Nothing after this point of a JSON "
            "document can be read. Mend it, or save one row on each line (JSON Lines)."
        )
