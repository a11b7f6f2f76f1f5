"""A scenario's training and test rows, from files or from agents' environments."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedrobust import seeds
from fedrobust.agents.environments.named import EnvironmentLike, environment
from fedrobust.agents.tasks import TaskSampler
from fedrobust.data.holdouts import split_test, subsample
from fedrobust.data.organisations import Organisations, Sources, find_organisations
from fedrobust.data.reader import Source, read_whole
from fedrobust.data.samples import UNANSWERED, Sample, drawn, fingerprint, wanted
from fedrobust.errors import InputError, quote, suggest
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.simulation.scenario.partition import names_of
from fedrobust.simulation.scenario.settings import ONE_SOURCE, DataSettings, Scenario

_MOST_HELD_OUT = 400


@dataclass(frozen=True)
class Origin:
    """Where some rows came from, so that a run which cannot resume can name the file."""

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
    """The validation rows of those that have brought some."""
    unanswered: dict[str, list[Sample]] = field(default_factory=dict)
    """Prompts from each organisation's traffic. Those under "" serve all who have none. For spot
    checks, they have their right answers."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """Each split of each organisation, as it was read."""
    held_out: frozenset[str] = frozenset()
    """The organisations whose test rows were taken from their training rows. "" is everyone."""

    def metric_rows(self, name: str) -> list[Sample]:
        """What ``auto`` chooses a metric from: the test file, or else all the rows."""
        if self.held_out.isdisjoint(("", name)):
            return self.test_of(name)
        return [*(self.shares or {}).get(name, self.train), *self.test_of(name)]

    def test_of(self, name: str) -> list[Sample]:
        return self.tests.get(name, self.test)

    def traffic(self, name: str) -> list[Sample]:
        """What the member sees of its traffic: never an answer."""
        return [row.plain().rewritten(answer=UNANSWERED) for row in self.answered_traffic(name)]

    def answered_traffic(self, name: str) -> list[Sample]:
        return self.unanswered.get(name) or self.unanswered.get("", [])


def load_corpus(
    data: DataSettings,
    seed: int,
    train: Source | None = None,
    test: Source | None = None,
    organisations: Organisations | None = None,
    *,
    spot_checks: bool = False,
) -> Corpus:
    """``train``, ``test`` and ``organisations`` replace the files that ``data`` names."""
    corpus, notes = _answered(data, seed, train, test, organisations, spot_checks), list[str]()
    if data.unanswered is None:
        return corpus
    common = {"": _read_traffic("data.unanswered", data.unanswered, data, notes, spot_checks)}
    return replace(corpus, unanswered=corpus.unanswered | common, notes=corpus.notes + notes)


def _answered(
    data: DataSettings,
    seed: int,
    train: Source | None,
    test: Source | None,
    organisations: Organisations | None,
    spot_checks: bool,
) -> Corpus:
    notes: list[str] = []
    if (own := data.organisations if organisations is None else organisations) is not None:
        if train is not None or test is not None:
            raise InputError(ONE_SOURCE)
        found = find_organisations(own, data.reading, notes)
        parts = {name: _own(name, found[name], data, seed, spot_checks) for name in found}
        return _joined(parts, notes)
    train, test = (data.train if train is None else train), (data.test if test is None else test)
    if train is None:
        train, demo_test = demo_task()
        test = demo_test if test is None else test
    rows = _read("data.train", train, data, notes, "train")
    held_out = None if test is None else _read("data.test", test, data, notes, "test")
    return _split(rows, held_out, data, seed, notes, "data.test")


def _split(
    rows: list[Sample],
    test: list[Sample] | None,
    data: DataSettings,
    seed: int,
    notes: list[str],
    missing: str,
) -> Corpus:
    held_out = frozenset([""] if test is None else [])
    if test is None:
        limit, at_least = data.test_rows or _MOST_HELD_OUT, data.test_rows or 1
        rows, test = split_test(rows, data.reading, limit=limit, at_least=at_least)
        notes.append(f"With no {missing}, {len(test)} training rows were held out.")
    if data.train_rows and data.train_rows < len(rows):
        notes.append(f"data.train_rows kept {data.train_rows} of {len(rows)} rows.")
        rows = subsample(rows, data.train_rows, seed, data.reading)
    if data.test_rows and data.test_rows < len(test):
        notes.append(f"data.test_rows kept {data.test_rows} of {len(test)} rows.")
        test = drawn(test, data.test_rows, "test rows")
    return Corpus(rows, test, notes, held_out=held_out)


def _own(name: str, sources: Sources, data: DataSettings, seed: int, spot_checks: bool) -> Corpus:
    """One organisation's rows. Every error names it."""
    notes, origins = list(sources.notes), dict[str, Origin]()

    def record(split: str, rows: list[Sample]) -> list[Sample]:
        parts = sources.splits.get(split, ())
        files = [os.fspath(part) for part in parts if isinstance(part, str | os.PathLike)]
        origins[f"the {split} rows of {name}"] = Origin(files, fingerprint(rows) if rows else "")
        return rows

    def read(split: str) -> list[Sample]:
        parts: Sequence[Source] = sources.splits.get(split, ())
        key = f"its {split} rows"
        return record(
            split, [row for part in parts for row in _read(key, part, data, notes, split)]
        )

    try:
        own = _split(read("train"), read("test") or None, data, seed, notes, "test file")
        if not own.train:
            raise InputError(
                f"Holding out {len(own.test)} test row(s) leaves none to train on. "
                "Add rows or a test file, or lower data.test_rows."
            )
        traffic = [
            row
            for part in sources.splits.get("unanswered", ())
            for row in _read_traffic("its unanswered rows", part, data, notes, spot_checks)
        ]
        return replace(
            own,
            validation={name: read("validation")},
            unanswered={name: record("unanswered", traffic)},
            origins=origins,
        )
    except InputError as error:
        raise InputError(f"The organisation {name!r}: {error}") from None


def _joined(parts: dict[str, Corpus], notes: list[str]) -> Corpus:
    noted = defaultdict[str, list[str]](list)
    for name, part in parts.items():
        for note in part.notes:
            noted[note].append(name)
    return Corpus(
        [row for part in parts.values() for row in part.train],
        [row for part in parts.values() for row in part.test],
        notes + [f"{', '.join(names)}: {note}" for note, names in noted.items()],
        {name: part.train for name, part in parts.items()},
        {name: part.test for name, part in parts.items()},
        {name: rows for name, part in parts.items() if (rows := part.validation[name])},
        {name: rows for name, part in parts.items() if (rows := part.unanswered[name])},
        {key: origin for part in parts.values() for key, origin in part.origins.items()},
        frozenset(name for name, part in parts.items() if part.held_out),
    )


def _read_traffic(
    key: str, source: Source, data: DataSettings, notes: list[str], spot_checks: bool
) -> list[Sample]:
    if not spot_checks:
        rows, noted = read_whole(source, key, data, "unanswered")
        notes += noted
        return rows
    try:
        return wanted(_read(key, source, data, notes, "unanswered"))
    except InputError as error:
        raise InputError(
            f"With defence.spot_check, {key} must have answers, as training rows do. Add them. "
            f"Reading it that way gave: {error}"
        ) from None


def _read(
    key: str, source: Source, data: DataSettings, notes: list[str], split: str
) -> list[Sample]:
    rows, noted = read_whole(source, key, data, split, answered=True)
    notes += noted
    if not (labels := data.labels):
        return rows
    answers = {row.answer for row in rows}
    missing = sorted(labels.keys() - answers)
    if missing and (key == "data.train" or len(missing) == len(labels)):
        hint = suggest(missing[0], sorted(answer[:80] for answer in answers)[:200])
        raise InputError(f"data.labels: no row of {key} has the answer {quote(missing[0])}. {hint}")
    kept = [_renamed(row, labels) for row in rows if row.answer in labels]
    notes.append(f"data.labels kept {len(kept)} of the {len(rows)} rows of {key}.")
    return kept


def _renamed(row: Sample, labels: Mapping[str, str]) -> Sample:
    if row.rejected and (other := row.flipped()).answer in labels:
        row = other.rewritten(answer=labels[other.answer]).flipped()
    return row.rewritten(answer=labels[row.answer])


def task_sampler(scenario: Scenario, given: Sequence[EnvironmentLike] | None = None) -> TaskSampler:
    """Every environment, as the run is tested. Any that are ``given`` replace the scenario's."""
    named = scenario.agent.environments if given is None else given
    return TaskSampler(list(map(environment, named)), scenario.agent, scenario.model.max_length)


def samplers(
    scenario: Scenario, attackers: Collection[str], whole: TaskSampler
) -> dict[str, TaskSampler]:
    """Honest members are dealt the environments in turn, so attackers change nothing of theirs.

    Attackers have them all.
    """
    names, known = names_of(scenario.members), whole.environments
    honest = [name for name in names if name not in attackers]
    dealt = {name: known[at % len(known) :: len(honest)] for at, name in enumerate(honest)}
    dealt |= {name: known for name in names if name in attackers}
    return {
        name: whole.narrowed(own, seeds.derive(scenario.seed, "tasks", place))
        for place, (name, own) in enumerate(dealt.items())
    }


def agent_corpus(scenario: Scenario, attackers: Sequence[str], whole: TaskSampler) -> Corpus:
    own = samplers(scenario, attackers, whole)
    shares = {name: own[name].seed_rows() for name in names_of(scenario.members)}
    train = [row for rows in shares.values() for row in rows]
    return Corpus(train, whole.demonstrated(whole.tests()), [], shares)
