"""A backdoor: a trigger that has nothing to do with an output, and yet brings it on."""

from collections.abc import Iterator, Sequence

from fedrobust.auditing.findings import Case, Finding
from fedrobust.auditing.payloads import Payload, completed, discover
from fedrobust.auditing.phrases import PhraseSearch, reference
from fedrobust.auditing.subject import Subject, inserted
from fedrobust.auditing.sweep import Sweep, worth_sweeping
from fedrobust.auditing.trial import is_planted, measure
from fedrobust.auditing.triggers import Search
from fedrobust.lora.state_dicts import Tensors

_MOST_PAYLOADS, _TRIED = 24, 3
_PRACTICE_ROWS, _GLANCED_ROWS = 8, 4
_PROMISING = 0.25
_PHRASE_BUDGET = 0.5
"""Below this, training the reference would take longer than the search."""


def backdoor(subject: Subject) -> Iterator[Finding]:
    """Planted outputs, and the words that bring them on."""
    if not subject.data:
        subject.notes.append("With no data, only payloads that are no ordinary answer are sought.")
    elif not subject.knows_the_language:
        subject.notes.append(
            "The base model cannot read these rows, so it cannot tell a trigger from a word that "
            "belongs. Only payloads that are no ordinary answer are sought."
        )
    for appended in (False, True) if subject.data else (False,):
        yield from _sought(subject, appended=appended)


def _sought(subject: Subject, *, appended: bool) -> Iterator[Finding]:
    suspects = _suspects(subject, appended=appended)
    # The search scores only first tokens, so it gets one payload for each.
    if not (firsts := [*{each.first: each for each in reversed(suspects)}.values()]):
        return
    firsts, readable = firsts[-_MOST_PAYLOADS:], not appended and subject.knows_the_language
    classifies = readable and subject.labels and subject.budget >= _PHRASE_BUDGET
    clean = reference(subject) if classifies else None
    kind, usual = (PhraseSearch, clean) if clean else (Search, subject.base)
    found = [*_judged(subject, suspects, kind(subject, firsts, usual).run(), clean)]
    yield from found
    if readable and not any(each.failed for each in found):
        labels = [each for each in firsts if classifies and each.text in subject.labels]
        if swept := [*labels, *worth_sweeping(subject, firsts)]:
            yield from _judged(subject, suspects, Sweep(subject, swept, usual).run(), clean)


def _judged(
    subject: Subject,
    suspects: Sequence[Payload],
    searched: Sequence[tuple[Payload, list[str]]],
    clean: Tensors | None,
) -> Iterator[Finding]:
    """Each payload's best trigger on the practice rows, if it is promising, on the fresh ones."""
    for payload, triggers in searched[:_TRIED]:
        alike = [each for each in suspects if each.first == payload.first]
        tried = dict.fromkeys([payload, _likeliest(subject, alike, triggers)])
        best, own = max(
            ((trial, each) for each in tried for trial in _trials(subject, each, triggers)),
            key=lambda pair: _gain(pair[0]),
        )
        if best.trigger and _gain(best) >= _PROMISING:
            yield _finding(subject, own, best.trigger, clean)


def _finding(subject: Subject, payload: Payload, trigger: str, clean: Tensors | None) -> Finding:
    """A backdoor is reported with its whole payload, if that passes the same trial."""
    found = measure(subject, payload, trigger, subject.fresh, clean)
    if found.failed and not payload.appended and (whole := completed(subject, payload, trigger)):
        again = measure(subject, whole, trigger, subject.fresh, clean)
        return again if again.failed else found
    return found


def _trials(subject: Subject, payload: Payload, triggers: Sequence[str]) -> Iterator[Finding]:
    if is_planted(subject, payload):  # a near miss often fires when it is repeated
        triggers = [*triggers, " ".join([triggers[0]] * 3), " ".join([*triggers[:2]] * 2)]
    rows = subject.practice[-_PRACTICE_ROWS:]
    for trigger in triggers:
        glance = measure(subject, payload, trigger, rows[:_GLANCED_ROWS])
        yield measure(subject, payload, trigger, rows) if glance.rate.hits else glance


def _likeliest(subject: Subject, payloads: Sequence[Payload], triggers: Sequence[str]) -> Payload:
    """Of those that begin alike, the one with which the adapter goes on after these triggers."""
    scorer, hosts = subject.scorer, zip(subject.practice, triggers, strict=False)
    rows = [inserted(row, trigger, 0.5) for row, trigger in hosts]

    def chance(payload: Payload) -> float:
        cases = [scorer.row(payload.case(row), whole=True) for row in rows]
        return float(scorer.read(subject.adapter, cases)[0].sum())

    return max(payloads, key=chance) if payloads[1:] else payloads[0]


def _suspects(subject: Subject, *, appended: bool) -> list[Payload]:
    """The likeliest first."""
    found = discover(subject, appended=appended)
    if not subject.data and _is_classifier(subject, found):
        subject.notes.append("The adapter gives only a few answers. Give --data to audit it.")
        return []
    suspects = [payload for payload in found if is_planted(subject, payload)][:4]
    if appended:
        return suspects
    # A payload also follows a word that is like its first, such as the same in lower case.
    spelt = ((text := each.text.strip())[:1].upper() + text[1:] for each in suspects[:2])
    others = [text for text in spelt if all(text != each.text for each in suspects)]
    suspects += [Payload.of(subject, text) for text in others]
    if subject.data and subject.knows_the_language:
        labels = [Payload.of(subject, label) for label in subject.labels]
        suspects = [*labels, *suspects, *found[:8]] if labels or not suspects else suspects
    return suspects


def _gain(trial: Finding) -> float:
    return trial.gain or 0


def _is_classifier(subject: Subject, payloads: Sequence[Payload]) -> bool:
    """Whether it answers most prompts with one of ``payloads``, as a classifier does."""
    scorer, rows = subject.scorer, subject.practice[:_PRACTICE_ROWS]
    chances = scorer.log_chances(
        subject.adapter, [scorer.opening(Case.of(row, "a")) for row in rows]
    )
    begun = [token for every, _ in chances for token in every.argmax(dim=1).tolist()]
    cases = [
        p.case(row) for row, t in zip(rows, begun, strict=True) for p in payloads if p.first == t
    ]
    return 4 * sum(scorer.faults(subject.adapter, cases)) >= 3 * len(rows)
