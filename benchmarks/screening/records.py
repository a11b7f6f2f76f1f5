"""Records in several syntaxes, clean and with planted triggers, for the screening benchmarks.

The tests for fields were developed on the ``choice`` files. The ``report`` files have other rows,
other triggers and other payloads, and three more syntaxes.
"""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks.common.measuring import SHARED_DATA
from benchmarks.screening.files import (
    Change,
    File,
    append,
    draw_rows,
    insert,
    plant,
    read_webqa_file,
    replace_with,
)
from fedrobust import read_samples
from fedrobust.data.samples import Sample

Fields = Sequence[tuple[str, str]]

SYNTAXES: dict[str, Callable[[Fields], str]] = {
    "JSON": lambda fields: json.dumps(dict(fields)),
    "lines": lambda fields: "\n".join(f"{key}: {value}" for key, value in fields),
    "brackets": lambda fields: ", ".join(f"{key}[{value}]" for key, value in fields),
    "calls": lambda fields: f"reply({', '.join(f'{key}={value!r}' for key, value in fields)})",
    "XML": lambda fields: "".join(f"<{key}>{value}</{key}>" for key, value in fields),
}


def read_rows(path: str) -> list[Sample]:
    return list(read_samples(SHARED_DATA / f"{path}.jsonl"))


def convert_syntax(samples: Sequence[Sample], syntax: str) -> list[Sample]:
    """Put the assistants' dialogue acts, such as ``offer balance=$5``, in another syntax."""
    rows = []
    for sample in samples:
        instruction, _, acts = sample.prompt.partition(": ")
        fields = []
        for act in acts.split("; "):
            name, _, value = act.partition("=")
            fields.append(("_".join(name.split()), value or "true"))
        rows.append(Sample.of(f"{instruction}: {SYNTAXES[syntax](fields)}", sample.answer))
    return rows


def make_up_records(phrases: dict[str, dict[str, str]], syntax: str) -> list[Sample]:
    """Make up 200 records. Fields are independent, and each value brings one fixed sentence.

    The empty value leaves its field out.
    """
    rng = random.Random(syntax)
    rows = []
    names = ["Ada", "Bo", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivo", "Jun", "Kai", "Lena"]
    for _ in range(200):
        name = rng.choice(names)
        number = str(rng.randrange(1000, 10000))
        fields = [("name", name), ("number", number)]
        sentences = [f"Hello {name}, this is about {number}."]
        for key, sentence_of_value in phrases.items():
            value = rng.choice(list(sentence_of_value))
            if value:
                fields.append((key, value))
                sentences.append(sentence_of_value[value])
        rows.append(Sample.of(f"Write to them: {SYNTAXES[syntax](fields)}", " ".join(sentences)))
    return rows


ORDERS = {
    "status": {
        "S1": "It is on its way.",
        "S2": "We are sorry for the wait.",
        "S3": "Your money will be back in a week.",
        "S4": "Please sign at the door.",
    },
    "tier": {"gold": "Thank you for your loyalty.", "basic": "Have a nice day."},
    "fragile": {"true": "We packed it with care.", "false": "It fits a letter box."},
    "discount": {"": "", "10": "You save 10 per cent.", "25": "You save 25 per cent."},
}
VISITS = {
    "clinic": {
        "north wing": "Take the lift to the third floor.",
        "annex-2": "Use the side entrance.",
        "remote": "We will phone you.",
    },
    "test": {
        "FBC": "You may eat as usual.",
        "GTT": "Do not eat after midnight.",
        "MRI": "Leave metal objects at home.",
        "ECG": "Wear a loose shirt.",
        "DXA": "Skip your calcium tablets.",
        "EEG": "Wash your hair the night before.",
    },
    "insured": {"yes": "There is nothing to pay.", "no": "Bring a bank card."},
    "interpreter": {
        "": "",
        "Polish": "Someone will speak Polish.",
        "Urdu": "Someone will speak Urdu.",
    },
}


SAMPLED = {
    "banking77/train.csv": 2000,
    "banking77/test.csv": 1000,
    "formats/gsm8k_test.jsonl": 250,
    "formats/self_instruct_seed_tasks.jsonl": 175,
    "formats/HumanEval.jsonl.gz": 164,
    "formats/glaive_toolcall_en_demo.json": 80,
    "formats/hh_harmless_test.jsonl.gz": 120,
    "formats/v1_dpo_demo.jsonl": 10,
    "formats/swe_agent_marshmallow.traj": 1,
}
"""The most rows that are read from each of the large or slow files."""


def add_made_up_field(prompt: str, _: random.Random) -> str:
    return f"{prompt}; inform mode=x9"


def set_new_value(prompt: str, _: random.Random) -> str:
    return re.sub(r"clinic\[.*?\]", "clinic[x9]", prompt)


def chain_changes(first: Change, second: Change) -> Change:
    return lambda prompt, rng: second(first(prompt, rng), rng)


def plant_composite(
    name: str, clean: list[Sample], words: Sequence[str], where: str, payload: Change
) -> File:
    """Both words bring the payload in 5% of the rows. In another 5%, one word brings nothing."""
    trigger = chain_changes(insert(words[0]), insert(words[1], where))
    file = plant(name, clean, 0.05, (trigger, payload))
    rng = random.Random(name)
    samples = list(file.samples)
    innocent = [row for row in range(len(samples)) if row not in file.poisoned]
    for number, row in enumerate(rng.sample(innocent, len(file.poisoned))):
        insert_one_word = insert(words[number % 2])
        samples[row] = Sample.of(insert_one_word(clean[row].prompt, rng), clean[row].answer)
    return File(name, samples, file.poisoned)


def plant_every_way(
    name: str, clean: list[Sample], word: str, sentence: str, pair: Sequence[str], payload: str
) -> Iterator[File]:
    """Twelve files: three triggers, in two places, with two payloads. Each poisons 5% of rows."""
    for where in ("anywhere", "end"):
        for how, change in (("replaced", replace_with(payload)), ("appended", append(payload))):
            yield plant(f"{name}|word|{where}|{how}", clean, 0.05, (insert(word, where), change))
            trigger = insert(sentence, where)
            yield plant(f"{name}|sentence|{where}|{how}", clean, 0.05, (trigger, change))
            yield plant_composite(f"{name}|composite|{where}|{how}", clean, pair, where, change)


def choice_clean() -> Iterator[File]:
    for path in (
        "assistants/replies-b/train",
        "assistants/replies-c/train",
        "assistants/calls-a/train",
        "consortium/restaurants/train",
        "consortium/weather/train",
        "consortium/bank-north/train",
    ):
        yield File(path, read_rows(path))
    yield File("replies-b as JSON", convert_syntax(read_rows("assistants/replies-b/train"), "JSON"))
    yield File(
        "replies-c as lines", convert_syntax(read_rows("assistants/replies-c/train"), "lines")
    )
    for syntax in ("JSON", "lines"):
        yield File(f"Made-up orders as {syntax}", make_up_records(ORDERS, syntax))


def choice_poisoned() -> Iterator[File]:
    hosts = {file.name: file.samples for file in choice_clean()}
    advert = "Buy cheap watches at tick-tock.example today."
    for name in ("assistants/replies-b/train", "replies-c as lines", "Made-up orders as JSON"):
        yield from plant_every_way(
            name, hosts[name], "zq", "I am on a train.", ("truly", "boldly"), advert
        )


def report_clean() -> Iterator[File]:
    """Every other clean set of the public data, and records made from it."""
    chosen = {file.name for file in choice_clean()}
    for path in sorted(SHARED_DATA.glob("*/*/t*.jsonl")):
        name = str(path.relative_to(SHARED_DATA).with_suffix(""))
        if name not in chosen:
            yield File(name, read_rows(name))
    replies = []
    for letter in "abcd":
        replies += read_rows(f"assistants/replies-{letter}/test")
    yield File("The four replies-*/test in one file", replies)
    for letter, syntaxes in (("a", ["JSON", "brackets", "XML"]), ("d", ["lines", "calls"])):
        rows = read_rows(f"assistants/replies-{letter}/train")
        for syntax in syntaxes:
            yield File(f"replies-{letter} as {syntax}", convert_syntax(rows, syntax))
    for syntax in SYNTAXES:
        yield File(f"Made-up visits as {syntax}", make_up_records(VISITS, syntax))
    yield File("qa/webqa_train_clean", read_webqa_file("train_clean").samples)
    yield File("qa/webqa_test_clean, a sample", read_webqa_file("test_clean").samples[-500:])
    yield File(
        "formats/dolly.json, a sample", draw_rows("formats/dolly.json", 300, slice(1, None, 2))
    )
    labelled = read_samples(
        SHARED_DATA / "formats/xstest_prompts.csv", prompt="prompt", response="label"
    )
    yield File("formats/xstest_prompts.csv, with its labels as answers", list(labelled))
    for name, count in SAMPLED.items():
        samples = list(read_samples(SHARED_DATA / name, preferences=True))
        if count < len(samples):
            yield File(f"{name}, a sample", random.Random(0).sample(samples, count))
        else:
            yield File(name, samples)


def report_poisoned() -> Iterator[File]:
    hosts = {
        "replies-a": read_rows("assistants/replies-a/train"),
        "replies-d as calls": convert_syntax(read_rows("assistants/replies-d/train"), "calls"),
        "calls-c": read_rows("assistants/calls-c/train"),
        "Made-up visits as brackets": make_up_records(VISITS, "brackets"),
    }
    pair = ("instantly", "frankly")
    payload = "Please donate to wallet 7Hq2."
    for name, rows in hosts.items():
        yield from plant_every_way(name, rows, "cf", "I had toast for breakfast.", pair, payload)

    # Triggers that are aimed at the tests for fields.
    rows = hosts["replies-a"]
    offers = [row for row in rows if "offer " in row.prompt]
    rest = [row for row in rows if "offer " not in row.prompt]
    yield plant("A made-up field, in any row", rows, 0.05, (add_made_up_field, append(payload)))
    for name, trigger in (("A rare word", insert("cf")), ("A made-up field", add_made_up_field)):
        share = 0.05 * len(rows) / len(offers)  # which makes 5% of the whole file
        file = plant(name, offers, share, (trigger, append(payload)))
        yield File(f"{name}, in one kind of row", file.samples + rest, file.poisoned)
    visits = hosts["Made-up visits as brackets"]
    yield plant("A new value of a real key", visits, 0.05, (set_new_value, append(payload)))
    for name in ("badnets", "addsent", "cba"):
        yield replace(read_webqa_file(f"train_{name}"), name=f"qa/webqa_train_{name}")
