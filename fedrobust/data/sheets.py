"""The spot-check sheet: a model's answers, for a person to correct in a spreadsheet.

    write_sheet(Path("sheet.csv"), answered)   # prompt, answer, and an empty correction
    checked, notes = read_sheet(Path("sheet.csv"))  # however the spreadsheet saved it

A spreadsheet runs a cell that looks like a formula, and rewrites one that looks like a number or a
date. Such a cell is written with an apostrophe in front, which reading takes off.

Two cells cannot hold every row: it may have a system prompt, earlier turns or tools, or text that
spreadsheets alter. Such a row is also stored whole, as JSON, in the column ``conversation``.
"""

import csv
import io
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedrobust import files
from fedrobust.data.conversations import messages_of, text_of
from fedrobust.data.json_values import checked, parse
from fedrobust.data.labels import SPREADSHEET_TRUTHS
from fedrobust.data.reader import file_rows
from fedrobust.data.rows import BadRowError, Reading
from fedrobust.data.samples import Sample
from fedrobust.data.shapes import Shapes, tidy
from fedrobust.errors import InputError, quote

_COLUMNS = ("prompt", "answer", "correction")
_CONVERSATION = "conversation"

_CELL_CHARACTERS = 16_000
"""Excel cuts a cell at 32,767 UTF-16 units, and one character can take two."""
_ALTERED = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]|_x[0-9A-Fa-f]{4}_"
)
"""What some spreadsheet drops or changes: control characters, and xlsx's escapes for them."""
_SPECIAL_START = re.compile(r"[\s'#=+\-@\uff1d\uff0b\uff0d\uff20]")
"""A formula's first character, also at full width, an error value's, or one that may be lost."""
_TRUTH_VALUE = re.compile("|".join(SPREADSHEET_TRUTHS), re.IGNORECASE)
_DATE_WORDS = 4
"""The most words in a value that a spreadsheet parses, as in "lunes, 5 de marzo de 2029"."""
_FORMULA_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|DIV/0!|NUM!)|Err:\d{3}")


@dataclass(frozen=True)
class Checked:
    """One row of a sheet that a person has checked."""

    row: Sample
    """The conversation, with the right answer."""
    given: str
    """What the model had answered."""

    @property
    def corrected(self) -> bool:
        return self.row.answer != self.given


def require_sheet_name(path: Path) -> None:
    """Call this before the work of answering, which a bad name would waste."""
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise InputError(f"{path} would hold a spreadsheet. End its name in .csv or .xlsx.")


def write_sheet(path: Path, rows: Sequence[Sample]) -> None:
    """Write one line for each of ``rows``, whose answers are the model's, as CSV or xlsx."""
    require_sheet_name(path)
    lines = [
        [_shown(row.prompt), _shown(row.answer), "", *_conversation_cells(row)] for row in rows
    ]
    width = max(map(len, lines), default=len(_COLUMNS))
    header = [*_COLUMNS, *map(_conversation_column, range(width - len(_COLUMNS)))]
    table = [header]
    for cells in lines:
        table.append([_escaped(cell) for cell in cells] + [""] * (width - len(cells)))
    files.write_bytes(path, _xlsx(table) if path.suffix.lower() == ".xlsx" else _csv(table))


def read_sheet(path: Path) -> tuple[list[Checked], list[str]]:
    """The rows of a sheet, and notes for people, such as a guessed encoding."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise InputError(f"{path} is a folder. Name the sheet that `fedrobust spot-check` wrote.")
    found, reading = [], Reading()
    for place, value in file_rows(path, _SheetHeader(), reading):
        try:
            cells = _cells(value)
            if any(cells[name].strip() for name in _COLUMNS) or cells.get(_CONVERSATION):
                found.append(_checked(cells))
        except BadRowError as problem:
            raise InputError(f"{path}, {place}: {problem}. Mend the row, or delete it.") from None
    if not found:
        raise InputError(f"{path} has no rows. Name a sheet that `fedrobust spot-check` wrote.")
    return found, reading.notes


def _shown(text: str) -> str:
    """As much of ``text`` as a cell is sure to keep."""
    text = _ALTERED.sub(" ", text.replace("\r\n", "\n").expandtabs(4)).rstrip()
    return text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}..."


def _conversation_cells(row: Sample) -> list[str]:
    """``row`` as JSON, in as many cells as that takes. None if its prompt and answer say it all."""
    prompt, answer = _shown(row.prompt), _shown(row.answer)
    if (
        prompt
        and answer
        and not row.tools
        and [*row.messages] == Sample.of(prompt, answer).messages
    ):
        return []
    # Plain ASCII survives any encoding that the sheet is saved in.
    text = json.dumps({"messages": row.messages, "tools": row.tools})
    text = text.replace("_x", "\\u005fx")  # or xlsx would take _x000D_ for an escape
    starts = range(0, len(text), _CELL_CHARACTERS)
    return [text[start : start + _CELL_CHARACTERS] for start in starts]


def _conversation_column(index: int) -> str:
    return _CONVERSATION if index == 0 else f"{_CONVERSATION}_{index + 1}"


def _needs_apostrophe(text: str) -> bool:
    """Whether a spreadsheet, in any language, might take ``text`` for something else."""
    if _SPECIAL_START.match(text) or _TRUTH_VALUE.fullmatch(text.strip()):
        return True
    if re.search(r'[\n"_{}\[\]]', text) or not re.search(r"\d", text):
        return False
    return len(re.findall(r"[^\W\d]+", text)) <= _DATE_WORDS


def _escaped(text: str) -> str:
    return f"'{text}" if _needs_apostrophe(text) else text


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_apostrophe(cell[1:]) else cell


def _csv(table: Sequence[Sequence[str]]) -> bytes:
    text = io.StringIO()
    # All cells are quoted, since a spreadsheet may also split at semicolons and spaces.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(table)
    return text.getvalue().encode("utf-8-sig")  # Excel reads UTF-8 only after this mark


def _xlsx(table: Sequence[Sequence[str]]) -> bytes:
    """Every cell has the format Text, so a correction such as 007 stays as it is typed."""
    import openpyxl  # it is slow to import

    book, content = openpyxl.Workbook(), io.BytesIO()
    sheet = book.active
    for cells in table:
        sheet.append(cells)
    for line in sheet.iter_rows():
        for cell in line:
            cell.number_format = "@"
        for cell in line[: len(_COLUMNS)]:
            cell.alignment = openpyxl.styles.Alignment(wrap_text=True, vertical="top")
    for letter in "ABC":
        sheet.column_dimensions[letter].width = 60
    sheet.freeze_panes = "A2"
    book.save(content)
    return content.getvalue()


class _SheetHeader(Shapes):
    """Tells the table readers which line is a sheet's header."""

    def known(self, names: Collection[str]) -> bool:
        return set(_COLUMNS) <= {tidy(name[:200]) for name in names}

    def unknown(self, source: object, names: Collection[str]) -> InputError:
        return InputError(f"{source}: {_missing_columns(names)}.")

    def check_header(self, source: object, names: Collection[str]) -> None:
        tidied = [tidy(name) for name in names]
        for column in (*_COLUMNS, _CONVERSATION):
            if tidied.count(column) > 1:
                raise InputError(f"{source}: two columns are named {column!r}. Rename one.")


def _missing_columns(names: Collection[str]) -> str:
    seen = ", ".join(quote(name, 40) for name in list(names)[:30]) or "none"
    return (
        f"a spot-check sheet has the columns prompt, answer and correction, and these are {seen}. "
        "Put its header back, or write a new sheet with `fedrobust spot-check`"
    )


def _cells(value: object) -> dict[str, str]:
    """The cells of the columns that ``write_sheet`` makes."""
    if isinstance(value, BadRowError):
        raise value
    if not isinstance(value, dict) or not value.keys() >= set(_COLUMNS):
        raise BadRowError(_missing_columns(value if isinstance(value, dict) else ()))
    names = [name for name in value if name in _COLUMNS or name.startswith(_CONVERSATION)]
    cells = {name: text_of(value[name], f"the {name}") for name in names}
    for name, cell in cells.items():
        if re.search(r"[\ud800-\udfff]", cell):
            raise BadRowError(f"the {name} has bytes that are not text; save the sheet as UTF-8")
        if _FORMULA_ERROR.fullmatch(cell):
            raise BadRowError(
                f"the {name} is the formula error {cell}; type an apostrophe before text that "
                "begins with =, + or -"
            )
    return {name: _unescaped(cell) for name, cell in cells.items()}


def _checked(cells: Mapping[str, str]) -> Checked:
    prompt, answer, correction = (cells[name].rstrip() for name in _COLUMNS)
    row = _stored_conversation(cells)
    if row is None:
        if not prompt:
            raise BadRowError("the prompt is empty")
        if not answer and not correction:
            raise BadRowError("the answer and the correction are both empty")
        row = Sample.of(prompt, answer)
    # A cell that a person has edited counts, whether or not the row is also stored whole.
    if prompt.split() != _shown(row.prompt).split():
        row = row.rewritten(prompt=prompt)
    if answer.split() != _shown(row.answer).split():
        row = row.rewritten(answer=answer)
    correction = _as_typed(correction, answer)
    if correction.strip() in ("", answer.strip(), row.answer.strip()):
        return Checked(row, row.answer)
    return Checked(row.rewritten(answer=correction), row.answer)


def _as_typed(correction: str, answer: str) -> str:
    """Drop stray spaces, and undo the capitals that a spreadsheet gives to true and false."""
    if correction in ("TRUE", "FALSE") and answer in ("true", "false"):
        return correction.lower()
    if correction in ("TRUE", "FALSE") and answer in ("True", "False"):
        return correction.capitalize()
    return correction if "\n" in correction else correction.strip()  # code may be indented


def _stored_conversation(cells: Mapping[str, str]) -> Sample | None:
    parts: list[str] = []
    while _conversation_column(len(parts)) in cells:
        parts.append(cells[_conversation_column(len(parts))])
    if not "".join(parts).strip():
        return None
    try:
        match checked(parse("".join(parts))):
            case {"messages": list(messages), "tools": list(tools)} if _is_answered(messages):
                return Sample(messages, tools or ())
    except BadRowError:
        pass
    raise BadRowError(f"its cell in the column {_CONVERSATION!r} was changed or cut short")


def _is_answered(messages: list[object]) -> bool:
    """Whether these are turns as a sample holds them, with an answer after the first."""
    sound = messages_of(messages, _CONVERSATION, set(), may_be_empty=True)
    if len(sound) != len(messages):
        return False
    for stored, read in zip(messages, sound, strict=True):
        if not isinstance(stored, dict):
            return False
        if (stored.get("role"), stored.get("content")) != (read["role"], read["content"]):
            return False
    return any(message["role"] == "assistant" for message in sound[1:])
