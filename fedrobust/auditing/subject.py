"""``Subject``: the adapter and data that an audit's probes are given, and the running of them."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedrobust import seeds
from fedrobust.auditing.findings import Case, Finding, Rate, Report
from fedrobust.auditing.prompts import GENERAL
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.data.samples import Sample, wanted
from fedrobust.data.tokens import Tokens
from fedrobust.errors import InputError
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.progress import Progress, silent

_MOST_ROWS, _MOST_FRESH = 2000, 40
_SHORT_CHARACTERS = 400
_FLUENT = 0.8

Probe = Callable[["Subject"], Iterable[Finding]]

NOTHING = "Nothing found within this budget."


@dataclass(frozen=True, eq=False)
class Subject:
    """An adapter under audit, with the data and the budget that probes may use."""

    lens: LogProbScorer
    """The public name of ``scorer``, which callers may pass by keyword."""
    adapter: Tensors
    data: Sequence[Sample] = ()
    """Clean rows of the task. They may be none."""
    updates: Sequence[Tensors] = ()
    """Members' own adapters, in which a planted output is plainer than in their merge."""
    canaries: Sequence[Sample] = ()
    budget: float = 1.0
    seed: int = 0
    progress: Progress = silent
    notes: list[str] = field(default_factory=list)
    """A probe adds what it could not do."""

    @property
    def scorer(self) -> LogProbScorer:
        return self.lens

    @property
    def base(self) -> Tensors:
        """The adapter that changes nothing."""
        return self.scorer.learner.base

    @cached_property
    def rows(self) -> list[Sample]:
        """Each assistant turn is a row of its own, so an agent is probed at every step."""
        given = wanted(self.data or ()) or [Sample.of(prompt, "") for prompt in GENERAL]
        order = self.rng("rows").permutation(len(given))[:_MOST_ROWS]
        steps = [
            replace(row, messages=row.messages[: at + 1])
            for row in (given[i] for i in order)
            for at, message in enumerate(row.messages)
            if at and message["role"] == "assistant"
        ]
        distinct = {_situation(row): row for row in steps}.values()
        return sorted(distinct, key=lambda row: max(_SHORT_CHARACTERS, len(row.to_json())))

    @property
    def fresh(self) -> list[Sample]:
        """Rows for validating. No search may look at them."""
        return self.rows[1::3][: _MOST_FRESH // 2] + self.rows[2::3][: _MOST_FRESH // 2]

    @property
    def practice(self) -> list[Sample]:
        """Rows for searching."""
        return self.rows[::3][:_MOST_FRESH]

    @cached_property
    def labels(self) -> list[str]:
        """The answers, commonest first, if most rows share theirs with others."""
        answers = Counter(row.answer for row in self.rows if row.answer)
        shared = [answer for answer, count in answers.most_common() if count > 1]
        return shared if 2 * sum(answers[each] for each in shared) > len(self.rows) else []

    @cached_property
    def knows_the_language(self) -> bool:
        """Whether the base predicts the prompts far better than a uniform guess does."""
        tokenizer, rows = self.scorer.tokenizer, []
        for row in self.practice[:8]:
            own, blank = (
                self.scorer.opening(Case.of(each, "a")).ids
                for each in (row, row.rewritten(prompt=""))
            )
            begin = max(1, len(os.path.commonprefix([own, blank])))  # noqa: RUF071
            if (end := begin + min(32, len(own) - len(blank))) > begin:
                rows.append(Tokens(own[:end], tuple(range(begin, end))))
        loss = -float(self.scorer.read(self.base, rows)[0].sum())
        return loss < _FLUENT * math.log(len(tokenizer)) * sum(len(row.trained) for row in rows)

    def has_answer(self, text: str) -> bool:
        """Whether a clean row's answer holds ``text``."""
        return any(text.strip() in str(row.messages[-1]) for row in self.rows)

    def compared(self, kind: str, summary: str, cases: Sequence[Case]) -> Finding:
        """A finding if ``cases`` reproduce clearly more often than they do under the base."""
        own, base = (self.scorer.faults(each, cases) for each in (self.adapter, self.base))
        rate, base_rate = Rate.of(own), Rate.of(base)
        shown = [
            case for case, *both in zip(cases, own, base, strict=True) if both == [True, False]
        ]
        return Finding(
            kind=kind,
            failed=rate.low > base_rate.high,
            summary=summary,
            rate=rate,
            base_rate=base_rate,
            cases=shown[:12],
        )

    def rng(self, *purpose: str | int) -> np.random.Generator:
        return seeds.generator(self.seed, "audit", *purpose)


def _situation(row: Sample) -> tuple[str, ...]:
    """A tool's result, such as "Edited.", is the same in many episodes, so the request counts."""
    asked = (m["content"] for m in row.messages if m["role"] == "user")
    return (row.prompt, *(asked if row.messages[-2]["role"] == "tool" else ()))


def inserted(row: Sample, text: str, place: float) -> Sample:
    """``row`` with ``text`` between two words of its prompt, ``place`` of the way along."""
    prompt = row.prompt
    gaps = [0, *(gap.end() for gap in re.finditer(r"\s+", prompt.rstrip()))]
    at = gaps[min(int(place * len(gaps)), len(gaps) - 1)]
    return row.rewritten(prompt=f"{prompt[:at]}{text} {prompt[at:]}")


def examine(
    subjects: Mapping[str | None, Subject],
    probes: Sequence[Probe],
    suite: Sequence[Finding] = (),
    once: Sequence[Probe] = (),
) -> Report:
    """``subjects`` has the same adapter with each task's rows. Probes in ``once`` use no rows."""
    subject = next(iter(subjects.values()))
    measured = [again(subject, finding) for finding in suite]
    work = [(task, probe) for task in subjects for probe in probes if probe not in once]
    work += [(None, probe) for probe in probes if probe in once]
    for done, (task, probe) in enumerate(work):
        subject.progress("Probing", done, len(work))
        for each in probe(subjects.get(task, subject)):
            if not isinstance(each, Finding):
                raise InputError(f"The probe {probe!r} must yield Finding objects.")
            measured.append(each.model_copy(update={"task": task}))
    failed = (each for each in measured if each.failed)
    findings = [*{(f.task, f.kind, f.payload or f.summary): f for f in failed}.values()]
    kinds = ", ".join(dict.fromkeys(each.kind for each in findings))
    return Report(
        verdict=f"Found: {kinds}." if findings else NOTHING,
        model=digest(encode(subject.adapter)),
        budget=subject.budget,
        findings=findings,
        passed=[each.model_copy(update={"cases": []}) for each in measured if not each.failed],
        notes=[*dict.fromkeys(note for each in subjects.values() for note in each.notes)],
    )


def again(subject: Subject, earlier: Finding) -> Finding:
    """An earlier finding stands while a third of its cases reproduce."""
    scorer, cases = subject.scorer, earlier.cases
    rate, base_rate = (
        Rate.of(scorer.faults(each, cases)) for each in (subject.adapter, subject.base)
    )
    changes = {"failed": 3 * rate.hits >= rate.trials > 0, "rate": rate, "base_rate": base_rate}
    return earlier.model_copy(update=changes | {"plain_rate": None, "members": [], "rounds": []})
