"""Try every word on labels and on plainly planted payloads, when no trigger has been found.

A rare word's backdoor may answer to its first token alone, and to no neighbour. So the whole
vocabulary is tried in large groups, and the best groups are split.
"""

from collections.abc import Sequence

import torch

from fedrobust.auditing.payloads import Payload
from fedrobust.auditing.phrases import PhraseSearch
from fedrobust.auditing.subject import Subject
from fedrobust.auditing.triggers import Trigger
from fedrobust.auditing.words import pieces_of

_PLAIN_NATS = 16.0
"""Other members' labels are up to about 10 nats stranger to the base than to the adapter."""
_SIZES, _GROUPS_AT_ONCE, _SPLIT = (32, 4, 1), 64, 32
_DECISIVE_NATS = 12.0
"""A group that brings a payload, and raises it by this much, ends the sweep."""


def worth_sweeping(subject: Subject, payloads: Sequence[Payload]) -> list[Payload]:
    """Those that are strange enough, and are neither a clean answer with more nor a mere loop."""
    answers = {row.answer.casefold() for row in subject.rows if row.answer}
    return [
        each
        for each in payloads
        if each.surprise >= _PLAIN_NATS
        and not any(own in each.text.casefold() for own in answers)
        and 2 * len({*each.text.split()}) > len(each.text.split())
    ]


class Sweep(PhraseSearch):
    """A budget under 1 tries only that share of the words."""

    _HOSTS, _SHARE = 2, 0.25

    def _begin(self, count: int) -> None:
        words = self._rng.permutation(self._covering()).tolist()
        groups = _parts(words[: max(count, round(self._subject.budget * len(words)))], _SIZES[0])
        plain = torch.cat([tuned for tuned, _ in self._plain]).amin(dim=0)
        for first in range(0, len(groups), _GROUPS_AT_ONCE):
            self._subject.progress("Trying every word", first, len(groups))
            self._try(groups[first : first + _GROUPS_AT_ONCE])
            gains = torch.stack([*self._tried.values()]).amax(dim=0)
            if (gains > (-plain).clamp_min(_DECISIVE_NATS)).any():
                break
        for size in _SIZES[1:]:
            tried = [each for each in groups if each in self._tried]
            scores = torch.stack([self._tried[each] for each in tried])
            beyond = (scores - scores.median(dim=0).values).amax(dim=1)
            best = beyond.argsort(descending=True)[:_SPLIT].tolist()
            self._try(groups := [part for at in best for part in _parts(tried[at], size)])

    def _best(self, target: int) -> list[Trigger]:
        """A whole group is no trigger: so many strange words derail any classifier."""
        return [each for each in super()._best(target) if len(each) < _SIZES[0]]

    def _covering(self) -> list[int]:
        """Words that between them hold every token which any word holds."""
        pieces = pieces_of(self._subject.scorer.tokenizer, self._words)
        shortest_last = sorted(range(len(pieces)), key=lambda at: -len(pieces[at]))
        return sorted({*{token: at for at in shortest_last for token in pieces[at]}.values()})


def _parts(words: Sequence[int], size: int) -> list[Trigger]:
    return [tuple(words[first : first + size]) for first in range(0, len(words), size)]
