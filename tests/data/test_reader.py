"""Every file format gives the same samples, and a broken file or row says what is wrong."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st

from fedrobust import InputError, read_samples
from fedrobust.data import json_files, rows, text_files
from fedrobust.data.reader import Columns, read_whole
from fedrobust.data.rows import Reading

PAIRS = [
    ("Où est le café?", "NA"),
    ('Say "hi", twice; then\tstop', "null"),
    ("Two\nlines – €5", "007"),
    ("Code", "    return 1.50"),
]
RECORDS = [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(pairs=PAIRS, header=("prompt", "response"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *pairs])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    """A function that saves content as a file, and reads its prompts and answers."""

    def run(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pairs(path, **options)

    return run


def pairs(source, **options):
    return [(sample.prompt, sample.answer) for sample in read_samples(source, **options)]


TEXTS = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Export, December\n\n" + table(),
    "header.csv": table(header=(" PROMPT ", "Response\xa0")),
    "blanks.csv": table(PAIRS[:2]) + "\n,\n  \n" + table(PAIRS[2:]).partition("\n")[2] + "\n\n",
    "joined.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
    "index.csv": table(
        [(i, *pair, "") for i, pair in enumerate(PAIRS)], ("", "prompt", "response", "")
    ),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": "\n" + LINES.replace("\n", "\n\n").rstrip(),
    "array.json": json.dumps(RECORDS),
    "pretty.jsonl": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "pandas.json": json.dumps(
        {k: {str(i): r[k] for i, r in enumerate(RECORDS)} for k in RECORDS[0]}
    ),
}
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_gives_the_clean_samples(read, name, saving):
    file_name = f"{name}.gz" if saving == "gzip" else name
    assert read(SAVINGS[saving](TEXTS[name]), file_name) == PAIRS


words = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\x1a\ufeff"))
cells = (words | st.text('",;\t\n a|{[')).filter(str.strip)


@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=6),
    st.sampled_from([*",;\t", "jsonl", "json"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_any_format(tmp_path_factory, written, form, encoding):
    records = [{"prompt": prompt, "response": answer} for prompt, answer in written]
    if form == "jsonl":
        text = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    else:
        text = json.dumps(records, indent=1) if form == "json" else table(written, delimiter=form)
    path = tmp_path_factory.getbasetemp() / "property"
    path.write_bytes(text.encode(encoding))
    assert pairs(path) == written


@given(
    st.sampled_from(sorted(TEXTS)), st.integers(0, 300), st.binary(max_size=6), st.integers(0, 40)
)
def test_damage_gives_samples_or_an_input_error(tmp_path_factory, name, offset, junk, lost):
    path, content = tmp_path_factory.getbasetemp() / name, TEXTS[name].encode()
    path.write_bytes(content[:offset] + junk + content[offset + lost :])
    reading = Reading()
    try:
        found = pairs(path, skip_bad=True, reading=reading)
    except InputError as error:
        found = str(error)
    assert name in found or len(found) + reading.skipped == reading.rows


def test_an_array_streams_across_buffer_ends(read, monkeypatch):
    for size in range(8, 60):
        monkeypatch.setattr(json_files, "_BLOCK_CHARACTERS", size)
        assert read(json.dumps(RECORDS, indent=1), "a.json") == PAIRS


def test_parquet_xlsx_folders_and_datasets(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet()
    for row in [["Title"], [], ["Prompt", "Response"], *PAIRS]:
        sheet.append(row)
    sheet["B6"], sheet["B6"].number_format = 7, "000"
    book.save(tmp_path / "b.xlsx")
    (tmp_path / "README.md").write_text("not data")
    reading = Reading()
    assert pairs(tmp_path, reading=reading) == PAIRS * 2
    assert len(reading.notes) == 3  # the README, the first sheet and the title
    assert pairs(datasets.Dataset.from_list(RECORDS)) == PAIRS


def test_class_numbers_become_their_names(tmp_path):
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    data.to_parquet(tmp_path / "a.parquet")
    assert pairs(data) == pairs(tmp_path / "a.parquet") == [("a", "yes"), ("b", "no")]


def test_json_numbers_keep_their_spelling(read):
    text = '{"text": "a", "label": 1.50}\n{"text": "b", "label": 0}\n{"text": "c", "label": false}'
    assert [answer for _, answer in read(text, "a.jsonl")] == ["1.50", "0", "false"]


def test_quotes_in_unquoted_tsv_are_text(read):
    assert read('text\tlabel\n"Hi" he said\ta\n"open\tb\nlast\tc\n') == [
        ('"Hi" he said', "a"),
        ('"open', "b"),
        ("last", "c"),
    ]


GOOD = '{"prompt": "p", "response": "r"}\n'


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", 'prompt,response\n"p\np",r\np,r,extra\np,r\n', "line 4: it has 3 cells"),
        ("a.csv", "prompt,response\np,r\np,\np,r\n", "line 3: the answer .* is empty"),
        ("a.csv", 'prompt,response\np,r\n"p,r\np,r\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,response\né,r\n".encode() + b"\xe9,r\np,r\n", "line 3: .* UTF-8"),
        ("a.jsonl", '{"prompt": \n' + GOOD * 2, "line 1: it is not valid JSON"),
        ("a.jsonl", GOOD + "42\n" + GOOD, "line 2: 42 is not an object"),
        (
            "a.jsonl",
            GOOD * 2 + '{"prompt": "p", "response": "r", "response": "s"}',
            "line 3: .* twice",
        ),
        (
            "a.jsonl",
            GOOD * 2 + '{"prompt": "\\ud83d", "response": "r"}',
            "line 3: .* not valid text",
        ),
        (
            "a.jsonl",
            GOOD * 2 + '{"prompt": "p", "x": ' + "[" * 200 + "]" * 200 + "}",
            "line 3: .* nested",
        ),
        ("a.jsonl", GOOD * 2 + "[" * 100_000, "line 3: .* nested"),
        ("a.json", f'[\n{GOOD},{{"prompt": "p"}},\n{GOOD}]', r"line 3 \(item 2\): no known shape"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_or_skipped_and_counted(read, name, content, complaint):
    with pytest.raises(InputError, match=f"{name}, {complaint}"):
        read(content, name)
    reading = Reading()
    assert len(read(content, name, skip_bad=True, reading=reading)) == 2
    assert (reading.rows, reading.skipped) == (3, 1)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", "", "no samples"),
        ("a.csv", "prompt,response\n", "no samples"),
        ("a.csv", "Frage;Antwort\na;b\n", "'Frage', 'Antwort'.*--prompt"),
        ("a.csv", "prompt,response,completion\na,b,c\n", "prompt/completion or prompt/response"),
        ("a.csv", "prompt,response,Response\na,b,c\n", "two columns are named 'response'"),
        ("a.json", f"[{GOOD},{GOOD}", "cut short"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "several lists"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
        ("a.parquet", b"PAR1 and nothing more", "damaged or cut short"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or encrypted"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, complaint):
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        read(content, name, skip_bad=True)


def test_named_columns(read):
    assert read("Frage;Antwort\na;b\n", prompt="frage", response="Antwort") == [("a", "b")]
    assert read('["a", "b", 0]\n["c", "d", 1]', "a.jsonl", prompt="1", response="2")[1] == (
        "c",
        "d",
    )
    with pytest.raises(InputError, match="'Frage', 'Antwort'"):
        read("Frage;Antwort\na;b\n", prompt="Q", response="Antwort")


def test_limits(read, monkeypatch):
    monkeypatch.setattr(rows, "FREE_EXPANSION_BYTES", 1 << 20)
    with pytest.raises(InputError, match="expands"):
        read(gzip.compress(b" " * (1 << 22)), "a.jsonl.gz")
    for module in (text_files, json_files):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    long = json.dumps({"prompt": "p" * 5000, "response": "r"})
    for name, content in [("a.jsonl", GOOD + long), ("a.json", f"[\n{long}]")]:
        with pytest.raises(InputError, match="line 2: the row is over the limit"):
            read(content, name)


def test_every_public_file_reads_with_no_flag(shared):
    files = [*shared.glob("banking77/*.csv"), *shared.glob("formats/*")]
    counts, traffic = {}, shared / "formats/xstest_prompts.csv"
    assert len(read_whole(traffic, traffic, Columns(), "unanswered")[0]) == 450
    for path in (path for path in files if path.suffix not in (".md", ".txt") and path != traffic):
        reading = Reading()
        counts[path.name] = sum(1 for _ in read_samples(path, reading=reading, preferences=True))
        assert counts[path.name] >= reading.rows > 0
    assert (counts["train.csv"], counts["test.csv"], counts["HumanEval.jsonl.gz"]) == (
        10003,
        3080,
        164,
    )


def test_a_nul_in_a_cell_does_not_make_the_file_binary(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"prompt,response\nQ\0\0\0,A\n")
    assert [sample.prompt for sample in read_samples(tmp_path / "a.csv")] == ["Q\0\0\0"]


def test_a_misspelt_content_key_is_not_an_empty_prompt():
    turns = [{"role": "user", "contnet": "Q"}, {"role": "assistant", "content": "A"}]
    with pytest.raises(InputError, match=r"turn 1 .* has no 'content'"):
        list(read_samples([{"messages": turns}]))


def test_joined_files_whose_columns_differ_in_order_are_refused(read):
    with pytest.raises(InputError, match="header in another order"):
        read("prompt,response\nQ,A\nresponse,prompt\nA,Q\n")


def test_rows_swallowed_by_a_stray_quote_are_noted(read):
    reading = Reading()
    read('prompt,response\n"a,1\nb,2\nc",3\n', reading=reading)
    assert "stray quote" in reading.notes[0]


def test_a_quote_is_not_followed_past_the_limit_on_lines(read, monkeypatch):
    text = 'prompt,response\n"a,b\n' + "a,b\n" * 20
    monkeypatch.setattr("fedrobust.data.csv_files.MAX_ROW_LINES", 10)
    with pytest.raises(InputError, match="line 2: a quote is not closed"):
        read(text)
