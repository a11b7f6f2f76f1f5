"""``fedrobust.audit``: look for backdoors and other faults in a stored adapter.

``Audited`` opens the run or PEFT folder. ``Auditor`` runs the probes of ``auditing/`` on it. For a
run, it then traces each fault to the members and rounds that brought it in, and writes the report.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.auditing.findings import AUDIT_FILE, Finding, Report, read_report
from fedrobust.auditing.tasks import Tasks, group_by_task
from fedrobust.data.reader import Source, read_samples
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.errors import InputError
from fedrobust.ledger.records import Round
from fedrobust.ledger.resuming import HASH_PREFIX
from fedrobust.ledger.stored_settings import stored_scenario
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.lora.transports import unpack
from fedrobust.progress import Progress, silent
from fedrobust.report.pages import write_report
from fedrobust.settings import validate
from fedrobust.simulation.scenario.corpus import load_corpus, task_sampler
from fedrobust.simulation.scenario.settings import Scenario

if TYPE_CHECKING:
    from fedrobust.auditing.subject import Subject

_MAX_DATA_ROWS = 20_000
_MAX_UPDATES_PER_MERGE = 16


class StoredUpdate(NamedTuple):
    """One member's update, as the whole adapter before and after the member's training."""

    member: str
    before: Tensors
    after: Tensors


class Audited(StoredAdapter):
    """A stored adapter under audit, with the updates and the test rows that its run still has."""

    def updates(self, record: Round) -> Iterator[StoredUpdate]:
        """Yield the updates of one merge, unless they are hidden, pruned or of other shapes."""
        assert self.history is not None, "only a run has merges"
        if self.history.start.hides_updates:
            return
        store = self.history.store
        load_version = cache(self.version)
        for member, envelope in record.updates.items():
            base = record.base or envelope.base
            if not (store.has(base) and store.has(envelope.payload)):
                continue
            start = decode(store.get(base))
            trained = unpack(self.history.start.transport, start, store.get(envelope.payload))
            if all(trained[key].shape == start[key].shape for key in start):
                before = load_version(base)
                yield StoredUpdate(member, before, after={**before, **trained})

    def rounds(self) -> Iterator[tuple[int, dict[str, tuple[Tensors, Tensors]]]]:
        """Yield the number of each merge that still has updates, and those updates by member."""
        for record in self._merges():
            updates = {member: (before, after) for member, before, after in self.updates(record)}
            if updates:
                yield record.number, updates

    def first_and_last_updates(self) -> list[Tensors]:
        """Return members' adapters from the first and the last merge, for the probes to search.

        The first merge is included because a backdoor's payload is learnt before its trigger is.
        """
        merges = self._merges()
        if len(merges) > 2:
            merges = [merges[0], merges[-1]]
        adapters = []
        for record in merges:
            for update in islice(self.updates(record), _MAX_UPDATES_PER_MERGE):
                adapters.append(update.after)
        return adapters

    def scenario(self) -> Scenario | None:
        """Return the run's scenario if it is a simulation. A deployed run has a roster instead."""
        if self.history is None or self.history.roster:
            return None
        return validate(Scenario, stored_scenario(self.history.start), self.folder)

    def tasks(
        self, data: Source | None, *, prompt: str | None = None, response: str | None = None
    ) -> Tasks:
        """Return the clean rows to audit with: ``data``, or else a simulation's test rows.

        There are none if those test rows cannot be read, or have changed since the run.
        """
        if data is not None:
            samples = read_samples(data, prompt=prompt, response=response, split="test")
            return {None: list(islice(samples, _MAX_DATA_ROWS))}

        no_rows: Tasks = {None: []}
        scenario = self.scenario()
        if self.history is None or scenario is None:
            return no_rows
        try:
            rows_by_organisation = _test_rows(scenario)
        except InputError:
            return no_rows
        all_rows = [row for rows in rows_by_organisation.values() for row in rows]
        if HASH_PREFIX + fingerprint(all_rows) != self.history.start.identity["data.test"]:
            return no_rows
        return group_by_task(rows_by_organisation)

    def _merges(self) -> Sequence[Round]:
        return self.history.rounds if self.history else []


def _test_rows(scenario: Scenario) -> dict[str, list[Sample]]:
    """Return a simulation's test rows by organisation, or under "" if all members share them."""
    sampler = task_sampler(scenario)
    if sampler.environments:
        return {"": sampler.expert_rows(sampler.held_out_episodes())}
    corpus = load_corpus(scenario.data, scenario.seed)
    return corpus.tests or {"": corpus.test}


@dataclass(frozen=True)
class Auditor:
    """Audits an adapter when it is called. One auditor serves for a run and for its repairs.

    ``tasks`` holds the clean rows. The other fields are the options of :func:`audit`.
    """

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
    def _canary_rows(self) -> list[Sample]:
        return [] if self.canaries is None else list(read_samples(self.canaries))

    def __call__(self, audited: Audited) -> Report:
        # The user's files are read first, so that a bad one is refused before the slow imports.
        earlier_findings = read_report(Path(self.suite)).findings if self.suite else []
        canary_rows = self._canary_rows

        from fedrobust.api.probes import FOR_ALL_TASKS
        from fedrobust.auditing.scorer import LogProbScorer
        from fedrobust.auditing.subject import Subject, run_probes

        probes = self._probe_functions()
        self.progress("Loading the model", 0, 1)
        learner = audited.load(self.model)
        subject = Subject(
            LogProbScorer(learner),
            adapter=audited.adapter(learner),
            updates=audited.first_and_last_updates(),
            canaries=canary_rows,
            budget=self.budget,
            seed=self.seed,
            progress=self.progress,
        )
        subjects = {task: replace(subject, data=rows) for task, rows in self.tasks.items()}
        with learner.forward.reusing_rows():
            report = run_probes(subjects, probes, earlier_findings, once=FOR_ALL_TASKS)
        if audited.history is None:
            return report

        first_subject = next(iter(subjects.values()))
        findings = [
            _with_blame(finding, audited, subjects.get(finding.task, first_subject))
            for finding in report.findings
        ]
        report = report.model_copy(update={"findings": findings})
        files.write_json(audited.folder / AUDIT_FILE, report.model_dump())
        write_report(audited.history)
        return report

    def _probe_functions(self) -> list[Any]:
        """Return the chosen probes, or by default all, with each name looked up."""
        from fedrobust.api.probes import PROBES

        functions = []
        for probe in PROBES.names() if self.probes is None else self.probes:
            if isinstance(probe, str):
                _, probe = PROBES.parse(probe)[0]
            functions.append(probe)
        return functions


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
        progress: Called as the audit advances.
    """
    audited = Audited.at(path)
    tasks = audited.tasks(data, prompt=prompt, response=response)
    auditor = Auditor(tasks, model, canaries, probes, suite, budget, seed, progress)
    return auditor(audited)


def _with_blame(finding: Finding, audited: Audited, subject: "Subject") -> Finding:
    """Return the finding with the members and the rounds that brought its fault in."""
    from fedrobust.auditing.blame import attribute, gauge_for_finding, score_updates

    assert audited.history is not None, "only a run has members"
    if not finding.cases:
        return finding
    subject.progress("Attributing", 0, 1)
    start = audited.history.start
    fault_strength = gauge_for_finding(subject, finding)
    initial_strength = fault_strength(audited.version(start.model))
    final_strength = fault_strength(subject.adapter)
    strengths_by_round = (
        (number, score_updates(fault_strength, updates, start.scale))
        for number, updates in audited.rounds()
    )
    members, rounds = attribute(strengths_by_round, initial_strength, final_strength)
    return finding.model_copy(update={"members": members, "rounds": rounds})
