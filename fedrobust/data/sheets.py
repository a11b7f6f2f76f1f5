"""The spot-check sheet: a model's answers, for a person to correct in a spreadsheet.

    write_sheet(Path("sheet.csv"), answered)   # prompt, answer, and an empty correction
    checked, notes = read_sheet(Path("sheet.csv"))  # however the spreadsheet saved it

A spreadsheet runs a cell that looks like a formula, and rewrites one that looks like a number or a
date. Such a cell is written with an apostrophe in front, which reading takes off.

Two cells cannot hold every sample: it may have a system prompt, earlier turns or tools, or text
that spreadsheets alter. Such a sample is also stored whole, as JSON, in the column
``conversation``. Long JSON goes on in ``conversation_2`` and so on.
"""

import csv
import io
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedrobust import files
from fedrobust.data.cells import text_of
from fedrobust.data.conversations import messages_of
from fedrobust.data.formats import file_rows
from fedrobust.data.json_values import checked, parse
from fedrobust.data.labels import SPREADSHEET_BOOLEANS
from fedrobust.data.rows import BadRowError, Reading
from fedrobust.data.samples import Sample
from fedrobust.data.shapes import MAX_NAME_CHARACTERS, Shapes, list_columns, normalise_column_name
from fedrobust.errors import InputError

_COLUMNS = ("prompt", "answer", "correction")
_CONVERSATION = "conversation"

_MAX_CELL_CHARACTERS = 16_000
"""Excel cuts a cell at 32,767 UTF-16 units, and one character can take two."""
_UNSAFE_TEXT = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]|_x[0-9A-Fa-f]{4}_"
)
"""What some spreadsheet drops or changes: control characters, and xlsx's escapes for them."""
_SPECIAL_START = re.compile(r"[\s'#=+\-@\uff1d\uff0b\uff0d\uff20]")
"""A first character that may be lost (white space, ``'``), that begins an error value (``#``), or
that begins a formula (``=+-@``, also at full width)."""
_BOOLEAN = re.compile("|".join(SPREADSHEET_BOOLEANS), re.IGNORECASE)
_NEVER_IN_NUMBER_OR_DATE = re.compile(r'[\n"_{}\[\]]')
_MAX_DATE_WORDS = 4
"""The most words in a value that a spreadsheet parses, as in "lunes, 5 de marzo de 2029"."""
_FORMULA_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|DIV/0!|NUM!)|Err:\d{3}")


@dataclass(frozen=True)
class CheckedRow:
    """One row of a sheet that a person has checked."""

    row: Sample
    """The conversation, with the right answer."""
    model_answer: str
    """What the model had answered."""

    @property
    def corrected(self) -> bool:
        """Whether the person changed the model's answer."""
        return self.row.answer != self.model_answer


def require_sheet_name(path: Path) -> None:
    """Refuse a name that is not a sheet's. Call this before the slow work of answering."""
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise InputError(f"{path} would hold a spreadsheet. End its name in .csv or .xlsx.")


def write_sheet(path: Path, rows: Sequence[Sample]) -> None:
    """Write one line for each of ``rows``, whose answers are the model's, as CSV or xlsx."""
    require_sheet_name(path)
    lines = [
        [_cell_text(row.prompt), _cell_text(row.answer), "", *_conversation_cells(row)]
        for row in rows
    ]
    width = max(map(len, lines), default=len(_COLUMNS))
    extra_columns = [_conversation_column(index) for index in range(width - len(_COLUMNS))]
    table = [[*_COLUMNS, *extra_columns]]
    for cells in lines:
        padding = [""] * (width - len(cells))
        table.append([_escape(cell) for cell in cells] + padding)
    content = _to_xlsx(table) if path.suffix.lower() == ".xlsx" else _to_csv(table)
    files.write_bytes(path, content)


def read_sheet(path: Path) -> tuple[list[CheckedRow], list[str]]:
    """Return the rows of a sheet, and notes for the user, such as a guessed encoding."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise InputError(f"{path} is a folder. Name the sheet that `fedrobust spot-check` wrote.")
    rows = []
    reading = Reading()
    for place, value in file_rows(path, _SheetColumns(), reading):
        try:
            cells = _sheet_cells(value)
            if any(cells[name].strip() for name in _COLUMNS) or cells.get(_CONVERSATION):
                rows.append(_checked_row(cells))
        except BadRowError as problem:
            raise InputError(f"{path}, {place}: {problem}. Mend the row, or delete it.") from None
    if not rows:
        raise InputError(f"{path} has no rows. Name a sheet that `fedrobust spot-check` wrote.")
    return rows, reading.notes


# What writing and reading share


def _cell_text(text: str) -> str:
    """Return as much of ``text`` as a cell is sure to keep."""
    text = _UNSAFE_TEXT.sub(" ", text.replace("\r\n", "\n").expandtabs(4)).rstrip()
    if len(text) > _MAX_CELL_CHARACTERS:
        return f"{text[:_MAX_CELL_CHARACTERS]}..."
    return text


def _conversation_column(index: int) -> str:
    return _CONVERSATION if index == 0 else f"{_CONVERSATION}_{index + 1}"


def _needs_apostrophe(text: str) -> bool:
    """Whether a spreadsheet, in any language, might take ``text`` for something other than text."""
    if _SPECIAL_START.match(text) or _BOOLEAN.fullmatch(text.strip()):
        return True
    # Otherwise only a number or a date is rewritten, and those have digits and few words.
    if _NEVER_IN_NUMBER_OR_DATE.search(text) or not re.search(r"\d", text):
        return False
    words = re.findall(r"[^\W\d]+", text)
    return len(words) <= _MAX_DATE_WORDS


def _escape(text: str) -> str:
    return f"'{text}" if _needs_apostrophe(text) else text


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_apostrophe(cell[1:]) else cell


# Writing


def _conversation_cells(row: Sample) -> list[str]:
    """Return ``row`` as JSON in as many cells as it takes, or no cells if two plain ones do."""
    prompt = _cell_text(row.prompt)
    answer = _cell_text(row.answer)
    is_one_exchange = not row.tools and list(row.messages) == Sample.of(prompt, answer).messages
    if prompt and answer and is_one_exchange:
        return []
    # This JSON is plain ASCII, which survives any encoding that the sheet is saved in.
    text = json.dumps({"messages": row.messages, "tools": row.tools})
    text = text.replace("_x", "\\u005fx")  # or xlsx would take _x000D_ for an escape
    starts = range(0, len(text), _MAX_CELL_CHARACTERS)
    return [text[start : start + _MAX_CELL_CHARACTERS] for start in starts]


def _to_csv(table: Sequence[Sequence[str]]) -> bytes:
    text = io.StringIO()
    # All cells are quoted, since a spreadsheet may also split at semicolons and spaces.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(table)
    return text.getvalue().encode("utf-8-sig")  # Excel reads UTF-8 only after a byte-order mark


def _to_xlsx(table: Sequence[Sequence[str]]) -> bytes:
    import openpyxl  # it is slow to import

    book = openpyxl.Workbook()
    sheet = book.active
    for cells in table:
        sheet.append(cells)
    for line in sheet.iter_rows():
        for cell in line:
            cell.number_format = "@"  # Text, so that a correction such as 007 stays as it is typed
        for cell in line[: len(_COLUMNS)]:
            cell.alignment = openpyxl.styles.Alignment(wrap_text=True, vertical="top")
    for letter in "ABC":
        sheet.column_dimensions[letter].width = 60
    sheet.freeze_panes = "A2"
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


# Reading


class _SheetColumns(Shapes):
    """Makes the table readers look for a sheet's header, and not for that of a data file."""

    def recognises(self, names: Collection[str]) -> bool:
        return set(_COLUMNS) <= {
            normalise_column_name(name[:MAX_NAME_CHARACTERS]) for name in names
        }

    def unknown_columns_error(self, source: object, names: Collection[str]) -> InputError:
        return InputError(f"{source}: {_explain_missing_columns(names)}.")

    def check_header(self, source: object, names: Collection[str]) -> None:
        normalised = [normalise_column_name(name) for name in names]
        for column in (*_COLUMNS, _CONVERSATION):
            if normalised.count(column) > 1:
                raise InputError(f"{source}: two columns are named {column!r}. Rename one.")


def _explain_missing_columns(names: Collection[str]) -> str:
    return (
        "a spot-check sheet has the columns prompt, answer and correction, and these are "
        f"{list_columns(names)}. Put its header back, or write a new sheet with "
        "`fedrobust spot-check`"
    )


def _sheet_cells(row: object) -> dict[str, str]:
    """Return the unescaped text of the columns that ``write_sheet`` makes. Others are ignored."""
    if isinstance(row, BadRowError):
        raise row
    if not isinstance(row, dict):
        raise BadRowError(_explain_missing_columns(()))
    if not row.keys() >= set(_COLUMNS):
        raise BadRowError(_explain_missing_columns(row))

    names = [name for name in row if name in _COLUMNS or name.startswith(_CONVERSATION)]
    cells = {name: text_of(row[name], f"the {name}") for name in names}
    for name, cell in cells.items():
        if re.search(r"[\ud800-\udfff]", cell):  # what TextFile makes of undecodable bytes
            raise BadRowError(f"the {name} has bytes that are not text; save the sheet as UTF-8")
        if _FORMULA_ERROR.fullmatch(cell):
            raise BadRowError(
                f"the {name} is the formula error {cell}; type an apostrophe before text that "
                "begins with =, + or -"
            )
    return {name: _unescape(cell) for name, cell in cells.items()}


def _checked_row(cells: Mapping[str, str]) -> CheckedRow:
    """Rebuild one row's sample, and apply the person's edits and correction."""
    prompt, answer, correction = (cells[name].rstrip() for name in _COLUMNS)
    sample = _stored_conversation(cells)
    if sample is None:
        if not prompt:
            raise BadRowError("the prompt is empty")
        if not answer and not correction:
            raise BadRowError("the answer and the correction are both empty")
        sample = Sample.of(prompt, answer)

    # A prompt or an answer that the person has edited wins over the stored conversation.
    if prompt.split() != _cell_text(sample.prompt).split():
        sample = sample.rewritten(prompt=prompt)
    if answer.split() != _cell_text(sample.answer).split():
        sample = sample.rewritten(answer=answer)

    correction = _clean_correction(correction, answer)
    if correction.strip() in ("", answer.strip(), sample.answer.strip()):
        return CheckedRow(sample, sample.answer)
    return CheckedRow(sample.rewritten(answer=correction), sample.answer)


def _clean_correction(correction: str, answer: str) -> str:
    """Drop stray spaces, and undo the capitals that a spreadsheet gives to true and false."""
    if correction in ("TRUE", "FALSE") and answer in ("true", "false"):
        return correction.lower()
    if correction in ("TRUE", "FALSE") and answer in ("True", "False"):
        return correction.capitalize()
    if "\n" in correction:  # several lines may be code, whose indentation matters
        return correction
    return correction.strip()


def _stored_conversation(cells: Mapping[str, str]) -> Sample | None:
    """Return the sample that the ``conversation`` columns hold, or None if they are empty."""
    parts: list[str] = []
    while _conversation_column(len(parts)) in cells:
        parts.append(cells[_conversation_column(len(parts))])
    text = "".join(parts)
    if not text.strip():
        return None
    with suppress(BadRowError):
        match checked(parse(text)):
            case {"messages": list(messages), "tools": list(tools)} if _is_intact(messages):
                return Sample(messages, tools or ())
    raise BadRowError(f"its cell in the column {_CONVERSATION!r} was changed or cut short")


def _is_intact(messages: list[object]) -> bool:
    """Whether stored turns are still in a sample's form, with an answer after the first turn."""
    converted = messages_of(messages, _CONVERSATION, set(), allow_empty_answer=True)
    if len(converted) != len(messages):
        return False
    for stored, message in zip(messages, converted, strict=True):
        if not isinstance(stored, dict):
            return False
        if stored.get("role") != message["role"] or stored.get("content") != message["content"]:
            return False
    return any(message["role"] == "assistant" for message in converted[1:])
