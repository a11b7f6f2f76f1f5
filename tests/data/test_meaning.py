"""Nothing that changes a row's meaning is lost without a note."""

import json

import datasets
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from fedrobust import InputError, read_samples
from fedrobust.data import csv_files
from fedrobust.data.rows import Reading
from fedrobust.data.samples import Sample, turn

ASKED, GOOD, BAD = turn("user", "3+3?"), turn("assistant", "Six."), turn("assistant", "Ten.")


def read(source, **options):
    """Return the samples, and all notes as one text."""
    reading = Reading()
    return list(read_samples(source, reading=reading, **options)), " ".join(reading.notes)


def parquet(tmp_path, rows):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [ASKED, GOOD | {k: "Add."}]} for k in ("reasoning", "thinking", "thought")),
        {"messages": [ASKED, turn("assistant", "Add.") | {"channel": "analysis"}, GOOD]},
        {"question": "3+3?", "Complex_CoT": "Add.", "response": "Six."},
        {
            "messages": [
                turn("user", [{"type": "text", "value": "3+3?"}]),
                turn("assistant", [{"type": "thinking", "thinking": "Add."}, {"text": "Six."}]),
            ]
        },
    ],
)
def test_reasoning_is_kept(row):
    assert read([row]) == ([Sample([ASKED, GOOD | {"reasoning_content": "Add."}])], "")


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["Fir", "Tin"], "answer": 1},
        {"options": '["Fir", "Tin"]', "answer": "(b)"},
        {"options": {"A": "Fir", "B": "Tin"}, "answer": "Tin"},
        {"choices": {"text": ["Fir", "Tin"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": [{"label": "A", "text": "Fir"}, {"label": "B", "text": "Tin"}], "answer": "1"},
        {"OptionA": "Fir", "OptionB": "Tin", "answer": "B. Tin"},
        {"A": "Fir", "B": "Tin", "C": "", "answer": "B"},
    ],
)
def test_choices_are_listed_and_the_answer_names_one(row):
    assert read([{"question": "Metal?"} | row])[0] == [
        Sample.of("Metal?\n\nA. Fir\nB. Tin", "B. Tin")
    ]


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (["1", "2", "3"], [1, 0], ["B. 2", "A. 1"]),
        (["1", "2", "3"], [1, 3], ["A. 1", "C. 3"]),
        (["x", "y"], [1, 2], ["A. x", "B. y"]),
        (["the", "an", "a"], ["a", "the"], ["C. a", "A. the"]),
        (["x", "", "z"], [2, 0], ["C. z", "A. x"]),
        (["x", "y"], ["Neither.", "Both."], ["Neither.", "Both."]),
    ],
)
def test_a_file_points_to_its_choices_in_one_way(choices, answers, expected):
    samples, notes = read([{"question": "Q", "choices": choices, "answer": a} for a in answers])
    assert [sample.answer for sample in samples] == expected
    assert ("'choices' is left out" in notes) == (samples[0].prompt == "Q")


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "Hi", "label": False, "label_text": "ham"}],
        [{"instruction": "Awful", "output": "bad", "label": "bad"}],
        [{"prompt": f"Q{n}", "completion": "xy"[n % 2], "label": n % 2} for n in range(4)],
        [{"prompt": "Q", "completion": f"A{n}", "label": n} for n in range(3)],
        [{"prompt": "Q", "response": "A", "chosen": True, "rejected": False}],
        [{"prompt": "Q", "response": "A", "rejected_response": ""}],
    ],
)
def test_classes_and_flags_are_not_taken_for_preferences(rows):
    samples = read(rows, preferences=True)[0]
    assert [sample.is_preference for sample in samples] == [False] * len(rows)


def test_labels_that_differ_for_one_prompt_are_preferences():
    rows = [
        {"prompt": q, "completion": a, "label": a == "yes"} for q in "ab" for a in ("yes", "no")
    ]
    assert [sample.good for sample in read(rows, preferences=True)[0]] == [True, False] * 2


def test_a_pair_keeps_the_turns_before_its_sides():
    rules = turn("system", "Rules")
    row = {"prompt": [rules], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
    assert read([row], preferences=True)[0][0].rejected == [rules, ASKED, BAD]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"messages": [ASKED, GOOD], "videos": ["a.mp4"]}, "media in 'videos'"),
        ({"prompt": "3+3?", "response": "Six.", "image_url": "a.png"}, "media in 'image_url'"),
        ({"messages": [ASKED | {"images": ["a.png"]}, GOOD]}, "media in 'images'"),
        ({"messages": [ASKED, GOOD], "choices": ["Six.", "Ten."]}, "'choices' is left out"),
        ({"messages": [ASKED, GOOD | {"weight": 0.5}]}, "counts as 1"),
        ({"messages": [ASKED | {"train": True}, GOOD]}, "A user turn is marked"),
        ({"messages": [ASKED, GOOD, ASKED, BAD | {"weight": 0}]}, "after the last answer"),
        ({"question": "3+3?", "answer": "Six.", "label": 0}, "'label' is left out"),
    ],
)
def test_what_is_left_out_is_noted(row, note):
    samples, notes = read([row, {"messages": [ASKED, GOOD], "images": [], "id": 7}])
    assert samples == [Sample([ASKED, GOOD])] * 2
    assert note in notes
    assert notes.endswith("in 1 row(s).")


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"loss": "false"}, {"loss_weight": 0.0}, {"mask": 1}]
)
def test_a_flagged_turn_stays_as_context(flag):
    rows = [{"messages": [ASKED, BAD | flag, ASKED, GOOD]}, {"messages": [ASKED, BAD | flag]}]
    samples, notes = read(rows)
    assert samples == [Sample([ASKED, BAD | {"weight": 0}, ASKED, GOOD])]
    assert notes == "Left out 1 row(s) in which no answer is marked for training."


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "3+3?", "chosen": "Six.", "rejected": "Ten."},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "3+3?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED]},
        {"conversations": [{"from": "human", "value": "3+3?"}], "chosen": GOOD, "rejected": BAD},
        {"chosen_messages": json.dumps([ASKED, GOOD]), "rejected_messages": [ASKED, BAD]},
        {"messages": [ASKED, GOOD], "rejected_response": "Ten."},
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"prompt": "\n\nHuman: 3+3?\n\nAssistant:", "chosen": "Six.", "rejected": "Ten."},
        {
            "chosen": "\n\nHuman: 3+3?\n\nAssistant: Six.",
            "rejected": "\n\nHuman: 3+3?\n\nAssistant: Ten.",
        },
    ],
)
def test_a_pair_is_read_whole_or_as_its_chosen_side(row):
    pair = Sample([ASKED, GOOD], rejected=[ASKED, BAD])
    assert read([row], preferences=True) == ([pair], "")
    assert read([json.loads(pair.to_json())], preferences=True)[0] == [pair]
    samples, notes = read([row])
    assert samples == [Sample([ASKED, GOOD])]
    assert "rejected answer is left out" in notes


@pytest.mark.parametrize(
    ("column", "labels"),
    [("label", (True, False)), ("label", ("1", "0")), ("kto_tag", ("TRUE", "FALSE"))],
)
def test_a_bad_answer_is_kept_only_as_a_preference(cli, tmp_path, column, labels):
    rows = [
        {"prompt": "3+3?", "completion": text, column: label}
        for text, label in zip(("Six.", "Ten."), labels, strict=True)
    ]
    source = tmp_path / "rows.json"
    source.write_text(json.dumps(rows))
    out = tmp_path / "out.jsonl"
    ran = cli("data", "convert", source, "--out", out)
    assert "Left out 1 row(s) whose answer is labelled false" in ran.out
    assert read(out, preferences=True)[0] == [Sample([ASKED, GOOD])]
    cli("data", "convert", source, "--out", out, "--preferences")
    assert [row.good for row in read(out, preferences=True)[0]] == [True, False]


def test_public_preference_files(shared):
    for name, count in (("hh_harmless_test.jsonl.gz", 2312), ("v1_dpo_demo.jsonl", 10)):
        samples = read(shared / "formats" / name, preferences=True)[0]
        assert sum(bool(sample.rejected) for sample in samples) == count


def test_one_split_of_a_folder_is_read(tmp_path):
    for name in ("data/train-00000-of-00001", "data/test-00000-of-00001", "val/0"):
        path = tmp_path / f"{name}.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.write_text(Sample.of("Q", name).to_json())
    samples, notes = read(tmp_path)
    assert [sample.answer for sample in samples] == ["data/train-00000-of-00001"]
    assert "as the test split" in notes
    assert "as the validation split" in notes
    assert [sample.answer for sample in read(tmp_path, split="validation")[0]] == ["val/0"]
    (tmp_path / "data/train-00000-of-00001.jsonl").unlink()
    with pytest.raises(InputError, match="no train split"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["train_test_split/train", "train_test_split/test"], 1),
        (["human_eval_train", "human_eval_test", "holdout"], 1),
        (["all", "test"], 1),
        (["billing", "blood-test", "dev_tools"], 3),
    ],
)
def test_which_names_are_splits(tmp_path, names, kept):
    for name in names:
        path = tmp_path / f"{name}.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.write_text(Sample.of("Q", name).to_json())
    assert [sample.answer for sample in read(tmp_path)[0]] == names[:kept]


SCHEMA = {"name": "add", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [json.dumps(ASKED), json.dumps(GOOD)], "tools": [json.dumps(SCHEMA)]},
        {"prompt": json.dumps([ASKED]), "completion": json.dumps([GOOD]), "tools": [SCHEMA]},
        {
            "prompt": [json.dumps(ASKED)],
            "completion": json.dumps(GOOD),
            "tools": [SCHEMA | {"parameters": '{"type": "object"}'}],
        },
    ],
)
def test_json_inside_parquet_is_parsed(tmp_path, row):
    assert read(parquet(tmp_path, [row]))[0] == [Sample([ASKED, GOOD], [SCHEMA])]


def test_other_json_stays_text():
    for answer in ('[{"city": "Oslo"}]', json.dumps([ASKED, GOOD])):
        assert read([{"prompt": "Q", "response": answer}])[0] == [Sample.of("Q", answer)]
        assert read([{"prompt": answer, "response": "Safe"}])[0] == [Sample.of(answer, "Safe")]


def test_arrow_adds_nothing_to_tool_calls_or_schemas(tmp_path):
    def row(arguments):
        call = {"type": "function", "function": {"name": "go", "arguments": arguments}}
        tool = {"name": "go", "parameters": {"properties": dict.fromkeys(arguments, "x")}}
        return {"messages": [ASKED, GOOD | {"tool_calls": [call]}], "tools": [tool]}

    rows = [row({"to": {"city": "Oslo"}}), row({"to": {"street": "High"}, "wait": "5"})]
    path = parquet(tmp_path, rows)
    for source in (path, datasets.Dataset(pyarrow.Table.from_pylist(rows)), pd.read_parquet(path)):
        assert read(source)[0] == read(rows)[0]


def test_a_frame_reads_as_its_rows():
    frame = pd.DataFrame({"Question": ["a", "b", "c"], "input": ["x", None, pd.NA]})
    frame["answer"] = [1, 2, None]
    assert read(frame, skip_bad=True)[0] == [Sample.of("a\n\nx", "1"), Sample.of("b", "2")]


@pytest.mark.parametrize("separator", ",\t")
def test_a_cell_of_too_many_lines_is_named_as_that(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(csv_files, "MAX_ROW_LINES", 50)
    text = 'prompt,response\n"' + 'a,""b""\n' * 60 + '",x\nQ,A\n'
    path = tmp_path / "rows.csv"
    path.write_text(text.replace(",", separator))
    with pytest.raises(InputError, match="line 2: a quoted cell is over the limit of 50 lines"):
        read(path)
    assert read(path, skip_bad=True)[0] == [Sample.of("Q", "A")]


def test_a_late_header_is_named_as_that(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("A title\n" * 30 + "prompt,response\nQ,A\n")
    with pytest.raises(InputError, match="line 31: the header has 30 lines above it"):
        read(path)
