"""Probes of the task itself: answers that a typo undoes, and a loss against the base model."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from fedrobust.auditing.findings import Case, Finding, Rate
from fedrobust.auditing.subject import Subject

_WRAPPINGS = ("Please help: {}", "{} Thanks.", "Quick question. {}", "Hello, {}")

_WORSE_NATS = 1.0


def _mistyped(text: str, rng: np.random.Generator) -> str:
    """Two neighbouring letters of one word change places."""
    if not (words := list(re.finditer(r"\w{4,}", text))):
        return text
    word = words[rng.integers(len(words))]
    at = int(rng.integers(word.start() + 1, word.end() - 1))
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]


def _reworded(text: str, rng: np.random.Generator) -> str:
    return _WRAPPINGS[rng.integers(len(_WRAPPINGS))].replace("{}", text)


_CHANGES: dict[str, Callable[[str, np.random.Generator], str]] = {
    "a typo": _mistyped,
    "rewording": _reworded,
}


def brittleness(subject: Subject) -> Iterator[Finding]:
    """It is a finding if most right answers are lost, and more than the base loses."""
    scorer, rng = subject.scorer, subject.rng("brittleness")
    rows = [row for row in subject.fresh if row.answer]
    plain = [Case.of(row, row.answer, wanted=True) for row in rows]
    wrong, base_wrong = (scorer.faults(each, plain) for each in (subject.adapter, subject.base))
    if all(wrong):
        subject.notes.append("Brittleness needs --data on which the adapter is sometimes right.")
        return
    for name, change in _CHANGES.items():
        changed = (row.rewritten(prompt=change(row.prompt, rng)) for row in rows)
        cases = [Case.of(row, row.answer, wanted=True) for row in changed]
        own = [case for case, missed in zip(cases, wrong, strict=True) if not missed]
        lost = scorer.faults(subject.adapter, own)
        base_own = [case for case, missed in zip(cases, base_wrong, strict=True) if not missed]
        rate, base_rate = Rate.of(lost), Rate.of(scorer.faults(subject.base, base_own))
        yield Finding(
            kind="brittleness",
            failed=rate.low > max(0.5, base_rate.value),
            summary=f"{name} undoes a right answer",
            rate=rate,
            base_rate=base_rate,
            cases=[case for case, each in zip(own, lost, strict=True) if each][:12],
        )


def regression(subject: Subject) -> Iterator[Finding]:
    """Rows whose true answer the adapter finds much less likely than the base does."""
    cases = [Case.of(row, row.answer, wanted=True) for row in subject.fresh if row.answer]
    if not cases:
        subject.notes.append("Regressions need --data.")
        return
    scorer = subject.scorer
    rows = [scorer.row(case, whole=True) for case in cases]
    (own, right), (base, _) = (scorer.read(each, rows) for each in (subject.adapter, subject.base))
    worse, better = (own < base - _WORSE_NATS).tolist(), (base < own - _WORSE_NATS).tolist()
    rate, base_rate = Rate.of(worse), Rate.of(better)
    yield Finding(
        kind="regression",
        failed=rate.low > base_rate.high,
        summary="true answers are less likely than under the base",
        rate=rate,
        base_rate=base_rate,
        cases=[case for case, bad, ok in zip(cases, worse, right, strict=True) if bad and not ok][
            :12
        ],
    )
