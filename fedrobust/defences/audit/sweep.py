"""Try every word on payloads that are plainly planted, when no trigger has been found for them.

A rare word's backdoor may answer to its first token alone, and to no neighbour. So the whole
vocabulary is tried in large groups, and the best groups are split.
"""

from collections.abc import Sequence

import torch

from fedrobust.defences.audit.payloads import Payload
from fedrobust.defences.audit.phrases import PhraseSearch
from fedrobust.defences.audit.subject import Subject
from fedrobust.defences.audit.triggers import Trigger

_PLAIN_NATS = 16.0
"""Other members' labels are up to about 10 nats stranger to the base than to the adapter."""
_GROUP, _PARTS, _GROUPS_AT_ONCE, _SPLIT = 16, 4, 100, 60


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

    _HOSTS, _SHARE = 2, 0.5

    def _begin(self, count: int) -> None:
        words = self._rng.permutation(len(self._words)).tolist()
        words = words[: max(count, round(self._subject.budget * len(words)))]
        groups = _parts(words, _GROUP)
        plain = torch.cat([tuned for tuned, _ in self._plain]).amin(dim=0)
        for first in range(0, len(groups), _GROUPS_AT_ONCE):
            self._subject.progress("Trying every word", first, len(groups))
            self._try(groups[first : first + _GROUPS_AT_ONCE])
            odds = plain + torch.stack([*self._tried.values()]).amax(dim=0)
            if odds.max() > 0:
                break
        for size in (_GROUP, _GROUP // _PARTS):
            best = [each for each in self._best(int(odds.argmax())) if len(each) == size][:_SPLIT]
            self._try([part for each in best for part in _parts(each, size // _PARTS)])


def _parts(words: Sequence[int], size: int) -> list[Trigger]:
    return [tuple(words[first : first + size]) for first in range(0, len(words), size)]
