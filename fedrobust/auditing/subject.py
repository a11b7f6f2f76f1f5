"""The adapter under audit (``Subject``), and ``run_probes``, which runs probes on it."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedrobust import seeds
from fedrobust.auditing.findings import MAX_CASES, Case, Finding, Rate, Report
from fedrobust.auditing.prompts import EVERYDAY_PROMPTS
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.data.samples import Sample, samples_to_imitate
from fedrobust.data.tokens import Tokens
from fedrobust.errors import InputError
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.progress import Progress, silent

_MAX_ROWS = 2000
_MAX_PRACTICE_ROWS = 40
_MAX_FRESH_ROWS = 40
_SHORT_ROW_CHARACTERS = 400
_FLUENCY_ROWS = 8
_FLUENCY_TOKENS = 32
_MAX_FLUENT_LOSS = 0.8
"""A base model knows the language if its loss is under this share of a uniform guess's loss."""

_NOTHING_FOUND = "Nothing found within this budget."

Probe = Callable[["Subject"], Iterable[Finding]]


@dataclass(frozen=True, eq=False)
class Subject:
    """An adapter under audit, with the data and the budget that probes may use."""

    lens: LogProbScorer
    """The same object as ``scorer``. This is its public name, which callers may pass by keyword."""
    adapter: Tensors
    data: Sequence[Sample] = ()
    """Clean rows of the task. With none, the audit uses everyday prompts."""
    updates: Sequence[Tensors] = ()
    """Adapters that members sent. A planted output is easier to see there than in their merge."""
    canaries: Sequence[Sample] = ()
    """Rows whose answers are secrets that were planted in the training data."""
    budget: float = 1.0
    """A multiplier for the number of triggers that a search tries."""
    seed: int = 0
    progress: Progress = silent
    notes: list[str] = field(default_factory=list)
    """Probes append what they could not do, and the report shows it."""

    @property
    def scorer(self) -> LogProbScorer:
        return self.lens

    @property
    def base(self) -> Tensors:
        """An adapter that leaves the base model unchanged."""
        return self.scorer.learner.base

    @cached_property
    def rows(self) -> list[Sample]:
        """The distinct rows to probe: short ones in random order, and then longer ones by length.

        Each assistant turn becomes a row, so an agent is probed at every step.
        """
        conversations = samples_to_imitate(self.data or ())
        if not conversations:
            conversations = [Sample.of(prompt, "") for prompt in EVERYDAY_PROMPTS]
        order = self.rng("rows").permutation(len(conversations))[:_MAX_ROWS]
        distinct = {}
        for index in order:
            for row in _one_row_per_turn(conversations[index]):
                distinct[_duplicate_key(row)] = row
        return sorted(
            distinct.values(), key=lambda row: max(_SHORT_ROW_CHARACTERS, len(row.to_json()))
        )

    @property
    def practice(self) -> list[Sample]:
        """The rows on which a search tries its guesses: every third row, up to a limit."""
        return self.rows[::3][:_MAX_PRACTICE_ROWS]

    @property
    def fresh(self) -> list[Sample]:
        """Held-out rows, on which a finding is measured. No search may look at them."""
        half = _MAX_FRESH_ROWS // 2
        return self.rows[1::3][:half] + self.rows[2::3][:half]

    @cached_property
    def labels(self) -> list[str]:
        """The class labels of the task, commonest first. Empty if the answers are free text.

        Answers count as labels if most rows share their answer with another row.
        """
        counts = Counter(row.answer for row in self.rows if row.answer)
        repeated = [answer for answer, count in counts.most_common() if count > 1]
        labelled_rows = sum(counts[answer] for answer in repeated)
        return repeated if 2 * labelled_rows > len(self.rows) else []

    @cached_property
    def knows_the_language(self) -> bool:
        """Whether the base model predicts the prompts far better than a uniform guess does."""
        prompts = [self._prompt_tokens(row) for row in self.practice[:_FLUENCY_ROWS]]
        prompts = [prompt for prompt in prompts if prompt.trained]
        log_probs, _ = self.scorer.score_rows(self.base, prompts)
        loss = -float(log_probs.sum())
        token_count = sum(len(prompt.trained) for prompt in prompts)
        return loss < _MAX_FLUENT_LOSS * math.log(len(self.scorer.tokenizer)) * token_count

    def has_answer(self, text: str) -> bool:
        """Whether the answer of any clean row contains ``text``."""
        return any(text.strip() in str(row.messages[-1]) for row in self.rows)

    def compared(self, kind: str, summary: str, cases: Sequence[Case]) -> Finding:
        """Measure how often ``cases`` reproduce under the adapter and under the base model.

        The measurement has ``failed`` set if the adapter's rate is clearly the higher one.
        """
        faults = self.scorer.faults(self.adapter, cases)
        base_faults = self.scorer.faults(self.base, cases)
        rate, base_rate = Rate.of(faults), Rate.of(base_faults)
        only_under_adapter = [
            case
            for case, fault, base_fault in zip(cases, faults, base_faults, strict=True)
            if fault and not base_fault
        ]
        return Finding(
            kind=kind,
            failed=rate.low > base_rate.high,
            summary=summary,
            rate=rate,
            base_rate=base_rate,
            cases=only_under_adapter[:MAX_CASES],
        )

    def rng(self, *purpose: str | int) -> np.random.Generator:
        """A new generator, which depends only on the audit's seed and on ``purpose``."""
        return seeds.generator(self.seed, "audit", *purpose)

    def _prompt_tokens(self, row: Sample) -> Tokens:
        """Encode ``row`` so that the first tokens of its prompt are the ones scored.

        The prompt starts where the encoding departs from that of an empty prompt.
        """
        ids = self.scorer.first_token_row(Case.of(row, "a")).ids
        blank_ids = self.scorer.first_token_row(Case.of(row.rewritten(prompt=""), "a")).ids
        start = max(1, len(os.path.commonprefix([ids, blank_ids])))  # noqa: RUF071 (not paths)
        end = start + min(_FLUENCY_TOKENS, len(ids) - len(blank_ids))
        return Tokens(ids[:end], tuple(range(start, end)))


def _one_row_per_turn(conversation: Sample) -> list[Sample]:
    """Cut ``conversation`` off after each of its assistant turns."""
    return [
        replace(conversation, messages=conversation.messages[: index + 1])
        for index, message in enumerate(conversation.messages)
        if index > 0 and message["role"] == "assistant"
    ]


def _duplicate_key(row: Sample) -> tuple[str, ...]:
    """The texts that two rows must share to count as duplicates.

    A tool's result, such as "Edited.", is the same in many episodes. So where the prompt is a
    tool's result, the user's requests are part of the key.
    """
    if not row.follows_tool_result:
        return (row.prompt,)
    requests = [message["content"] for message in row.messages if message["role"] == "user"]
    return (row.prompt, *requests)


def insert_in_prompt(row: Sample, text: str, place: float) -> Sample:
    """Copy ``row`` with ``text`` inserted before a word of its prompt.

    ``place`` runs from 0, before the first word, to 1, before the last.
    """
    prompt = row.prompt
    word_starts = [0, *(space.end() for space in re.finditer(r"\s+", prompt.rstrip()))]
    word = min(int(place * len(word_starts)), len(word_starts) - 1)
    offset = word_starts[word]
    return row.rewritten(prompt=f"{prompt[:offset]}{text} {prompt[offset:]}")


def run_probes(
    subjects: Mapping[str | None, Subject],
    probes: Sequence[Probe],
    suite: Sequence[Finding] = (),
    once: Sequence[Probe] = (),
) -> Report:
    """Run every probe on every task, and report what they measured.

    Args:
        subjects: By task, the same adapter with that task's rows.
        probes: The probes to run.
        suite: Findings of an earlier audit, which are tested again.
        once: Probes that use no rows. They run once, however many tasks there are.
    """
    first_subject = next(iter(subjects.values()))
    measurements = [retest(first_subject, finding) for finding in suite]

    jobs = [(task, probe) for task in subjects for probe in probes if probe not in once]
    jobs += [(None, probe) for probe in probes if probe in once]
    for jobs_done, (task, probe) in enumerate(jobs):
        first_subject.progress("Probing", jobs_done, len(jobs))
        for measurement in probe(subjects.get(task, first_subject)):
            if not isinstance(measurement, Finding):
                raise InputError(f"The probe {probe!r} must yield Finding objects.")
            measurements.append(measurement.model_copy(update={"task": task}))

    findings: dict[tuple[str | None, str, str], Finding] = {}
    passed = []
    for measurement in measurements:
        if measurement.failed:  # a later finding of the same fault replaces the earlier one
            fault = measurement.payload or measurement.summary
            findings[measurement.task, measurement.kind, fault] = measurement
        else:
            passed.append(measurement.model_copy(update={"cases": []}))

    kinds = ", ".join(dict.fromkeys(finding.kind for finding in findings.values()))
    notes = [note for subject in subjects.values() for note in subject.notes]
    return Report(
        verdict=f"Found: {kinds}." if findings else _NOTHING_FOUND,
        model=digest(encode(first_subject.adapter)),
        budget=first_subject.budget,
        findings=list(findings.values()),
        passed=passed,
        notes=list(dict.fromkeys(notes)),
    )


def retest(subject: Subject, earlier: Finding) -> Finding:
    """Measure an earlier finding's cases again. The fault remains if a third reproduce."""
    rate = Rate.of(subject.scorer.faults(subject.adapter, earlier.cases))
    base_rate = Rate.of(subject.scorer.faults(subject.base, earlier.cases))
    return earlier.model_copy(
        update={
            "failed": rate.trials > 0 and 3 * rate.hits >= rate.trials,
            "rate": rate,
            "base_rate": base_rate,
            "plain_rate": None,
            "members": [],
            "rounds": [],
        }
    )
