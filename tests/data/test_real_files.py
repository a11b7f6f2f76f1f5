"""Files and folders as people really keep them."""

import json
from collections import Counter

import datasets
import pytest

import fedrobust
from fedrobust import InputError, read_samples
from fedrobust.data.holdouts import overlap_notes, split_test, split_validation
from fedrobust.data.organisations import find_organisations
from fedrobust.data.rows import RULES_VERSION
from fedrobust.data.samples import Sample
from fedrobust.simulation.scenario.corpus import load_corpus
from fedrobust.simulation.scenario.partition import partition
from fedrobust.simulation.scenario.settings import DataSettings, MemberSettings
from fedrobust.training.metrics import metric_for


def sheet(path, rows, header="prompt,response", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([header, *map(",".join, rows)]).encode(encoding))
    return path


def numbered(count, name="row"):
    return [(f"{name} {number}", f"label{number % 3}") for number in range(count)]


@pytest.mark.parametrize(
    ("encoding", "rows"),
    [
        (
            "cp1251",
            [("Когда придёт моя карта?", "Она уже отправлена"), ("Сколько стоит?", "Даром")],
        ),
        ("cp1253", [("Πού είναι η κάρτα μου;", "Έχει ήδη σταλεί"), ("Πόσο κοστίζει;", "Δωρεάν")]),
        (
            "cp1250",
            [("Gdzie jest moja przesyłka?", "Już została wysłana"), ("Ile?", "Pięć złotych")],
        ),
        ("cp1252", [("Où est ma carte?", "Déjà envoyée"), ("Combien ça coûte?", "Cinq €")]),
        (
            "cp932",
            [("カードはいつ届きますか", "すでに発送しました"), ("料金はいくらですか", "無料です")],
        ),
        ("gbk", [("我的银行卡什么时候到", "已经寄出了"), ("手续费是多少钱", "这是免费的")]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_code_pages_give_the_same_text(tmp_path, encoding, rows):
    read = read_samples(sheet(tmp_path / "rows.csv", rows, encoding=encoding))
    assert [(row.prompt, row.answer) for row in read] == rows


@pytest.mark.parametrize("words", ["WAHR/FALSCH", "VRAI/FAUX", "Y/N", "up/down", "👍/👎"])
def test_answers_that_are_labelled_bad_are_not_trained(tmp_path, words):
    good, bad = words.split("/")
    rows = [("a", "right", good), ("b", "wrong", bad), ("c", "fine", good)]
    path = sheet(tmp_path / "rows.csv", rows, "prompt,completion,label")
    assert [row.answer for row in read_samples(path)] == ["right", "fine"]


def test_a_label_with_two_values_that_cannot_be_read_is_refused_by_name(tmp_path):
    rows = [("a", "right", "jó"), ("b", "wrong", "rossz"), ("c", "fine", "jó")]
    with pytest.raises(InputError, match=r"'label' holds 'jó' and 'rossz'"):
        list(read_samples(sheet(tmp_path / "rows.csv", rows, "prompt,completion,label")))


def test_objects_are_answers_and_any_listed_answer_is_right():
    record = {"town": "Málaga", "zip": None}
    rows = read_samples([{"input": "a", "output": record}, {"input": "b", "output": [record]}])
    assert [row.answer for row in rows] == [
        json.dumps(answer, ensure_ascii=False) for answer in (record, [record])
    ]
    (row,) = read_samples([{"question": "legs?", "answers": ["four", "4"]}])
    assert (row.answer, [*row.also_accepted]) == ("four", ["4"])
    assert next(read_samples([{"text": "a", "label": ["red", "big"]}])).answer == "red; big"


def test_a_folder_that_datasets_saved_is_read(tmp_path):
    parts = {name: datasets.Dataset.from_dict({"input": ["a"], "output": [name]}) for name in "xy"}
    parts["x"].save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=parts["y"], test=parts["x"]).save_to_disk(tmp_path / "both")
    assert [row.answer for row in read_samples(tmp_path / "one")] == ["x"]
    assert [row.answer for row in read_samples(tmp_path / "both")] == ["y"]


@pytest.mark.parametrize(
    "stray",
    [
        "train.csv.bak",
        "train - Copy.csv",
        "train (1).csv",
        "train.csv~",
        "train_old.csv",
        "train - Copy - Copy.csv",
    ],
)
def test_a_copy_is_not_read_as_more_rows(tmp_path, stray):
    for name in ("train.csv", stray):
        sheet(tmp_path / "acme" / name, numbered(2))
    found = find_organisations(tmp_path, RULES_VERSION, [])["acme"]
    assert found.splits == {"train": [tmp_path / "acme/train.csv"]}
    assert stray in found.notes[0]
    assert len(list(read_samples(tmp_path / "acme"))) == 2


@pytest.mark.parametrize("other", ["train.csv", "tickets.csv"])
@pytest.mark.parametrize("topic", ["blood-test-results.csv", "blood-test.csv"])
def test_a_topic_is_not_taken_for_a_split(tmp_path, other, topic):
    for name in (other, topic):
        sheet(tmp_path / "acme" / name, numbered(2))
    assert "test" not in find_organisations(tmp_path, RULES_VERSION, [])["acme"].splits


def test_held_out_rows_that_are_trained_on_are_reported(quick, tmp_path):
    train, test = sheet(tmp_path / "a.csv", numbered(40)), sheet(tmp_path / "b.csv", numbered(4))
    notes = fedrobust.simulate(quick | {"rounds": 1}, train=train, test=test).summary["notes"]
    assert any(note.startswith("4 of the 4 test rows have a prompt") for note in notes)
    assert overlap_notes([Sample.of("a", "b")], test=[Sample.of("c", "b")]) == []


@pytest.mark.parametrize("count", [400, 2000])
def test_changing_one_row_changes_at_most_one_trained_row(count):
    def trained(rows):
        rest = split_test(rows, RULES_VERSION, limit=100).train
        return {row.prompt for row in split_validation(rest, RULES_VERSION).train}

    rows = [Sample.of(*row) for row in numbered(count)]
    before = trained(rows)
    for place in range(0, count, count // 25):
        for new in ([], [Sample.of(f"new {place}", "x")]):
            after = trained([*rows[:place], *new, *rows[place + 1 :]])
            assert max(len(before - after), len(after - before)) <= 1


def test_alpha_splits_free_text_by_topic():
    topics = ["bake bread flour oven", "goal match referee league", "planet orbit star comet"]
    rows = [Sample.of(f"{topic} {n}", f"{n} on {topic}") for topic in topics for n in range(60)]

    def largest_topic_share(alpha):
        shares = partition(rows, MemberSettings(count=6, alpha=alpha), 0, RULES_VERSION).values()
        counts = [Counter(row.prompt.split()[0] for row in share) for share in shares]
        return sum(max(count.values()) for count in counts) / len(rows)

    assert largest_topic_share(0.05) > largest_topic_share(100) + 0.2


def test_a_resume_names_the_file_that_moved_between_organisations(quick, tmp_path):
    for name in ("a/1.csv", "a/2.csv", "b/3.csv", "c/4.csv"):
        sheet(tmp_path / "orgs" / name, numbered(12, name))
    keys = {key: quick[key] for key in ("model.name", "train.steps")}
    keys |= {"rounds": 1, "data.organisations": str(tmp_path / "orgs"), "defence.keep_best": False}
    fedrobust.simulate(keys, tmp_path / "run")
    (tmp_path / "orgs/a/2.csv").rename(tmp_path / "orgs/b/2.csv")
    with pytest.raises(InputError, match=r"b/2\.csv"):
        fedrobust.simulate(keys, tmp_path / "run")


@pytest.mark.parametrize(
    ("read", "left"),
    [
        (["tickets.csv"], ["tickets_test.csv"]),
        (["trainData.csv"], ["testData.csv"]),
        (["train.csv"], ["test.csv", "test_final.csv", "hard_test.csv"]),
        (["train.csv"], ["backup/train.csv", "old/train.csv"]),
        (["batch 2.csv", "batch.csv", "sales (2023).csv", "sales.csv"], []),
    ],
)
def test_which_files_of_a_folder_are_trained_on(tmp_path, read, left):
    for name in (*read, *left):
        sheet(tmp_path / name, [(name, "answer")])
    assert [row.prompt for row in read_samples(tmp_path)] == read


@pytest.mark.parametrize(
    ("column", "first", "last"), [("label", "", "FALSCH"), ("feedback", "up", "down")]
)
def test_bad_answers_late_in_a_sorted_file_are_not_trained(tmp_path, column, first, last):
    rows = [(f"p{n}", f"right {n}", first) for n in range(700)] + [("q", "wrong", last)]
    path = sheet(tmp_path / "rows.csv", rows, f"prompt,response,{column}")
    assert [row.answer for row in read_samples(path)] == [row[1] for row in rows[:-1]]


@pytest.mark.parametrize("labels", [["gut"] * 400 + ["schlecht"], ["good", "bad", "bad", "N/A"]])
def test_a_label_that_cannot_be_read_is_refused_wherever_it_is(tmp_path, labels):
    rows = [(f"p{n}", f"answer {n}", label) for n, label in enumerate(labels)]
    with pytest.raises(InputError, match=labels[-1]):
        list(read_samples(sheet(tmp_path / "rows.csv", rows, "prompt,response,label")))


def test_a_small_and_a_large_organisation_with_one_task_get_one_metric():
    labels = ["申請は承認されました", "申請は却下されました", "申請は保留されています"]
    organisations = {
        name: [{"prompt": f"{name} {n}", "response": labels[n % 3]} for n in range(count)]
        for name, count in {"small": 15, "large": 200}.items()
    }
    corpus = load_corpus(DataSettings(), 0, organisations=organisations)
    assert {metric_for("auto", corpus.metric_rows(name)) for name in organisations} == {
        "exact_match"
    }
