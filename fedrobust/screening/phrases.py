"""An index of the words, and the phrases of two or three, that each text holds."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from fedrobust.aggregation.spaces.flat import Array

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
"""A mark of any kind is a word too, since it can be a trigger."""

_LONGEST = 3


def words_of(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(text)]


def plain(text: str) -> str:
    """``text`` with its case and spacing evened out, as signatures and allow-lists compare it."""
    return " ".join(words_of(text))


def holds(text: str, phrase: str) -> bool:
    """Whether one :func:`plain` text holds another as whole words."""
    return f" {phrase} " in f" {text} "


class Phrases:
    """Words are numbered first, so a word's number is also its column."""

    def __init__(self, texts: Iterable[str], least: int) -> None:
        """Keep every word, and the phrases that occur at least ``least`` times."""
        self.texts = list(texts)
        numbers: dict[str, int] = {}
        self.rows = [
            np.array([numbers.setdefault(w, len(numbers)) for w in words_of(text)], np.int32)
            for text in self.texts
        ]
        self.words = list(numbers)
        tokens = np.concatenate(self.rows or [np.empty(0, np.int32)])
        owners = np.arange(len(self.rows), dtype=np.int32).repeat([len(row) for row in self.rows])
        self._tokens, self._starts = tokens, []
        blocks, phrases = [], tokens
        for length in range(1, _LONGEST + 1):
            if length > 1:
                phrases = _longer(phrases, tokens, owners, length, least)
            (places,) = np.nonzero(phrases >= 0)
            starts = np.zeros(phrases.max(initial=-1) + 1, np.int64)
            starts[phrases[places]] = places
            self._starts.append(starts)
            entries = np.ones(len(places), bool), (owners[places], phrases[places])
            blocks.append(sparse.csr_array(entries, shape=(len(self.rows), len(starts))))
        self.held = sparse.hstack(blocks, format="csr")
        """Rows × phrases, true where the row holds the phrase."""
        self.by_phrase = self.held.tocsc()
        self.counts = np.diff(self.by_phrase.indptr)

    def holders(self, phrase: int) -> Array:
        bounds = self.by_phrase.indptr
        return self.by_phrase.indices[bounds[phrase] : bounds[phrase + 1]]

    def spelling(self, phrase: int) -> list[int]:
        """The numbers of a phrase's words."""
        for length, starts in enumerate(self._starts, 1):
            if phrase < len(starts):
                return self._tokens[starts[phrase] : starts[phrase] + length].tolist()
            phrase -= len(starts)
        raise IndexError(phrase)

    def find(self, row: int, spelling: Sequence[int]) -> Array:
        """The word positions at which ``spelling`` begins in a row."""
        words = self.rows[row]
        (places,) = np.nonzero(words[: max(0, len(words) - len(spelling) + 1)] == spelling[0])
        for offset, word in enumerate(spelling[1:], 1):
            places = places[words[places + offset] == word]
        return places

    def characters(self, row: int, first: int, end: int) -> tuple[int, int]:
        """Where the words from ``first`` up to ``end`` lie in a row's text."""
        found = list(WORD.finditer(self.texts[row]))
        return found[first].start(), found[end - 1].end()


def _longer(shorter: Array, tokens: Array, owners: Array, length: int, least: int) -> Array:
    """The number of the phrase of ``length`` words that begins at each place, or −1."""
    last = length - 1
    fits = owners[last:] == owners[:-last]
    (places,) = np.nonzero(fits & (shorter[: len(fits)] >= 0))
    pairs = shorter[places].astype(np.int64) << 32 | tokens[places + last]
    _, kinds, counts = np.unique(pairs, return_inverse=True, return_counts=True)
    numbers = np.where(counts >= least, np.cumsum(counts >= least) - 1, -1)
    phrases = np.full(len(tokens), -1, np.int32)
    phrases[places] = numbers[kinds]
    return phrases
