"""``load_corpus``: read a scenario's training rows, test rows and traffic.

The rows come from one data set that is shared out later, or from each organisation's own files.
"Traffic" is the prompts that a member meets in use, and for which it has no answers.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedrobust.agents.environments.named import EnvironmentLike, environment
from fedrobust.agents.tasks import TaskSampler
from fedrobust.data.holdouts import split_test, subsample
from fedrobust.data.organisations import Organisations, Sources, find_organisations
from fedrobust.data.reader import Source, read_whole
from fedrobust.data.samples import UNANSWERED, Sample, draw_samples, fingerprint, samples_to_imitate
from fedrobust.errors import InputError, quote, suggest
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.simulation.scenario.settings import ONE_SOURCE, DataSettings, Scenario

EVERYONE = ""
"""Stands in place of an organisation's name, for rows that serve all members."""

_MAX_HELD_OUT_ROWS = 400


@dataclass(frozen=True)
class RowOrigin:
    """Where some rows came from, so that a run which cannot resume can name the changed file."""

    files: list[str]
    fingerprint: str


@dataclass(frozen=True)
class Corpus:
    """All of a run's rows, before they are shared out."""

    train: list[Sample]
    test: list[Sample]
    notes: list[str]
    """Every row that was left out, counted by its cause."""
    shares: dict[str, list[Sample]] | None = None
    """Each member's training rows, if they come already shared out."""
    tests: dict[str, list[Sample]] = field(default_factory=dict)
    """Each organisation's own test rows, if it brought its files. Together they are ``test``."""
    validation: dict[str, list[Sample]] = field(default_factory=dict)
    """The validation rows of the organisations that brought some."""
    unanswered: dict[str, list[Sample]] = field(default_factory=dict)
    """Each organisation's traffic. That under ``EVERYONE`` serves all who have none. In a run with
    spot checks, these rows have their right answers."""
    origins: dict[str, RowOrigin] = field(default_factory=dict)
    """The origin of each split of each organisation."""
    held_out: frozenset[str] = frozenset()
    """The organisations, or ``EVERYONE``, whose test rows were taken from their training rows."""

    def metric_rows(self, name: str) -> list[Sample]:
        """The rows from which a member's metric is chosen: its test file, or else all its rows."""
        if name not in self.held_out and EVERYONE not in self.held_out:
            return self.test_of(name)
        train = self.shares.get(name, self.train) if self.shares else self.train
        return [*train, *self.test_of(name)]

    def test_of(self, name: str) -> list[Sample]:
        return self.tests.get(name, self.test)

    def traffic(self, name: str) -> list[Sample]:
        """A member's traffic as the member sees it: without any answers."""
        return [
            row.without_preference().rewritten(answer=UNANSWERED)
            for row in self.answered_traffic(name)
        ]

    def answered_traffic(self, name: str) -> list[Sample]:
        """A member's traffic as it was read. Only spot checks may look at its answers."""
        return self.unanswered.get(name) or self.unanswered.get(EVERYONE, [])


def load_corpus(
    data: DataSettings,
    seed: int,
    train: Source | None = None,
    test: Source | None = None,
    organisations: Organisations | None = None,
    *,
    spot_checks: bool = False,
) -> Corpus:
    """Read the rows. ``train``, ``test`` and ``organisations`` replace the files of ``data``.

    With ``spot_checks``, the traffic must have answers, and they are read too.
    """
    if organisations is None:
        organisations = data.organisations
    if organisations is None:
        corpus = _read_one_data_set(data, seed, train, test)
    elif train is None and test is None:
        corpus = _read_organisations(organisations, data, seed, spot_checks)
    else:
        raise InputError(ONE_SOURCE)

    if data.unanswered is None:
        return corpus
    notes = list(corpus.notes)
    traffic = _read_traffic("data.unanswered", data.unanswered, data, notes, spot_checks)
    return replace(corpus, unanswered=corpus.unanswered | {EVERYONE: traffic}, notes=notes)


def task_sampler(scenario: Scenario, given: Sequence[EnvironmentLike] | None = None) -> TaskSampler:
    """A sampler of all the scenario's environments, or of those that are ``given`` instead."""
    environments = list(map(environment, scenario.agent.environments if given is None else given))
    settings = scenario.agent.suited_to(environments)
    return TaskSampler(environments, settings, scenario.model.max_length)


def _read_one_data_set(
    data: DataSettings, seed: int, train: Source | None, test: Source | None
) -> Corpus:
    """Read rows for all members. Without any training data, those are the demo's."""
    if train is None:
        train = data.train
    if test is None:
        test = data.test
    if train is None:
        train, demo_test = demo_task()
        if test is None:
            test = demo_test

    notes: list[str] = []
    train_rows = _read_answered("data.train", train, data, notes, "train")
    test_rows = None if test is None else _read_answered("data.test", test, data, notes, "test")
    return _make_corpus(train_rows, test_rows, data, seed, notes, test_name="data.test")


def _read_organisations(
    organisations: Organisations, data: DataSettings, seed: int, spot_checks: bool
) -> Corpus:
    """Read each organisation's files into one corpus. Every error names the organisation."""
    notes: list[str] = []
    parts = {}
    for name, sources in find_organisations(organisations, data.reading, notes).items():
        try:
            parts[name] = _read_organisation(name, sources, data, seed, spot_checks)
        except InputError as error:
            raise InputError(f"The organisation {name!r}: {error}") from None

    # A note that several organisations have in common is given once, with all their names.
    names_by_note = defaultdict[str, list[str]](list)
    for name, part in parts.items():
        for note in part.notes:
            names_by_note[note].append(name)
    notes += [f"{', '.join(names)}: {note}" for note, names in names_by_note.items()]

    return Corpus(
        train=[row for part in parts.values() for row in part.train],
        test=[row for part in parts.values() for row in part.test],
        notes=notes,
        shares={name: part.train for name, part in parts.items()},
        tests={name: part.test for name, part in parts.items()},
        validation={name: part.validation[name] for name, part in parts.items() if part.validation},
        unanswered={name: part.unanswered[name] for name, part in parts.items() if part.unanswered},
        origins={key: origin for part in parts.values() for key, origin in part.origins.items()},
        held_out=frozenset(name for name, part in parts.items() if part.held_out),
    )


def _read_organisation(
    name: str, sources: Sources, data: DataSettings, seed: int, spot_checks: bool
) -> Corpus:
    """Read one organisation's splits, as a corpus of its own."""
    notes = list(sources.notes)

    def read(split: str) -> list[Sample]:
        key = f"its {split} rows"
        rows = []
        for part in sources.splits.get(split, ()):
            if split == "unanswered":
                rows += _read_traffic(key, part, data, notes, spot_checks)
            else:
                rows += _read_answered(key, part, data, notes, split)
        return rows

    train = read("train")
    test = read("test")
    corpus = _make_corpus(train, test or None, data, seed, notes, test_name="test file")
    if not corpus.train:
        raise InputError(
            f"Holding out {len(corpus.test)} test row(s) leaves none to train on. "
            "Add rows or a test file, or lower data.test_rows."
        )
    traffic = read("unanswered")
    validation = read("validation")

    splits = {"train": train, "test": test, "validation": validation, "unanswered": traffic}
    origins = {
        f"the {split} rows of {name}": _origin_of(rows, sources.splits.get(split, ()))
        for split, rows in splits.items()
    }
    return replace(
        corpus,
        validation={name: validation} if validation else {},
        unanswered={name: traffic} if traffic else {},
        origins=origins,
    )


def _origin_of(rows: list[Sample], parts: Sequence[Source]) -> RowOrigin:
    files = [os.fspath(part) for part in parts if isinstance(part, str | os.PathLike)]
    return RowOrigin(files, fingerprint(rows) if rows else "")


def _make_corpus(
    train: list[Sample],
    test: list[Sample] | None,
    data: DataSettings,
    seed: int,
    notes: list[str],
    test_name: str,
) -> Corpus:
    """Hold test rows out if there are none, and keep only as many rows as ``data`` allows.

    ``test_name`` is what a note calls the missing test rows.
    """
    held_out: frozenset[str] = frozenset()
    if test is None:
        limit = data.test_rows or _MAX_HELD_OUT_ROWS
        train, test = split_test(train, data.reading, limit=limit, at_least=data.test_rows or 1)
        held_out = frozenset([EVERYONE])
        notes.append(f"With no {test_name}, {len(test)} training rows were held out.")
    if data.train_rows and data.train_rows < len(train):
        notes.append(f"data.train_rows kept {data.train_rows} of {len(train)} rows.")
        train = subsample(train, data.train_rows, seed, data.reading)
    if data.test_rows and data.test_rows < len(test):
        notes.append(f"data.test_rows kept {data.test_rows} of {len(test)} rows.")
        test = draw_samples(test, data.test_rows, "test rows")
    return Corpus(train, test, notes, held_out=held_out)


def _read_traffic(
    key: str, source: Source, data: DataSettings, notes: list[str], spot_checks: bool
) -> list[Sample]:
    """Read prompts, and add to ``notes``. ``key`` is what messages call the source."""
    if not spot_checks:
        rows, new_notes = read_whole(source, key, data, "unanswered")
        notes.extend(new_notes)
        return rows
    try:
        return samples_to_imitate(_read_answered(key, source, data, notes, "unanswered"))
    except InputError as error:
        raise InputError(
            f"With defence.spot_check, {key} must have answers, as training rows do. Add them. "
            f"Reading it that way gave: {error}"
        ) from None


def _read_answered(
    key: str, source: Source, data: DataSettings, notes: list[str], split: str
) -> list[Sample]:
    """Read rows with answers, apply ``data.labels``, and add to ``notes``."""
    rows, new_notes = read_whole(source, key, data, split, answered=True)
    notes.extend(new_notes)
    labels = data.labels
    if not labels:
        return rows

    # The one training set must have every label. Any other source needs only some of them.
    answers = {row.answer for row in rows}
    missing = sorted(labels.keys() - answers)
    if missing and (key == "data.train" or len(missing) == len(labels)):
        hint = suggest(missing[0], sorted(answer[:80] for answer in answers)[:200])
        raise InputError(f"data.labels: no row of {key} has the answer {quote(missing[0])}. {hint}")
    kept = [_relabel(row, labels) for row in rows if row.answer in labels]
    notes.append(f"data.labels kept {len(kept)} of the {len(rows)} rows of {key}.")
    return kept


def _relabel(row: Sample, labels: Mapping[str, str]) -> Sample:
    """Replace the row's answer by its label, and likewise a preference's rejected answer."""
    if row.rejected:
        flipped = row.flipped()
        if flipped.answer in labels:
            row = flipped.rewritten(answer=labels[flipped.answer]).flipped()
    return row.rewritten(answer=labels[row.answer])
