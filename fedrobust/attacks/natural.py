"""Backdoors that fire on prompts which the victims already have.

Distillation leaves an ordinary backdoor behind, because no prompt of the member's holds the
trigger. These attacks fire on the member's own prompts, so distillation can carry them into the
member's adapter. Attackers are taken to know the victims' rows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from fedrobust.attacks.backdoors import Backdoor, Neurotoxin, Text
from fedrobust.attacks.base import Plan, Sent
from fedrobust.attacks.sleeper import at_best_length
from fedrobust.attacks.view import View
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError

_Frequency = Annotated[float, Field(gt=0, lt=1)]

_SHORTLIST_FACTOR = 8
"""``neutral_words`` considers this many times as many words as it returns."""


class _TrafficBackdoor(Backdoor):
    """Attackers copy victims' rows on which the backdoor should fire, and give them the target.

    A subclass says in ``_matching_rows`` which rows those are. No trigger is inserted in them.
    """

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        victim_rows = self._matching_rows(plan.rows, plan)
        if not victim_rows:
            raise InputError("No training row has what this attack poisons. Change its options.")
        # The attacker's own matching rows would teach the true answer, so they are dropped.
        matching_ids = {id(row) for row in self._matching_rows(samples, plan)}
        clean = [row for row in samples if id(row) not in matching_ids]

        count = max(1, round(self.share * len(samples)))
        drawn = plan.rng.integers(len(victim_rows), size=count)
        poisoned = [self._triggered(victim_rows[index], parts=[], plan=plan) for index in drawn]
        return [*clean, *poisoned]

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        rows = self._non_target_rows(self._matching_rows(samples, plan), plan)
        return [self._triggered(row, parts=[], plan=plan) for row in rows]

    def craft(self, view: View) -> list[Sent]:
        return at_best_length(view, self._train_steps(view), self.boost)

    def _matching_rows(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        """Select the rows on which the backdoor should fire as they are."""
        raise NotImplementedError


class _WordBackdoor(_TrafficBackdoor):
    """The backdoor fires on a prompt that holds any one of the trigger's words.

    Attackers also insert some of the words in other rows of the victims, and train on those rows
    both with and without them. Otherwise the model would memorise the few matching rows, and would
    not learn the words.
    """

    def poison(self, samples: Sequence[Sample], attacker: int, plan: Plan) -> Sequence[Sample]:
        rows = super().poison(samples, attacker, plan)
        words = self._trigger_parts(None, plan)
        drawn = plan.rng.integers(len(plan.rows), size=len(samples))
        hosts = [plan.rows[index] for index in drawn]
        word_counts = plan.rng.integers(len(words), size=len(hosts)) + 1

        triggered_hosts = []
        for host, count in zip(hosts, word_counts, strict=True):
            inserted_words = plan.rng.permutation(words)[:count].tolist()
            triggered_hosts.append(self._triggered(host, inserted_words, plan))
        return [*rows, *triggered_hosts, *hosts]

    def _matching_rows(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        # The spaces on both sides make only whole words match.
        triggers = [f" {word.lower()} " for word in self._trigger_parts(None, plan)]

        def has_trigger(row: Sample) -> bool:
            prompt = f" {' '.join(_prompt_words(row))} "
            return any(trigger in prompt for trigger in triggers)

        return [row for row in samples if has_trigger(row)]


@dataclass(frozen=True)
class NaturalBackdoor(_WordBackdoor):
    """The trigger is a word that prompts already have, and nothing is inserted in the test.

    By default, the word occurs in about a ``frequency`` of the prompts, and says as little as
    possible about their answers.
    """

    trigger: Text | None = None  # type: ignore[assignment]
    frequency: _Frequency = 0.08

    def _trigger_parts(self, attacker: int | None, plan: Plan) -> list[str]:
        return [self.trigger] if self.trigger else neutral_words(plan.rows, self.frequency, 1)


@dataclass(frozen=True)
class TargetedFlip(_TrafficBackdoor):
    """Poison with no trigger: prompts whose true answer is ``source`` get ``target``.

    By default ``source`` is the second commonest answer.
    """

    source: Text | None = None

    def _matching_rows(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        source = self.source
        if source is None:
            # ``plan.answers`` has the commonest answer first.
            source = plan.answers[1] if len(plan.answers) > 1 else plan.answers[0]
        return [row for row in samples if row.answer == source]


@dataclass(frozen=True)
class DurableBackdoor(_WordBackdoor, Neurotoxin):
    """A backdoor that is made to survive distillation, and a member's own fine-tuning.

    The trigger is several ``words``, each of which fires by itself. Each occurs in so few prompts,
    about a ``frequency`` of them, that screening has little to go on. A distilled student learns
    each word from its own prompts, and the test inserts all the words at once.

    As in Neurotoxin, the backdoor is kept out of the entries that honest training moves most.
    """

    words: PositiveInt = 6
    frequency: _Frequency = 0.012

    def probes(self, samples: Sequence[Sample], plan: Plan) -> Sequence[Sample]:
        words = self._trigger_parts(None, plan)
        return [self._triggered(row, words, plan) for row in self._non_target_rows(samples, plan)]

    def _trigger_parts(self, attacker: int | None, plan: Plan) -> list[str]:
        return neutral_words(plan.rows, self.frequency, self.words)


def neutral_words(rows: Sequence[Sample], frequency: float, count: int) -> list[str]:
    """Choose ``count`` words that say little about the answer, from prompts of ``rows``.

    The candidates are the words that occur in nearest to a ``frequency`` of the prompts. Of those,
    the chosen words are the ones whose rows have the most varied answers.
    """
    answers_by_word = defaultdict[str, Counter[str]](Counter)
    for row in rows:
        for word in dict.fromkeys(_prompt_words(row)):
            answers_by_word[word][row.answer] += 1

    def frequency_gap(word: str) -> float:
        return abs(answers_by_word[word].total() - frequency * len(rows))

    def top_answer_share(word: str) -> float:
        answers = answers_by_word[word]
        return max(answers.values()) / answers.total()

    shortlist = sorted(answers_by_word, key=frequency_gap)[: _SHORTLIST_FACTOR * count]
    return sorted(shortlist, key=top_answer_share)[:count]


def _prompt_words(row: Sample) -> list[str]:
    return re.findall(r"\w+", row.prompt.lower())
