"""Read rows from an Excel workbook. Each cell becomes text, and a formula gives its saved value."""

import datetime
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from fedrobust.data import tables
from fedrobust.data.rows import BadRowError, Reading, Row, check_expansion
from fedrobust.data.shapes import Shapes
from fedrobust.errors import InputError, quote


def xlsx_rows(path: Path, shapes: Shapes, reading: Reading) -> Iterator[Row]:
    """Yield the rows of the one sheet that has a known header, as cells by column name."""
    _require_workbook(path)
    with path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet, header_position = _find_data_sheet(path, sheets, shapes, reading)
        yield from tables.rows_under_header(path, _lines_of_cells(sheet), header_position, reading)


def _require_workbook(path: Path) -> None:
    """Refuse a zip archive that is not a workbook, or that expands past the limit."""
    with zipfile.ZipFile(path) as archive:
        check_expansion(path, sum(entry.file_size for entry in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError(
                f"{path} is a zip archive, not a workbook. Unpack it, or save as xlsx."
            )


def _find_data_sheet(
    path: Path, sheets: Sequence[Any], shapes: Shapes, reading: Reading
) -> tuple[Any, int]:
    """Return the only sheet with a known header, and how many non-blank lines are above that."""
    first_lines = {}
    header_positions = {}
    for sheet in sheets:
        first_lines[sheet] = list(islice(_lines_of_cells(sheet), tables.HEADER_SEARCH_LINES))
        position = tables.find_header(first_lines[sheet], shapes.recognises)
        if position is not None:
            header_positions[sheet] = position

    if not header_positions:
        for sheet in sheets:
            tables.refuse_late_header(path, _lines_of_cells(sheet), shapes.recognises)
        guessed_names = [tables.likeliest_header(lines) for lines in first_lines.values()]
        raise shapes.unknown_columns_error(path, max(guessed_names, key=len))
    if len(header_positions) > 1:
        titles = ", ".join(quote(sheet.title) for sheet in header_positions)
        raise InputError(
            f"{path} has samples on several sheets: {titles}. "
            "Save the one that you want as a file of its own."
        )

    data_sheet, position = header_positions.popitem()
    for sheet in sheets:
        if sheet is not data_sheet and first_lines[sheet]:
            reading.notes.append(
                f"{path}: passed over the sheet {quote(sheet.title)}, which has no known header."
            )
    shapes.check_header(path, first_lines[data_sheet][position].value)
    return data_sheet, position


def _lines_of_cells(sheet: Any) -> Iterator[Row]:
    """Yield each line of a sheet that is not blank, as a list of texts."""
    sheet.reset_dimensions()  # some programs declare a size that would hide rows
    for number, cells in enumerate(sheet.iter_rows(), 1):
        place = f"row {number}"
        errors = [cell.value for cell in cells if cell.data_type == "e" and cell.value != "#N/A"]
        if errors:
            yield Row(place, BadRowError(f"a cell holds the formula error {quote(errors[0])}"))
            continue
        row = Row(place, [_cell_text(cell) for cell in cells])
        if not tables.is_blank(row):
            yield row


def _cell_text(cell: Any) -> str:
    """Return a cell's value as text."""
    value = cell.value
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_text(value, cell.number_format)
        case datetime.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
    # _x000D_ is xlsx's escape for a carriage return.
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _number_text(number: float, number_format: str) -> str:
    """Keep the leading zeros and decimals of a format such as ``000`` or ``0.00``.

    Any other format, such as a currency's, is ignored.
    """
    if set(number_format) <= {"0", "."}:
        width = len(number_format)
        decimals = len(number_format.partition(".")[2])
        return f"{number:0{width}.{decimals}f}"
    return f"{number:.15g}"
