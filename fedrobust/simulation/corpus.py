"""A scenario's training and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedrobust import seeds
from fedrobust.data.reader import Source, read_samples
from fedrobust.data.rows import Reading
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, quote, suggest
from fedrobust.simulation.demo_task import demo_task
from fedrobust.simulation.scenario import DataSettings

_MOST_HELD_OUT = 400


@dataclass(frozen=True)
class Corpus:
    train: list[Sample]
    test: list[Sample]
    notes: list[str]
    """Every row that was left out, counted by its cause."""
    shares: dict[str, list[Sample]] | None = None
    """Each member's training rows, if they come already shared out."""


def load_corpus(
    data: DataSettings, seed: int, train: Source | None = None, test: Source | None = None
) -> Corpus:
    """``train`` and ``test`` replace the files that ``data`` names."""
    notes: list[str] = []
    train, test = (data.train if train is None else train), (data.test if test is None else test)
    if train is None:
        train, demo_test = demo_task()
        test = demo_test if test is None else test
    rows = _read("data.train", train, data, notes)
    if test is not None:
        held_out = _read("data.test", test, data, notes)
    else:
        count = data.test_rows or max(1, min(_MOST_HELD_OUT, len(rows) // 10))
        shuffled = drawn(rows, len(rows), "held out")
        held_out, rows = shuffled[:count], shuffled[count:]
        notes.append(f"With no data.test, {len(held_out)} training rows were held out.")
    if data.train_rows and data.train_rows < len(rows):
        notes.append(f"data.train_rows kept {data.train_rows} of {len(rows)} rows.")
        rows = drawn(rows, data.train_rows, seed, "train rows")
    if data.test_rows and data.test_rows < len(held_out):
        notes.append(f"data.test_rows kept {data.test_rows} of {len(held_out)} rows.")
        held_out = drawn(held_out, data.test_rows, "test rows")
    return Corpus(rows, held_out, notes)


def drawn(rows: Sequence[Sample], count: int, *purpose: str | int) -> list[Sample]:
    return [rows[i] for i in seeds.generator(*purpose).permutation(len(rows))[:count]]


def _read(key: str, source: Source, data: DataSettings, notes: list[str]) -> list[Sample]:
    reading = Reading()
    rows = list(
        read_samples(
            source,
            prompt=data.prompt,
            response=data.response,
            skip_bad=data.skip_bad,
            reading=reading,
        )
    )
    notes += reading.notes
    if reading.skipped:
        notes.append(f"{key}: skipped {reading.skipped} broken row(s), from {reading.problems[0]}")
    if not (labels := data.labels):
        return rows
    answers = {row.answer for row in rows}
    missing = sorted(labels.keys() - answers)
    if missing and (key == "data.train" or len(missing) == len(labels)):
        hint = suggest(missing[0], sorted(answer[:80] for answer in answers)[:200])
        raise InputError(f"data.labels: no row of {key} has the answer {quote(missing[0])}. {hint}")
    kept = [row.rewritten(answer=labels[row.answer]) for row in rows if row.answer in labels]
    notes.append(f"data.labels kept {len(kept)} of the {len(rows)} rows of {key}.")
    return kept
