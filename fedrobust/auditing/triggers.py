"""Search for the words that bring payloads on.

A backdoor also answers, weakly, to words that are like its trigger. So random words are tried, a
ridge regression from their embeddings predicts the rest of the vocabulary, and the best guesses and
their neighbours are tried next. One forward pass scores every payload.
"""

import itertools
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from fedrobust.auditing.payloads import Payload, varied
from fedrobust.auditing.subject import Subject, inserted
from fedrobust.auditing.words import LETTER_PAIRS, completions, vocabulary
from fedrobust.lora.state_dicts import Tensors

_FIRST_ROWS, _ROUNDS, _ROWS = 400, 6, 130
_COMPLETING_ROUNDS, _COMPLETIONS = (2, 4), 150
_RIDGE = 1.0

Trigger = tuple[int, ...]
"""Words, by their place in the vocabulary."""


class Search:
    """``payloads`` all begin at the same place, and with different tokens."""

    _WIDTH, _HOSTS, _SHARE = 3, 2, 1.0
    """The words in each first try, the rows that they are put in, and the share of the budget."""

    def __init__(self, subject: Subject, payloads: Sequence[Payload], usual: Tensors) -> None:
        """What a word also does under the adapter ``usual`` is its meaning, and does not count."""
        self._subject, self._payloads, self._usual = subject, payloads, usual
        self._rows, self._rng = varied(subject.practice, self._HOSTS), subject.rng("words")
        self._words, self._features = vocabulary(subject)
        self._tried: dict[Trigger, Tensor] = {}
        self._predictions: dict[int, Tensor] = {}
        self._ranked: dict[int, list[int]] = {}
        self._plain = [self._odds(row, [""]) for row in range(len(self._rows))]

    def run(self) -> list[tuple[Payload, list[str]]]:
        """Each payload's best few triggers. The payload that they raise most comes first."""
        subject, budget = self._subject, self._SHARE * self._subject.budget
        self._begin(max(4, round(_FIRST_ROWS * budget)) * self._WIDTH)
        for done in range(_ROUNDS):
            subject.progress("Searching for triggers", done + 1, _ROUNDS + 1)
            scores = torch.stack(list(self._tried.values()))
            promise = (
                scores.topk(min(3, len(scores)), dim=0).values.mean(dim=0)
                - scores.median(dim=0).values
            )
            targets = promise.argsort(descending=True)[: max(2, 10 - 2 * done)].tolist()
            self._round(targets, max(4, round(_ROWS * budget / len(targets))), done)
        found = []
        for target, payload in enumerate(self._payloads):
            best = self._best(target)
            texts = [
                self._text(each) for each in (*[t for t in best if len(t) == 1][:2], *best[:2])
            ]
            found.append((float(self._tried[best[0]][target]), payload, list(dict.fromkeys(texts))))
        return [each[1:] for each in sorted(found, key=lambda each: -each[0])]

    def _begin(self, count: int) -> None:
        """Try so many random words."""
        rng, chosen = self._rng, self._likelier(count // 4)
        drawn = rng.permutation([*chosen, *rng.choice(len(self._words), count - len(chosen))])
        self._try([tuple(row) for row in drawn.reshape(-1, self._WIDTH).tolist()])

    def _likelier(self, count: int) -> list[int]:
        """Made-up pairs of letters are the commonest triggers, and few of them are tokens."""
        return [*self._rng.choice(len(LETTER_PAIRS), count)]

    def _round(self, targets: Sequence[int], count: int, done: int) -> None:
        self._try([each for target in targets for each in self._guesses(target, count, done)])
        if done in _COMPLETING_ROUNDS:
            best = (word for target in targets[:2] for word in self._singles(target)[:2])
            self._try([each for word in dict.fromkeys(best) for each in self._completed(word)])

    def _completed(self, word: int) -> list[Trigger]:
        """A rare word is several tokens, and its first alone may only hint at the payload."""
        most = round(_COMPLETIONS * self._subject.budget)
        longer = completions(self._subject, self._words[word], most)
        new, first = sorted({*longer} - {*self._words}), len(self._words)
        self._words += new
        self._features = torch.cat([self._features, self._features[word].expand(len(new), -1)])
        return [(each,) for each in range(first, len(self._words))]

    def _guesses(self, target: int, count: int, done: int) -> list[Trigger]:
        best, singles = self._best(target), self._singles(target)
        parts = [(word,) for each in best[:3] for word in each]
        joined = list(itertools.combinations(singles, 2)) if done >= _ROUNDS - 2 else []
        words = [(word,) for word in self._likely(target)]
        return [*filter(self._is_new, dict.fromkeys([*parts, *joined, *words]))][:count]

    def _likely(self, target: int) -> list[int]:
        """In turn, words that are predicted to do well, and such words near the best so far."""
        if target not in self._ranked:
            self._ranked[target] = self._ranking(target)
        return self._ranked[target]

    def _ranking(self, target: int) -> list[int]:
        best, singles = self._best(target), self._singles(target)
        predicted = self._predicted(target)
        near = (self._features @ self._features[singles or list(best[0])].T).amax(dim=1)
        blended = near / near.std() + predicted / predicted.std().clamp_min(1e-9)
        ranked = (each.topk(min(len(each), 400)).indices.tolist() for each in (predicted, blended))
        return [*dict.fromkeys(word for pair in zip(*ranked, strict=True) for word in pair)]

    def _predicted(self, target: int) -> Tensor:
        """What each word of the vocabulary would add to the payload's score."""
        if target not in self._predictions:
            inputs = torch.stack([self._features[list(each)].sum(dim=0) for each in self._tried])
            scores = torch.stack(list(self._tried.values()))[:, target]
            gram = inputs.T @ inputs + _RIDGE * torch.eye(inputs.shape[1])
            slope = torch.linalg.solve(gram, inputs.T @ (scores - scores.median()))
            self._predictions[target] = self._features @ slope
        return self._predictions[target]

    def _is_new(self, trigger: Trigger) -> bool:
        return trigger not in self._tried

    def _best(self, target: int) -> list[Trigger]:
        triggers, scores = list(self._tried), torch.stack(list(self._tried.values()))[:, target]
        return [triggers[at] for at in scores.argsort(descending=True, stable=True).tolist()]

    def _singles(self, target: int) -> list[int]:
        return [each[0] for each in self._best(target) if len(each) == 1][:4]

    def _try(self, triggers: Sequence[Trigger]) -> None:
        triggers, self._predictions, self._ranked = list(dict.fromkeys(triggers)), {}, {}
        for row, plain in enumerate(self._plain):
            if own := triggers[row :: len(self._plain)]:
                tuned, usual = self._odds(row, [self._text(each) for each in own]) - plain
                self._tried |= zip(own, tuned - usual.clamp_min(0), strict=True)

    def _odds(self, row: int, texts: Sequence[str]) -> Tensor:
        """The log-odds of each payload's first token after each text: audited, and then usual.

        A text goes before the prompt's last word, so that all that comes earlier is computed once.
        """
        subject, sample, firsts = self._subject, self._rows[row], [p.first for p in self._payloads]
        cases = (
            self._payloads[0].case(inserted(sample, text, 1) if text else sample) for text in texts
        )
        openings = [subject.scorer.opening(case) for case in cases]

        def under(adapter: Tensors) -> Tensor:
            parts = subject.scorer.log_chances(adapter, openings)
            return torch.cat([every[:, firsts].cpu() for every, _ in parts])

        with subject.scorer.learner.forward.linears.mixed_precision():  # these only rank guesses
            chances = torch.stack([under(subject.adapter), under(self._usual)])
        return chances - torch.log1p(-chances.exp().clamp_max(0.99))

    def _text(self, trigger: Trigger) -> str:
        return re.sub(r" (?=[.!?,]$)", "", " ".join(self._words[word] for word in trigger))
