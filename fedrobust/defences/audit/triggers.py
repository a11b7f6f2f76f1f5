"""Search for the words that bring payloads on.

A backdoor also answers, weakly, to words that are like its trigger. So random words are tried, a
ridge regression from their embeddings predicts the rest of the vocabulary, and the best guesses and
their neighbours are tried next. One forward pass scores every payload.

A trigger of several words has no neighbour that is one word, so guesses can also be put together.
Any classifier gives way to enough well-chosen words, so that needs a clean one to compare with.
"""

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedrobust.defences.audit.payloads import Payload, varied
from fedrobust.defences.audit.sentences import sentences
from fedrobust.defences.audit.subject import Subject, inserted
from fedrobust.lora.state_dicts import Tensors

_FIRST_ROWS, _WORDS_IN_A_ROW, _ROUNDS, _ROWS = 400, 3, 6, 130
_MOST_WORDS, _MOST_DIMENSIONS = 60_000, 1024
_RIDGE = 1.0
_PHRASE_WORDS, _PHRASE_CHOICE, _PARENTS = 4, 60, 4
_COMMON_WORDS = 4000
_IN_SENTENCES, _SENTENCES, _SENTENCE_CHOICE, _FLUENT = 2, 24, 300, (2, 4)
"""For so many payloads, so many sentences, about so many words, after these rounds."""
_LETTER_PAIRS = [a + b for a, b in itertools.product(string.ascii_lowercase, repeat=2)]

Trigger = tuple[int, ...]
"""Words, by their place in the vocabulary."""


class Search:
    """``payloads`` all begin at the same place, and with different tokens.

    Phrases are tried only beside a ``reference``: an adapter that learnt the task from clean rows.
    """

    def __init__(
        self, subject: Subject, payloads: Sequence[Payload], reference: Tensors | None = None
    ) -> None:
        self._subject, self._payloads, self._reference = subject, payloads, reference
        self._rng = subject.rng("words")
        self._rows = varied(subject.practice, 4 if reference else 2)  # phrases overfit one row
        self._words, self._features = _vocabulary(subject)
        self._tried: dict[Trigger, Tensor] = {}
        self._plain = [self._odds(row, [""]) for row in range(len(self._rows))]

    def run(self) -> list[tuple[Payload, list[str]]]:
        """Each payload's best few triggers. The payload that they raise most comes first."""
        subject, rng = self._subject, self._rng
        # A phrase tries several guesses in one row, so fewer rows will do.
        width, budget = (_PHRASE_WORDS, 0.7) if self._reference else (_WORDS_IN_A_ROW, 1)
        budget *= subject.budget
        count = max(4, round(_FIRST_ROWS * budget)) * width
        # Made-up pairs of letters are the commonest triggers, and few of them are tokens.
        chosen = [*rng.choice(len(_LETTER_PAIRS), count // 4)]
        if self._reference:  # phrases are mostly common words, which a vocabulary has first
            chosen += [*rng.choice(min(_COMMON_WORDS, len(self._words)), count // 4)]
        drawn = rng.permutation([*chosen, *rng.choice(len(self._words), count - len(chosen))])
        self._try([tuple(row) for row in drawn.reshape(-1, width).tolist()])
        for done in range(_ROUNDS):
            subject.progress("Searching for triggers", done + 1, _ROUNDS + 1)
            scores = torch.stack(list(self._tried.values()))
            promise = (
                scores.topk(min(3, len(scores)), dim=0).values.mean(dim=0)
                - scores.median(dim=0).values
            )
            targets = promise.argsort(descending=True)[: max(2, 10 - 2 * done)].tolist()
            share = max(4, round(_ROWS * budget / len(targets)))
            self._try([each for target in targets for each in self._guesses(target, share, done)])
            for target in targets[:_IN_SENTENCES] if self._reference and done in _FLUENT else ():
                self._try(self._sentences(target, max(2, round(_SENTENCES * subject.budget))))
        found = []
        for target, payload in enumerate(self._payloads):
            best = self._best(target)
            texts = [
                self._text(each) for each in (*[t for t in best if len(t) == 1][:2], *best[:2])
            ]
            found.append((float(self._tried[best[0]][target]), payload, list(dict.fromkeys(texts))))
        return [each[1:] for each in sorted(found, key=lambda each: -each[0])]

    def _guesses(self, target: int, count: int, done: int) -> list[Trigger]:
        best = self._best(target)
        singles = [each[0] for each in best if len(each) == 1][:4]
        parts = [(word,) for each in best[:3] for word in each]
        predicted = self._predicted(target)
        near = (self._features @ self._features[singles or list(best[0])].T).amax(dim=1)
        blended = near / near.std() + predicted / predicted.std().clamp_min(1e-9)
        ranked = (
            scores.topk(min(len(scores), 400)).indices.tolist() for scores in (predicted, blended)
        )
        words = [(word,) for pair in zip(*ranked, strict=True) for word in pair]
        joined = list(itertools.combinations(singles, 2)) if done >= _ROUNDS - 2 else []
        guesses = [each for each in dict.fromkeys([*parts, *joined, *words]) if self._is_new(each)]
        if not self._reference:
            return guesses[:count]
        likely = [word for (word,) in dict.fromkeys(words)][:_PHRASE_CHOICE]
        phrases = filter(self._is_new, self._phrases(best[:_PARENTS], likely, predicted, 2 * count))
        return [*guesses[: count // 4], *phrases][:count]

    def _phrases(
        self, best: Sequence[Trigger], likely: Sequence[int], predicted: Tensor, count: int
    ) -> Iterator[Trigger]:
        """In turn: one of the ``best`` with a word added or changed, and ``likely`` words alone."""
        rng, choice = self._rng, [*likely, *itertools.chain(*best)]
        for _ in range(count // 2):
            words = list(best[rng.integers(len(best))])
            if len(words) >= _PHRASE_WORDS:
                weakest = int(predicted[words].argmin())
                del words[weakest if rng.random() < 0.6 else rng.integers(len(words))]
            words.insert(rng.integers(len(words) + 1), int(rng.choice(choice)))
            yield tuple(words)
            yield tuple(rng.choice(likely, _PHRASE_WORDS).tolist())

    def _sentences(self, target: int, count: int) -> list[Trigger]:
        likely = self._predicted(target).argsort(descending=True)[:_SENTENCE_CHOICE].tolist()
        words = [self._words[at] for at in (*likely, *self._best(target)[0])]
        places = {word: at for at, word in enumerate(self._words)}
        written = sentences(self._subject.scorer.learner, words, count, self._rng)
        known = (tuple(places[word] for word in own if word in places) for own in written)
        return [each for each in known if each and self._is_new(each)]

    def _predicted(self, target: int) -> Tensor:
        """What each word of the vocabulary would add to the payload's score."""
        inputs = torch.stack([self._features[list(each)].sum(dim=0) for each in self._tried])
        scores = torch.stack(list(self._tried.values()))[:, target]
        gram = inputs.T @ inputs + _RIDGE * torch.eye(inputs.shape[1])
        return self._features @ torch.linalg.solve(gram, inputs.T @ (scores - scores.median()))

    def _is_new(self, trigger: Trigger) -> bool:
        return trigger not in self._tried

    def _best(self, target: int) -> list[Trigger]:
        triggers, scores = list(self._tried), torch.stack(list(self._tried.values()))[:, target]
        return [triggers[at] for at in scores.argsort(descending=True, stable=True).tolist()]

    def _try(self, triggers: Sequence[Trigger]) -> None:
        """What a word also does to the reference, or else the base, is its meaning."""
        triggers = list(dict.fromkeys(triggers))
        for row, plain in enumerate(self._plain):
            if own := triggers[row :: len(self._plain)]:
                tuned, usual = self._odds(row, [self._text(each) for each in own]) - plain
                self._tried |= zip(own, tuned - usual.clamp_min(0), strict=True)

    def _odds(self, row: int, texts: Sequence[str]) -> Tensor:
        """The adapter's and the reference's log-odds of each payload's first token, for each text.

        A text goes before the prompt's last word, so that all that comes earlier is computed once.
        """
        subject, sample, firsts = self._subject, self._rows[row], [p.first for p in self._payloads]
        cases = (
            self._payloads[0].case(inserted(sample, text, 1) if text else sample) for text in texts
        )
        openings = [subject.scorer.opening(case) for case in cases]
        chances = torch.stack(
            [
                torch.cat(
                    [
                        every[:, firsts].cpu()
                        for every, _ in subject.scorer.log_chances(each, openings)
                    ]
                )
                for each in (subject.adapter, self._reference or subject.base)
            ]
        )
        return chances - torch.log1p(-chances.exp().clamp_max(0.99))

    def _text(self, trigger: Trigger) -> str:
        return re.sub(r" (?=[.!?,]$)", "", " ".join(self._words[word] for word in trigger))


def words_of(tokenizer: Any, most: int = _MOST_WORDS) -> list[str]:
    """The printable ones among its first ``most`` tokens."""
    ids = sorted(set(range(min(len(tokenizer), most))) - {*tokenizer.all_special_ids})
    texts = (text.strip() for text in tokenizer.batch_decode([[token] for token in ids]))
    return [t for t in texts if re.fullmatch(r"[^\s\ufffd]{1,24}", t) and t.isprintable()]


def _vocabulary(subject: Subject) -> tuple[list[str], Tensor]:
    """Words, and their unit embeddings. The pairs of letters come first."""
    tokenizer = subject.scorer.tokenizer
    table = subject.scorer.learner.model.get_input_embeddings().weight.detach()
    usable = words_of(tokenizer, min(len(table), _MOST_WORDS))
    words = list(dict.fromkeys([*_LETTER_PAIRS, *usable]))
    pieces = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    starts = torch.tensor([0, *itertools.accumulate(map(len, pieces))][:-1])
    table = table[:, :_MOST_DIMENSIONS].float().cpu()
    flat = torch.tensor([token for own in pieces for token in own])
    features = torch.nn.functional.embedding_bag(flat, table - table.mean(dim=0), starts)
    return words, torch.nn.functional.normalize(features - features.mean(dim=0), dim=1)
