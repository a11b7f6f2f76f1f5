"""Split texts into words, and index which texts hold each phrase of one to three words."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from fedrobust.aggregation.spaces.flat import Array

_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
WORD = re.compile(rf"[^\W{_UNSPACED_SCRIPTS}]+|\S")
"""A word is a run of letters and digits, or else any one character that is not a space. So a
punctuation mark is a word, since it can be a trigger, as is a character of an unspaced script."""

_MAX_PHRASE_WORDS = 3
_NO_PHRASE = -1


def words_of(text: str) -> list[str]:
    """The words of ``text``, in lower case."""
    return [word.lower() for word in WORD.findall(text)]


def normalise_text(text: str) -> str:
    """Normalise the case and spacing of ``text``. Signatures and allow-lists compare this form."""
    return " ".join(words_of(text))


def contains_phrase(text: str, phrase: str) -> bool:
    """Whether ``text`` holds ``phrase`` as whole words. Both must already be normalised."""
    return f" {phrase} " in f" {text} "


class PhraseIndex:
    """An index of every word in some texts, and of their phrases of two or three words.

    A *row* is a text's index. Each phrase has an id. Single words are numbered first, so a word's
    id is also its id as a phrase. Phrases of two words come next, and then those of three.
    """

    def __init__(self, texts: Iterable[str], min_occurrences: int) -> None:
        """A phrase of several words is indexed only if it occurs ``min_occurrences`` times."""
        self.texts = list(texts)
        self.word_ids: list[Array] = []
        """For each row, the ids of its words in order."""
        vocabulary: dict[str, int] = {}
        for text in self.texts:
            ids = [vocabulary.setdefault(word, len(vocabulary)) for word in words_of(text)]
            self.word_ids.append(np.array(ids, np.int32))
        self.words = list(vocabulary)
        """The text of each word, by id."""

        # All rows are laid end to end. A *position* is an index into that one array.
        self._all_word_ids = np.concatenate(self.word_ids or [np.empty(0, np.int32)])
        row_lengths = [len(ids) for ids in self.word_ids]
        row_at = np.arange(len(self.texts), dtype=np.int32).repeat(row_lengths)

        self._example_positions: list[Array] = []
        """For each length of phrase, a position at which each phrase of that length begins."""
        blocks = []
        phrase_at = self._all_word_ids
        for length in range(1, _MAX_PHRASE_WORDS + 1):
            if length > 1:
                phrase_at = _number_longer_phrases(
                    phrase_at, self._all_word_ids, row_at, length, min_occurrences
                )
            (positions,) = np.nonzero(phrase_at != _NO_PHRASE)
            phrase_count = phrase_at.max(initial=_NO_PHRASE) + 1
            examples = np.zeros(phrase_count, np.int64)
            examples[phrase_at[positions]] = positions
            self._example_positions.append(examples)
            cells = (row_at[positions], phrase_at[positions])
            shape = (len(self.texts), len(examples))
            blocks.append(sparse.csr_array((np.ones(len(positions), bool), cells), shape=shape))

        self.by_row = sparse.hstack(blocks, format="csr")
        """A sparse matrix of rows × phrases, which is true where the row holds the phrase."""
        self.by_phrase = self.by_row.tocsc()
        """The same matrix, stored so that a phrase's column is quick to read."""
        self.row_counts = np.diff(self.by_phrase.indptr)
        """For each phrase, how many rows hold it."""

    def rows_with(self, phrase: int) -> Array:
        """The rows that hold ``phrase``."""
        bounds = self.by_phrase.indptr
        return self.by_phrase.indices[bounds[phrase] : bounds[phrase + 1]]

    def spell(self, phrase: int) -> list[int]:
        """The ids of the words in ``phrase``."""
        index = phrase  # among the phrases of one length
        for length, examples in enumerate(self._example_positions, 1):
            if index < len(examples):
                return self._all_word_ids[examples[index] : examples[index] + length].tolist()
            index -= len(examples)
        raise IndexError(phrase)

    def find(self, row: int, words: Sequence[int]) -> Array:
        """The indices among a row's words at which the sequence ``words`` begins."""
        row_words = self.word_ids[row]
        start_count = max(0, len(row_words) - len(words) + 1)
        (starts,) = np.nonzero(row_words[:start_count] == words[0])
        for offset, word in enumerate(words[1:], 1):
            starts = starts[row_words[starts + offset] == word]
        return starts

    def contains(self, row: int, words: Sequence[int]) -> bool:
        """Whether a row holds the sequence ``words``, which may be of any length."""
        return len(self.find(row, words)) > 0

    def has_alphanumeric_word(self, words: Iterable[int]) -> bool:
        """Whether ``words`` are more than punctuation marks."""
        return any(self.words[word][0].isalnum() for word in words)

    def character_span(self, row: int, first_word: int, end_word: int) -> tuple[int, int]:
        """The start and the end, in a row's text, of its words ``first_word:end_word``."""
        matches = list(WORD.finditer(self.texts[row]))
        return matches[first_word].start(), matches[end_word - 1].end()


def _number_longer_phrases(
    shorter_at: Array, word_at: Array, row_at: Array, length: int, min_occurrences: int
) -> Array:
    """Number the phrases of ``length`` words from 0, given the phrases that are one word shorter.

    Each array has an entry for each position. So has the result: the number of the phrase that
    begins there, or ``_NO_PHRASE`` if that is too rare or would run past the end of its row.
    """
    last_offset = length - 1
    stays_in_row = row_at[last_offset:] == row_at[:-last_offset]
    (positions,) = np.nonzero(stays_in_row & (shorter_at[: len(stays_in_row)] != _NO_PHRASE))
    # A phrase is a shorter phrase and one more word. Pack the two ids into one 64-bit key.
    keys = (shorter_at[positions].astype(np.int64) << 32) | word_at[positions + last_offset]
    _, distinct_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_frequent = counts >= min_occurrences
    numbers = np.where(is_frequent, np.cumsum(is_frequent) - 1, _NO_PHRASE)
    phrase_at = np.full(len(word_at), _NO_PHRASE, np.int32)
    phrase_at[positions] = numbers[distinct_indices]
    return phrase_at
