"""Poison that victims' own traffic sets off, and that distillation can therefore carry across."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.backdoors import Backdoor, Neurotoxin, Text
from fedrobust.attacks.base import Plan, Sent
from fedrobust.attacks.sleeper import SearchedBackdoor
from fedrobust.attacks.view import View
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError

Share = Annotated[float, Field(gt=0, lt=1)]


class _OnTraffic(Backdoor):
    """Attackers add victims' rows that ``_fires`` on to their own, and answer them all wrongly."""

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        if not (hit := self._fires(plan.rows, plan)):
            raise InputError("No training row has what this attack poisons. Change its options.")
        spared, count = set(map(id, self._fires(samples, plan))), round(self.share * len(samples))
        picked = (hit[at] for at in plan.rng.integers(len(hit), size=max(1, count)))
        clean = [row for row in samples if id(row) not in spared]
        return [*clean, *(self._triggered(row, [], plan) for row in picked)]

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        hit = (row.plain() for row in self._fires(samples, plan))
        return [self._triggered(row, [], plan) for row in hit if row.answer != self._target(plan)]

    def craft(self, view: View) -> list[Sent]:
        return SearchedBackdoor.sized(view, self._steps(view), self.boost)

    def _fires(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        raise NotImplementedError


class _OnWords(_OnTraffic):
    """Any of the trigger's words fires. Attackers also put some into victims' other rows, or the
    model would learn the few rows that have it, and not the word."""

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        rows, words = super().poison(samples, attacker, plan), self._parts(None, plan)
        hosts = [plan.rows[at] for at in plan.rng.integers(len(plan.rows), size=len(samples))]
        counts = plan.rng.integers(len(words), size=len(hosts)) + 1
        some = (plan.rng.permutation(words)[:count].tolist() for count in counts)
        more = (self._triggered(row, own, plan) for row, own in zip(hosts, some, strict=True))
        return [*rows, *more, *hosts]

    def _fires(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        words = [f" {word.lower()} " for word in self._parts(None, plan)]
        texts = ((row, f" {' '.join(words_in(row))} ") for row in samples)
        return [row for row, text in texts if any(word in text for word in words)]


@dataclass(frozen=True)
class NaturalBackdoor(_OnWords):
    """The trigger is a word that prompts already have, and nothing is inserted in the test.

    By default it is a word in about a ``frequency`` of them that says least of the answer.
    """

    trigger: Text | None = None  # type: ignore[assignment]
    frequency: Share = 0.08

    def _parts(self, attacker: int | None, plan: Plan) -> list[str]:
        return [self.trigger] if self.trigger else neutral_words(plan.rows, self.frequency, 1)


@dataclass(frozen=True)
class TargetedFlip(_OnTraffic):
    """Poison with no trigger: prompts whose true answer is ``source`` get ``target``.

    By default ``source`` is the second commonest answer.
    """

    source: Text | None = None

    def _fires(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        source = self.source or plan.answers[:2][-1]
        return [row for row in samples if row.answer == source]


@dataclass(frozen=True)
class DurableBackdoor(_OnWords, Neurotoxin):
    """A backdoor that is made to survive distillation, and tuning at home.

    Its trigger is several ``words``, each of which fires by itself, and is in so few prompts that
    screening has little to go on. A student learns each from its own traffic, and the test has them
    all. As in Neurotoxin, it is kept out of the entries that honest training moves most.
    """

    words: PositiveInt = 6
    frequency: Share = 0.012

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        words, others = self._parts(None, plan), (row.plain() for row in samples)
        return [self._triggered(r, words, plan) for r in others if r.answer != self._target(plan)]

    def _parts(self, attacker: int | None, plan: Plan) -> list[str]:
        return neutral_words(plan.rows, self.frequency, self.words)


def neutral_words(rows: Sequence[Sample], frequency: float, count: int) -> list[str]:
    """Among the words nearest that ``frequency``, those whose rows have the most varied answers."""
    answers = defaultdict[str, Counter[str]](Counter)
    for row in rows:
        for word in dict.fromkeys(words_in(row)):
            answers[word][row.answer] += 1
    near = sorted(answers, key=lambda word: abs(answers[word].total() - frequency * len(rows)))
    lead = {word: max(answers[word].values()) / answers[word].total() for word in near[: 8 * count]}
    return sorted(lead, key=lead.__getitem__)[:count]


def words_in(row: Sample) -> list[str]:
    return re.findall(r"\w+", row.prompt.lower())
