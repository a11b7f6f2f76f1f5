"""The spot-check sheet, as spreadsheets open it and save it."""

import csv
import json
import shutil
import subprocess

import openpyxl
import pytest
from hypothesis import given, strategies as st

from fedrobust.data.samples import Sample, tool_call, turn
from fedrobust.data.sheets import CheckedRow, read_sheet, write_sheet
from fedrobust.errors import InputError

FORMULAS = ["=1+1", "+44 20", "- a list", "@SUM(A1)", " =1+1", "\t=1+1", "\r=1+1", "\uff1d1+1"]
VALUES = ["007", "1/2", "TRUE", "false", "WAHR", "1e5", "1.50", "50%", "$5", "(3)", "12:30 PM"]
VALUES += ["March 5", "SEPT2", "2024-01-02T03:04:05", "4111111111111111111", "#N/A", "#NAME?"]
AWKWARD = ["'007", "'tis", "''", 'a "b"; c,d', "a\nb", "a\r\nb", "a\tb", "a\n\n", "a  b ", "", "\0"]
AWKWARD += [
    "\ufeffa",
    "a\n\ufeffb",
    "_x000D_",
    "naïve 日本語 🙂",
    "a\xa0b",
    "if a:\n    b",
    "sep=;",
]
CHAT = Sample(
    [
        turn("system", "Répondez."),
        turn("user", "Weather?"),
        {**turn("assistant", ""), "tool_calls": [tool_call("weather", {"days": 1.5})]},
        {**turn("tool", "rain"), "tool_call_id": "c00000000"},
        {**turn("assistant", "Rain."), "weight": 0},
        turn("user", "And tomorrow?"),
        turn("assistant", "Sun."),
    ],
    [{"type": "function", "function": {"name": "weather", "parameters": {}}}],
)
LONG = Sample.of("é= " * 20_000, "🙂" * 17_000)
HARD_ROWS = [CHAT, LONG, *(Sample.of(text, text) for text in FORMULAS + VALUES + AWKWARD)]
ROWS = [Sample.of("Où est ma carte ?", "card_lost"), Sample.of("Two\nlines; here", "007"), CHAT]


def rows_in(path):
    return read_sheet(path)[0]


def unchanged(rows):
    return [CheckedRow(row, row.answer) for row in rows]


def table_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def save(path, table, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(table)
    return path


@pytest.fixture
def sheet(tmp_path):
    write_sheet(tmp_path / "sheet.csv", ROWS)
    return tmp_path / "sheet.csv"


def test_plain_rows_have_three_columns_and_a_byte_order_mark(tmp_path):
    answer = '{"seats": 2}'
    write_sheet(tmp_path / "sheet.csv", [Sample.of("Où ?", "here"), Sample.of("Book it", answer)])
    assert (tmp_path / "sheet.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert table_in(tmp_path / "sheet.csv") == [
        ["prompt", "answer", "correction"],
        ["Où ?", "here", ""],
        ["Book it", answer, ""],
    ]


def test_only_rows_that_need_it_store_their_conversation(sheet):
    header, *lines = table_in(sheet)
    assert header[3:] == ["conversation"]
    assert [bool(cells[3]) for cells in lines] == [False, False, True]
    assert lines[2][:2] == ["And tomorrow?", "Sun."]


def test_no_cell_is_a_formula_or_a_value_or_too_long_for_excel(tmp_path):
    rows = [Sample.of(text, text) for text in FORMULAS + VALUES]
    write_sheet(tmp_path / "sheet.csv", [*rows, LONG])
    _, *lines, long = table_in(tmp_path / "sheet.csv")
    assert {cell[0] for cells in lines for cell in cells[:2]} == {"'"}
    assert not any(cell.startswith(("=", "+", "-", "@", " ")) for cell in long)
    assert max(len(cell.encode("utf-16-le")) // 2 for cell in long) <= 32_767


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_hard_rows_come_back_exactly(tmp_path, name):
    write_sheet(tmp_path / name, HARD_ROWS)
    assert rows_in(tmp_path / name) == unchanged(HARD_ROWS)


@given(st.lists(st.tuples(st.text(), st.text("'=-1a ,;\"\n\t\r")), min_size=1, max_size=5))
def test_any_text_comes_back_exactly(tmp_path_factory, pairs):
    path, rows = tmp_path_factory.mktemp("any") / "sheet.csv", [Sample.of(*pair) for pair in pairs]
    write_sheet(path, rows)
    assert rows_in(path) == unchanged(rows)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
@pytest.mark.parametrize(
    ("name", "saved_as"),
    [
        ("sheet.csv", "xlsx"),
        ("sheet.csv", "csv:Text - txt - csv (StarCalc):59,34,76"),
        ("sheet.xlsx", "csv:Text - txt - csv (StarCalc):9,34,65535"),
    ],
)
def test_hard_rows_survive_libreoffice(tmp_path, name, saved_as):
    write_sheet(tmp_path / name, HARD_ROWS)
    command = ["soffice", f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}", "--headless"]
    if name.endswith(".csv"):  # commas, UTF-8, and detect dates and numbers even in quotes
        command.append("--infilter=Text - txt - csv (StarCalc):44,34,76,1,,1033,false,true")
    command += ["--convert-to", saved_as, "--outdir", tmp_path / "saved", tmp_path / name]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    (saved,) = (tmp_path / "saved").iterdir()
    assert rows_in(saved) == unchanged(HARD_ROWS)


@pytest.mark.parametrize(
    ("encoding", "delimiter"), [("utf-8", ","), ("cp1252", ";"), ("utf-16", "\t")]
)
def test_corrections_are_read_from_a_rearranged_sheet(sheet, encoding, delimiter):
    _, first, second, chat = table_in(sheet)
    second[2], chat[2] = "'008", " Snow. "
    table = [["Checked in May"], [], ["Notes", "Conversation", "CORRECTION ", "Answer", "Prompt"]]
    table += [["", *reversed(chat)], [""] * 5, ["seen", *reversed(second)], ["a stray note"]]
    found, notes = read_sheet(save(sheet, table, encoding, delimiter=delimiter))
    assert found == [
        CheckedRow(Sample([*CHAT.messages[:-1], turn("assistant", "Snow.")], CHAT.tools), "Sun."),
        CheckedRow(Sample.of("Two\nlines; here", "008"), "007"),
    ]
    assert all(checked.corrected for checked in found)
    assert "above the header" in notes[-1]
    assert rows_in(save(sheet, [table[2][1:], first[::-1]], encoding, delimiter=delimiter)) == (
        unchanged(ROWS[:1])
    )


@pytest.mark.parametrize(
    ("answer", "correction", "right"),
    [
        ("yes", "  ", "yes"),
        ("yes", "yes ", "yes"),
        ("007", "007", "007"),
        ("007", "'007", "007"),
        ("a\tb\n", "a   b", "a\tb\n"),
        ("true", "TRUE", "true"),
        ("true", "FALSE", "false"),
        ("False", "TRUE", "True"),
        ("yes", "Yes", "Yes"),
        ("yes", "'tis", "'tis"),
        ("", "no", "no"),
        ("pass", "  a\n  b\n", "  a\n  b"),
    ],
)
def test_what_a_correction_means(tmp_path, answer, correction, right):
    path = tmp_path / "sheet.csv"
    write_sheet(path, [Sample.of("Well?", answer)])
    table = table_in(path)
    table[1][2] = correction
    (checked,) = rows_in(save(path, table))
    assert (checked.model_answer, checked.row.answer) == (answer, right)
    assert checked.corrected == (right != answer)


def test_an_edited_cell_counts_though_its_row_is_stored_whole(sheet):
    table = table_in(sheet)
    table[3][:2] = ["And on Monday?", "Fog."]
    row = rows_in(save(sheet, table))[2].row
    assert row.messages == [*CHAT.messages[:-2], *Sample.of("And on Monday?", "Fog.").messages]


def test_a_workbook_keeps_corrections_as_text_and_numbers_are_read(tmp_path):
    path = tmp_path / "sheet.xlsx"
    write_sheet(path, ROWS)
    book = openpyxl.load_workbook(path)
    assert book.active["C2"].number_format == "@"
    book.active["C3"], book.active["C3"].number_format = 42, "General"
    book.save(path)
    assert [checked.row.answer for checked in rows_in(path)] == ["card_lost", "42", "Sun."]


def stored(*messages):
    return json.dumps({"messages": messages, "tools": []})


HEADER = ["prompt", "answer", "correction", "conversation"]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ([], "has no rows"),
        ([HEADER], "has no rows"),
        ([["prompt", "answer"], ["a", "b"]], "answer and correction, and these are 'prompt'"),
        ([[*HEADER, "Correction"], ["a", "b"]], "two columns are named 'correction'"),
        ([HEADER, ["", "b"]], "line 2: the prompt is empty"),
        ([HEADER, ["a", "b"], ["Total"]], "line 3: the answer and the correction are both empty"),
        ([HEADER, ["a", "b", "#NAME?"]], "formula error #NAME.; type an apostrophe"),
        ([HEADER, ["a", "b", "", "", "c"]], "has 5 cells"),
        ([HEADER, ["a", "b", "", stored(*CHAT.messages)[:-9]]], "changed or cut short"),
        ([HEADER, ["a", "b", "", stored(turn("user", "a"))]], "changed or cut short"),
        ([HEADER, ["a", "b", "", stored(turn("user", 1), turn("assistant", "b"))]], "changed"),
        ([HEADER, ["a", "b", "", stored(1, 2)]], "changed or cut short"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_cause(tmp_path, table, complaint):
    with pytest.raises(InputError, match=complaint):
        rows_in(save(tmp_path / "sheet.csv", table))


def test_a_wrong_path_or_file_is_refused(tmp_path):
    (tmp_path / "rows.jsonl").write_text(ROWS[0].to_json())
    (tmp_path / "mixed.csv").write_bytes("prompt,answer,correction\né,é,".encode() + b"\xff")
    for name, complaint in [
        ("none.csv", "Cannot read"),
        ("x" * 300, "x" * 300),
        ("", "is a folder"),
        ("rows.jsonl", "a spot-check sheet has the columns"),
        ("mixed.csv", "save the sheet as UTF-8"),
    ]:
        with pytest.raises(InputError, match=complaint):
            rows_in(tmp_path / name)
    with pytest.raises(InputError, match=r"End its name in \.csv or \.xlsx"):
        write_sheet(tmp_path / "sheet.jsonl", ROWS)
