"""Recognise a file's format, and hand the file to the reader for that format.

Users' files are often misnamed, so a file's first bytes count for more than its suffix.
"""

from collections.abc import Iterator
from pathlib import Path

from fedrobust.data.arrow_tables import arrow_rows, parquet_rows
from fedrobust.data.csv_files import csv_rows
from fedrobust.data.json_files import json_rows
from fedrobust.data.rows import Reading, Row
from fedrobust.data.shapes import Shapes
from fedrobust.data.text_files import TextFile
from fedrobust.errors import FedrobustError, InputError, first_line

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
_TEXT_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv")
_DATA_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".arrow", ".feather", ".xlsx")

# The first four bytes of each binary format.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARRO"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ZIP = b"PK\x03\x04"  # an xlsx workbook is a zip archive
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def has_data_suffix(path: Path) -> bool:
    """Whether a file in a folder is named like a data file, and so is to be read."""
    return _suffix(path) in _DATA_SUFFIXES


def file_rows(path: Path, shapes: Shapes, reading: Reading) -> Iterator[Row]:
    """Yield the rows of one file, and turn any failure to read it into an ``InputError``.

    ``shapes`` tells which line of a table is its header. ``reading`` gains notes.
    """
    try:
        yield from _rows_by_format(path, shapes, reading)
    except FedrobustError:
        raise
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # a damaged file can raise anything from gzip, zip, XML or Arrow
        raise InputError(
            f"{path} is damaged or cut short: {first_line(error)}. Save or copy it again."
        ) from error


def _rows_by_format(path: Path, shapes: Shapes, reading: Reading) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
    with path.open("rb") as binary:
        magic = binary.read(4)

    if magic == _PARQUET:
        return parquet_rows(path, keep_nulls=shapes.rules_version == 1)
    if magic in (_ARROW_STREAM, _ARROW_FILE) and _suffix(path) not in _TEXT_SUFFIXES:
        return arrow_rows(path, is_stream=magic == _ARROW_STREAM)
    if magic == _ZIP:
        from fedrobust.data.xlsx_files import xlsx_rows  # openpyxl is slow to import

        return xlsx_rows(path, shapes, reading)
    if magic == _OLD_EXCEL:
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as plain xlsx or CSV.")

    file = TextFile.detect(path, reading)
    if _starts_like_json(file) or _suffix(path) in _JSON_SUFFIXES:
        return json_rows(file, shapes.recognises)
    return csv_rows(file, shapes, reading)


def _starts_like_json(file: TextFile) -> bool:
    with file.open() as text:
        start = "".join(text.read(4096).split()).lstrip("\ufeff")
    return start.startswith(('{"', '[{"', '[["'))


def _suffix(path: Path) -> str:
    """Return the suffix in lower case, looking past any ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
