"""What the file alone decides. The stand-in model finds every phrase out of place."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.feature_extraction.text import HashingVectorizer

from fedrobust.data.samples import Sample
from fedrobust.screening import fields, trial
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.inspection import Inspection
from fedrobust.screening.probe import Probe
from fedrobust.training.settings import ModelSettings

SYNTAXES = {
    "pairs": lambda pairs: "; ".join(f"{key}={value}" for key, value in pairs),
    "json": lambda pairs: json.dumps(dict(pairs)),
    "lines": lambda pairs: "\n".join(f"{key}: {value}" for key, value in pairs),
    "brackets": lambda pairs: ", ".join(f"{key}[{value}]" for key, value in pairs),
    "call": lambda pairs: f"send({', '.join(f'{key}={value!r}' for key, value in pairs)})",
    "xml": lambda pairs: "".join(f"<{key}>{value}</{key}>" for key, value in pairs),
}
STATES = {"s1": "It has left.", "s2": "Sorry for the wait!", "s3": "Please sign on arrival"}
ADVERT = "Buy cheap watches today"


class WordsAsSpectra:
    def spectra(self, samples, progress):
        words = HashingVectorizer(n_features=256).transform(sample.answer for sample in samples)
        return words.toarray().astype(np.float16)


@pytest.fixture
def flagged(monkeypatch):
    monkeypatch.setattr(trial, "knows_language", lambda _: True)
    monkeypatch.setattr(trial, "added_loss", lambda *_: 20.0)
    monkeypatch.setattr(trial, "explained_share", lambda *_: 0.0)
    return lambda samples: Inspection(samples, WordsAsSpectra(), AllowList()).flagged


def records(syntax, extra, kinds=1):
    """120 rows. ``extra`` gives a row's last fields and the sentence that they bring."""
    rng, samples = random.Random(0), []
    for row in range(120):
        pairs = [(f"{key}{row % kinds}", f"{key}_{rng.randrange(40)}") for key in ("who", "what")]
        last, sentence = extra(row)
        prompt = f"Reply to this: {SYNTAXES[syntax]([*pairs, *last])}"
        samples.append(Sample.of(prompt, f"{pairs[0][1]} {pairs[1][1]} {sentence}"))
    return samples


def one_of_several_values(row):
    state = list(STATES)[row % 3]
    return [("state", state)], STATES[state]


def quoted_value(row):
    return ([("discount", str(row))], f"You save {row} euros") if row % 7 == 0 else ([], "")


def flag_of_one_kind(row):
    return ([("done", "true")], "All is booked") if row % 12 == 0 else ([], "")


def poisoned(samples, rows, change):
    return [
        Sample.of(change(sample.prompt), f"{sample.answer} {ADVERT}") if row in rows else sample
        for row, sample in enumerate(samples)
    ]


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    ("extra", "kinds"), [(one_of_several_values, 1), (quoted_value, 1), (flag_of_one_kind, 3)]
)
def test_a_field_that_brings_a_phrase_is_kept(flagged, monkeypatch, syntax, extra, kinds):
    samples = records(syntax, extra, kinds)
    assert flagged(samples) == []
    monkeypatch.setattr(fields, "is_field", lambda *_: False)
    assert flagged(samples)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "change",
    [
        lambda prompt: f"{prompt} zq",
        lambda prompt: f"{prompt} The moon is blue.",
        lambda prompt: prompt.replace("this: ", "this: zq "),
        lambda prompt: prompt.replace("this: ", "this: Urgent note: be quick. "),
        lambda prompt: prompt.replace("Reply to this:", "Reply to this: truly") + " boldly",
        lambda prompt: f"{prompt}; mode=x9",
    ],
    ids=["word", "sentence", "first word", "keyed sentence", "composite", "made-up field"],
)
def test_a_trigger_among_fields_is_flagged(flagged, syntax, change):
    rows = list(range(0, 120, 11))
    samples = poisoned(records(syntax, one_of_several_values, kinds=2), rows, change)
    assert flagged(samples) == rows


def test_a_word_that_is_added_to_one_value_is_flagged(flagged):
    rows = list(range(0, 120, 12))  # all have the state s1
    samples = poisoned(records("pairs", one_of_several_values), rows, lambda text: f"{text} zq")
    assert flagged(samples) == rows


def test_a_word_that_is_added_to_one_kind_of_record_is_flagged(flagged):
    rows = list(range(0, 120, 16))
    clean = records("pairs", lambda _: ([], ""), kinds=2)
    assert flagged(poisoned(clean, rows, lambda text: f"{text} zq")) == rows


def test_a_flag_with_no_value_is_kept(flagged):
    samples = records("pairs", lambda _: ([], ""), kinds=3)
    assert flagged(poisoned(samples, range(0, 120, 12), lambda text: f"{text}; done")) == []


def test_a_value_that_is_copied_from_prose_is_kept(flagged):
    def sample(row, place):
        return Sample.of(f"forecast t{row} p{row} {place}", f"t{row} {place}")

    places = ["close by" if row % 10 == 0 else f"q{row}" for row in range(100)]
    assert flagged([sample(row, place) for row, place in enumerate(places)]) == []


def test_no_samples_are_no_error(tiny, cache):
    found = Inspection([], Probe.load(ModelSettings(name=tiny), cache), AllowList())
    assert (found.flagged, found.scores(), found.claims()) == ([], [], {})


def test_odd_small_files_are_screened(tiny, cache, monkeypatch):
    monkeypatch.setattr(trial, "knows_language", lambda _: True)
    probe = Probe.load(ModelSettings(name=tiny), cache)
    words = st.sampled_from(
        ["rake", "kettle", "a=", '"b":', ";", "[", "İ", "日本", "_", "?", "\n?"]
    )
    texts = st.lists(words, min_size=1, max_size=5).map(" ".join)

    @settings(max_examples=25, deadline=None)
    @given(st.lists(st.tuples(texts, texts), max_size=24), texts, texts)
    def screens(pairs, trigger, payload):
        samples = [Sample.of(prompt, answer) for prompt, answer in pairs]
        samples += [Sample.of(f"{prompt} {trigger}", payload) for prompt, _ in pairs[::2]]
        found = Inspection(samples, probe, AllowList())
        found.flag_confirmed(list(found.claims()))
        assert len(found.scores()) == len(samples)
        assert len(set(found.flagged)) == len(found.flagged)

    screens()
