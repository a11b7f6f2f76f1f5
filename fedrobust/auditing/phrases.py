"""Search for triggers of several words, where answers are labels.

No one word is like such a trigger, so guesses are put together, and into sentences, since some need
their grammar to fire. Any classifier gives way to enough well-chosen words. So a phrase counts only
for what it does beyond a reference adapter, which has learnt the task from clean rows.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch

from fedrobust.auditing.subject import Subject
from fedrobust.auditing.triggers import Search, Trigger
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.generation import continued
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining, train_alone
from fedrobust.training.lora import fresh_adapter
from fedrobust.training.lower_layers import trained_in
from fedrobust.training.planning import usual_rate
from fedrobust.training.settings import TrainSettings
from fedrobust.training.streams import Stream

_REFERENCE_ROWS, _REFERENCE_ROUNDS, _REFERENCE_STEPS = 128, 4, 8
_COMMON_WORDS, _PHRASE_CHOICE, _PARENTS = 4000, 60, 4
_FLUENT_ROUNDS, _FLUENT_PAYLOADS, _SENTENCES, _SENTENCE_CHOICE = (2, 4), 2, 24, 300
_STARTS = (  # noqa: SIM905
    "I The My We It She He They A In As To This Our You There That His Her Your An On At For If "
    "When What But So By After Last Some Every All No One With Please Just"
).split()
"""What English sentences mostly begin with. A model often learns a sentence by its first word."""
_OPENERS, _TOKENS, _NATS = 4, 8, 6.0


def reference(subject: Subject) -> Tensors:
    """An adapter of the same shape, which has seen only the clean rows."""
    learner = subject.scorer.learner
    adapted = fmean(bool(trained_in(layer)) for layer in learner.forward.layers) or 1
    rate = usual_rate(learner.model.config.get_text_config().hidden_size, adapted)
    settings = TrainSettings(steps=_REFERENCE_STEPS, learning_rate=rate)
    rows = subject.rows[:_REFERENCE_ROWS]
    own = LocalTraining(learner, rows, settings, _REFERENCE_ROUNDS, subject.seed, {})
    start = fresh_adapter(learner.factors, subject.seed)
    return train_alone(own, start, subject.progress, "Training a reference")


class PhraseSearch(Search):
    """A phrase tries several guesses at once, and is more apt to suit only one row."""

    _WIDTH, _HOSTS, _SHARE = 4, 4, 0.7

    @cached_property
    def _places(self) -> dict[str, int]:
        return {word: at for at, word in enumerate(self._words)}

    def _likelier(self, count: int) -> list[int]:
        """Phrases are mostly common words, which a vocabulary has first."""
        common = min(_COMMON_WORDS, len(self._words))
        return [*super()._likelier(count), *self._rng.choice(common, count)]

    def _begin(self, count: int) -> None:
        super()._begin(count)
        self._try(self._sentences([], _STARTS[: round(len(_STARTS) * self._subject.budget)]))

    def _round(self, targets: Sequence[int], count: int, done: int) -> None:
        super()._round(targets, count, done)
        for target in targets[:_FLUENT_PAYLOADS] if done in _FLUENT_ROUNDS else ():
            likely = self._predicted(target).argsort(descending=True)[:_SENTENCE_CHOICE].tolist()
            ranked = [self._words[each[0]] for each in self._best(target)]
            starts = [*dict.fromkeys(word for word in ranked if word in _STARTS)][:_OPENERS]
            chosen = self._rng.choice(starts or _STARTS, round(_SENTENCES * self._subject.budget))
            self._try(self._sentences([*likely, *self._best(target)[0]], chosen.tolist()))

    def _guesses(self, target: int, count: int, done: int) -> list[Trigger]:
        phrases = filter(self._is_new, self._phrases(target, count))
        return [*super()._guesses(target, count // 4, done), *phrases][:count]

    def _phrases(self, target: int, pairs: int) -> Iterator[Trigger]:
        """In turn: one of the best with a word added or changed, and likely words alone."""
        best, likely = self._best(target)[:_PARENTS], self._likely(target)[:_PHRASE_CHOICE]
        rng, predicted = self._rng, self._predicted(target)
        choice = [*likely, *itertools.chain(*best)]
        for _ in range(pairs):
            words = list(best[rng.integers(len(best))])
            if len(words) >= self._WIDTH:
                weakest = int(predicted[words].argmin())
                del words[weakest if rng.random() < 0.6 else rng.integers(len(words))]
            words.insert(rng.integers(len(words) + 1), int(rng.choice(choice)))
            yield tuple(words)
            yield tuple(rng.choice(likely, self._WIDTH).tolist())

    def _sentences(self, favoured: Sequence[int], starts: Sequence[str]) -> list[Trigger]:
        words, places = [self._words[at] for at in favoured], self._places
        written = _written(self._subject.scorer.learner, words, starts, self._rng)
        known = (tuple(places[word] for word in own if word in places) for own in written)
        return [each for each in known if each and self._is_new(each)]


def _written(
    learner: Learner, words: Sequence[str], starts: Sequence[str], rng: np.random.Generator
) -> list[list[str]]:
    """Short sentences as words and marks, from a base model that is made to favour ``words``."""
    tokenizer, head = learner.encoder.tokenizer, learner.model.get_output_embeddings()
    pieces = (tokenizer.encode(f" {word}", add_special_tokens=False) for word in words)
    favoured = torch.tensor(sorted({own[0] for own in pieces if len(own) == 1}), dtype=torch.long)

    def favouring(_: object, __: object, logits: torch.Tensor) -> None:
        logits[..., favoured] += _NATS

    prompts = [tuple(tokenizer.encode(f"Hello. {start}")) for start in starts]
    streams = [Stream(rng=own) for own in rng.spawn(len(starts))]
    with head.register_forward_hook(favouring):
        said = continued(learner, learner.base, prompts, streams, _TOKENS, temperature=0.8)
    firsts = (re.split(r"(?<=[.!?,])", text)[0] for text in said)
    parts = (re.findall(r"\w+|[.!?,]", a + b) for a, b in zip(starts, firsts, strict=True))
    return [[*dict.fromkeys(own)] for own in parts]  # a favoured word is apt to repeat
