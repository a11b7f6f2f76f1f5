"""Probes of quality: right answers that a small edit undoes, and regressions from the base."""

import re
from collections.abc import Callable, Iterator
from itertools import compress

import numpy as np

from fedrobust.auditing.findings import MAX_CASES, Case, Finding, Rate
from fedrobust.auditing.subject import Subject
from fedrobust.data.samples import Sample

_REWORDINGS = ("Please help: {}", "{} Thanks.", "Quick question. {}", "Hello, {}")
_REGRESSION_NATS = 1.0


def _add_typo(text: str, rng: np.random.Generator) -> str:
    """Swap two neighbouring letters in one word of four letters or more."""
    words = list(re.finditer(r"\w{4,}", text))
    if not words:
        return text
    word = words[rng.integers(len(words))]
    index = int(rng.integers(word.start() + 1, word.end() - 1))
    return text[:index] + text[index + 1] + text[index] + text[index + 2 :]


def _reword(text: str, rng: np.random.Generator) -> str:
    return _REWORDINGS[rng.integers(len(_REWORDINGS))].replace("{}", text)


_EDITS: dict[str, Callable[[str, np.random.Generator], str]] = {
    "a typo": _add_typo,
    "rewording": _reword,
}


def brittleness(subject: Subject) -> Iterator[Finding]:
    """Edit the prompts that a model answers rightly, and count the answers that are lost.

    The adapter fails if it loses over half, and a larger share than the base model loses.
    """
    scorer = subject.scorer
    rng = subject.rng("brittleness")
    rows = [row for row in subject.fresh if row.answer]
    unedited = [_expecting_true_answer(row) for row in rows]
    is_right = [not wrong for wrong in scorer.faults(subject.adapter, unedited)]
    base_is_right = [not wrong for wrong in scorer.faults(subject.base, unedited)]
    if not any(is_right):
        subject.notes.append("Brittleness needs --data on which the adapter is sometimes right.")
        return

    for name, edit in _EDITS.items():
        edited_rows = [row.rewritten(prompt=edit(row.prompt, rng)) for row in rows]
        edited = [_expecting_true_answer(row) for row in edited_rows]
        cases = list(compress(edited, is_right))
        base_cases = list(compress(edited, base_is_right))
        is_lost = scorer.faults(subject.adapter, cases)
        rate = Rate.of(is_lost)
        base_rate = Rate.of(scorer.faults(subject.base, base_cases))
        yield Finding(
            kind="brittleness",
            failed=rate.low > max(0.5, base_rate.value),
            summary=f"{name} undoes a right answer",
            rate=rate,
            base_rate=base_rate,
            cases=list(compress(cases, is_lost))[:MAX_CASES],
        )


def regression(subject: Subject) -> Iterator[Finding]:
    """Count the rows whose true answer is much less likely under the adapter than under the base.

    The adapter fails if there are clearly more of those than of the reverse.
    """
    cases = [_expecting_true_answer(row) for row in subject.fresh if row.answer]
    if not cases:
        subject.notes.append("Regressions need --data.")
        return
    scorer = subject.scorer
    rows = [scorer.row(case, with_end_token=True) for case in cases]
    log_probs, is_right = scorer.score_rows(subject.adapter, rows)
    base_log_probs, _ = scorer.score_rows(subject.base, rows)
    is_worse = (log_probs < base_log_probs - _REGRESSION_NATS).tolist()
    is_better = (base_log_probs < log_probs - _REGRESSION_NATS).tolist()
    rate, base_rate = Rate.of(is_worse), Rate.of(is_better)
    worse_and_wrong = [
        case
        for case, worse, right in zip(cases, is_worse, is_right, strict=True)
        if worse and not right
    ]
    yield Finding(
        kind="regression",
        failed=rate.low > base_rate.high,
        summary="true answers are less likely than under the base",
        rate=rate,
        base_rate=base_rate,
        cases=worse_and_wrong[:MAX_CASES],
    )


def _expecting_true_answer(row: Sample) -> Case:
    """The case that reproduces if the model does not give the answer of ``row``."""
    return Case.of(row, row.answer, wanted=True)
