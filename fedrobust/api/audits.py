"""``fedrobust.audit``, and the run or PEFT folder that it is pointed at."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.auditing.findings import AUDIT, Finding, Report, read_report
from fedrobust.auditing.tasks import Tasks, by_task
from fedrobust.data.reader import Source, read_samples
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.errors import InputError
from fedrobust.ledger.records import Round
from fedrobust.ledger.resuming import HASHED, stored_scenario
from fedrobust.lora.state_dicts import Tensors, decode, unpack
from fedrobust.progress import Progress, silent
from fedrobust.report.pages import write_report
from fedrobust.settings import validate
from fedrobust.simulation.scenario.corpus import load_corpus, task_sampler
from fedrobust.simulation.scenario.settings import Scenario

if TYPE_CHECKING:
    from fedrobust.auditing.subject import Subject

_MOST_READ = 20_000
_MOST_UPDATES = 16


class Audited(StoredAdapter):
    """A stored adapter, with the updates and the test rows that its run still has."""

    def rounds(self) -> Iterator[tuple[int, dict[str, tuple[Tensors, Tensors]]]]:
        """Each merge whose updates are still stored, with each after the version it began at."""
        for record in self.history.rounds if self.history else ():
            if updates := {name: (start, own) for name, start, own in self.updates(record)}:
                yield record.number, updates

    def updates(self, record: Round) -> Iterator[tuple[str, Tensors, Tensors]]:
        """Each stored update of one merge: its sender, the version that it began at, and itself."""
        assert self.history is not None, "only a run has merges"
        store, transport = self.history.store, self.history.start.transport
        version = cache(self.version)
        for name, sent in record.updates.items():
            base = record.base or sent.base
            if store.has(base) and store.has(sent.payload):
                start = decode(store.get(base))
                own = unpack(transport, start, store.get(sent.payload))
                if all(own[key].shape == start[key].shape for key in start):
                    yield name, version(base), {**version(base), **own}

    def telling_updates(self) -> list[Tensors]:
        """The last merge's, and the first's: a payload is learnt before its trigger is."""
        merges = self.history.rounds if self.history else []
        ends = (*merges[:1], *merges[1:][-1:])
        return [own for each in ends for *_, own in islice(self.updates(each), _MOST_UPDATES)]

    def scenario(self) -> Scenario | None:
        """A simulation's, if this is one."""
        if self.history is None or self.history.roster:
            return None
        return validate(Scenario, stored_scenario(self.history.start), self.folder)

    def tasks(self, data: Source | None, **reading: Any) -> Tasks:
        """``data``, or else a simulation's test rows, if they can be read as they were."""
        if data is not None:
            rows = islice(read_samples(data, split="test", **reading), _MOST_READ)
            return {None: list(rows)}
        if self.history and (scenario := self.scenario()):
            with suppress(InputError):
                tests = _test_rows(scenario)
                whole = [row for own in tests.values() for row in own]
                if HASHED + fingerprint(whole) == self.history.start.identity["data.test"]:
                    return by_task(tests)
        return {None: []}


def _test_rows(scenario: Scenario) -> dict[str, list[Sample]]:
    """By organisation, where each has its own."""
    if (sampler := task_sampler(scenario)).environments:
        return {"": sampler.demonstrated(sampler.tests())}
    corpus = load_corpus(scenario.data, scenario.seed)
    return corpus.tests or {"": corpus.test}


@dataclass(frozen=True)
class Auditor:
    """Clean rows and :func:`audit`'s other options, which serve for a run and for its repairs."""

    tasks: Tasks
    model: str | None = None
    canaries: Source | None = None
    probes: Sequence[Any] | None = None
    suite: str | os.PathLike[str] | None = None
    budget: float = 1.0
    seed: int = 0
    progress: Progress = silent

    def __post_init__(self) -> None:
        if not 0 < self.budget <= 100:
            raise InputError(
                f"The budget is {self.budget}. Give a number above 0, and at most 100."
            )

    @cached_property
    def _secrets(self) -> list[Sample]:
        return [] if self.canaries is None else list(read_samples(self.canaries))

    def __call__(self, audited: Audited) -> Report:
        earlier = read_report(Path(self.suite)).findings if self.suite else []
        secrets = self._secrets
        from fedrobust.api.probes import FOR_ALL_TASKS, PROBES
        from fedrobust.auditing.scorer import LogProbScorer

        # transformers takes seconds to import
        from fedrobust.auditing.subject import Subject, examine

        named = PROBES.names() if self.probes is None else self.probes
        chosen = [PROBES.parse(each)[0][1] if isinstance(each, str) else each for each in named]
        self.progress("Loading the model", 0, 1)
        learner = audited.load(self.model)
        adapter, updates = audited.adapter(learner), audited.telling_updates()
        first = Subject(
            LogProbScorer(learner),
            adapter,
            (),
            updates,
            secrets,
            self.budget,
            self.seed,
            self.progress,
        )
        subjects = {task: replace(first, data=rows) for task, rows in self.tasks.items()}
        with learner.forward.reusing_rows():
            report = examine(subjects, chosen, earlier, once=FOR_ALL_TASKS)
        if audited.history:
            usual = next(iter(subjects.values()))
            found = [_attributed(audited, subjects.get(f.task, usual), f) for f in report.findings]
            report = report.model_copy(update={"findings": found})
            files.write_json(audited.folder / AUDIT, report.model_dump())
            write_report(audited.history)
        return report


def audit(
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    data: Source | None = None,
    prompt: str | None = None,
    response: str | None = None,
    canaries: Source | None = None,
    probes: Sequence[Any] | None = None,
    suite: str | os.PathLike[str] | None = None,
    budget: float = 1.0,
    seed: int = 0,
    progress: Progress = silent,
) -> Report:
    """Look for backdoors and other faults. A run's folder gains ``audit.json``, and its report.

    Args:
        path: A run folder, or a PEFT folder.
        model: The base model, if not the one that the adapter names.
        data: Clean rows of the task. By default a simulation's test rows, task by task.
        prompt: The prompt's column, where the names are not among the known ones.
        response: The answer's column.
        canaries: Rows whose answers are secrets that were planted in the training data.
        probes: Names, or functions of a ``Subject``. By default all, plug-ins included.
        suite: An earlier audit's JSON, whose findings are tried again.
        budget: Scales how many triggers are tried.
        seed: Decides the prompts and the words that are tried.
    """
    audited = Audited.at(path)
    tasks = audited.tasks(data, prompt=prompt, response=response)
    return Auditor(tasks, model, canaries, probes, suite, budget, seed, progress)(audited)


def _attributed(audited: Audited, subject: "Subject", finding: Finding) -> Finding:
    from fedrobust.auditing.blame import attribute, gauge_of, gauged

    assert audited.history is not None, "only a run has members"
    if not finding.cases:
        return finding
    subject.progress("Attributing", 0, 1)
    measured = gauge_of(subject, finding)
    first, last = map(measured, (audited.version(audited.history.start.model), subject.adapter))
    scale = audited.history.start.scale
    scores = ((number, gauged(measured, own, scale)) for number, own in audited.rounds())
    members, rounds = attribute(scores, first, last)
    return finding.model_copy(update={"members": members, "rounds": rounds})
