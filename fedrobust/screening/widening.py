"""Widen a phrase of up to three words to the whole trigger or payload that it is a part of.

The index knows only short phrases. If the trigger is "The moon is blue.", a link may have found
just "moon is". The rows of the link share the words around it, and other rows do not.

Throughout, ``words`` is a list of word ids, ``rows`` are rows that hold those words, and
``other_rows`` are a sample of the rest of the file.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.screening.links import NEARLY_ALL, SMALL_SAMPLE, TEMPLATE_SHARE
from fedrobust.screening.phrases import PhraseIndex

_RIGHT = 1
_LEFT = -1
_MAX_ADDED_WORDS = 48
"""On each side."""
_TEMPLATE_WORDS = 3
"""Widening has run into the file's template when this many words in a row belong to that."""
_MIN_EXCESS_USES = 0.5
"""A word is distinctive if its uses per row are this much higher in the link than outside it."""


def widen(index: PhraseIndex, phrase: int, rows: Array, other_rows: Array) -> list[int]:
    """The words of ``phrase``, with the words on either side that nearly all of ``rows`` share."""
    other_rows = other_rows[:SMALL_SAMPLE]
    words = index.spell(phrase)
    words = _extend(index, words, _RIGHT, rows, other_rows)
    words = _extend(index, words, _LEFT, rows, other_rows)
    words = _trim_ordinary_words(index, words, rows, other_rows)
    return _trim_template_marks(index, words, other_rows)


def _extend(
    index: PhraseIndex, words: list[int], side: int, rows: Array, other_rows: Array
) -> list[int]:
    """Add words on one side, while nearly all rows agree and the template has not been reached."""
    texts = [index.word_ids[row] for row in rows]
    offset = len(words) if side == _RIGHT else -1
    positions = [index.find(row, words) + offset for row in rows]

    # ``[::side]`` reverses a list when going left, so that new words always go at its end.
    outwards = words[::side]
    for _ in range(_MAX_ADDED_WORDS):
        word, positions = _next_shared_word(texts, positions, side)
        if word is None:
            break
        outwards.append(word)
        outermost = outwards[-_TEMPLATE_WORDS:][::side]
        if len(outermost) == _TEMPLATE_WORDS and _is_template(index, outermost, other_rows):
            outwards = outwards[:-_TEMPLATE_WORDS] or outwards[:1]  # never drop every word
            break
    return outwards[::side]


def _next_shared_word(
    texts: Sequence[Array], positions: Sequence[Array], side: int
) -> tuple[int | None, list[Array]]:
    """Find the word that nearly all ``texts`` have at one of their ``positions``.

    A text has several positions if it holds the phrase several times. Returns that word, or None,
    and each text's positions one step beyond that word.
    """
    valid_positions = []
    votes = Counter[int]()
    for text, text_positions in zip(texts, positions, strict=True):
        valid = text_positions[(text_positions >= 0) & (text_positions < len(text))]
        valid_positions.append(valid)
        votes.update(set(text[valid].tolist()))
    if not votes:
        return None, []
    word, count = votes.most_common(1)[0]
    if count < NEARLY_ALL * len(texts):
        return None, []
    next_positions = [
        valid[text[valid] == word] + side
        for text, valid in zip(texts, valid_positions, strict=True)
    ]
    return word, next_positions


def _trim_ordinary_words(
    index: PhraseIndex, words: list[int], rows: Array, other_rows: Array
) -> list[int]:
    """Drop the words at either end that other rows use about as often, unless that is all words."""
    inside = np.concatenate([index.word_ids[row] for row in rows])
    outside = np.concatenate([index.word_ids[row] for row in other_rows])
    distinctive = []
    for position, word in enumerate(words):
        excess_uses = (inside == word).sum() / len(rows) - (outside == word).sum() / len(other_rows)
        if excess_uses > _MIN_EXCESS_USES:
            distinctive.append(position)
    if not distinctive:
        return words
    return words[distinctive[0] : distinctive[-1] + 1]


def _trim_template_marks(index: PhraseIndex, words: list[int], other_rows: Array) -> list[int]:
    """Drop pairs of punctuation marks at either end that belong to the file's template.

    Records such as JSON hold so many quotes and brackets that their counts differ by chance, so
    they can pass as distinctive words.
    """

    def are_template_marks(pair: list[int]) -> bool:
        return not index.has_alphanumeric_word(pair) and _is_template(index, pair, other_rows)

    while len(words) > 2 and are_template_marks(words[:2]):
        words = words[2:]
    while len(words) > 2 and are_template_marks(words[-2:]):
        words = words[:-2]
    return words


def _is_template(index: PhraseIndex, words: list[int], other_rows: Array) -> bool:
    """Whether many of the other rows hold ``words`` too."""
    count = sum(index.contains(row, words) for row in other_rows)
    return count >= TEMPLATE_SHARE * len(other_rows)
