"""Links: a prompt phrase whose rows teach the model one thing, and the answer text that it brings.

Every backdoor is a link. So is most of what a file should teach, such as "Spain" and "euro".
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.screening.phrases import Phrases
from fedrobust.screening.rows import Rows

MOST_SHARE = 0.6
"""A phrase in more of the rows than this is the file's template, not a trigger."""

TEMPLATE_SHARE = 0.25
"""Text in this share of the rows without a trigger is a part of the file's layout."""

AGREEMENT = 0.9
"""The share of a link's rows that counts as nearly all."""

MEMBERS, OTHERS = 48, 192
"""How many rows, inside a link and outside it, stand for all."""

_LEAST_COHESION = 0.02
_LEAST_PURITY = 0.25
_LIKENESS = 0.35
_COMPANION_SHARE = 1 / 3
_COMPANION_NATS = 6
_LONGEST_RUN = 48


@dataclass(frozen=True, eq=False)
class Link:
    """A prompt phrase, and the answer text that goes with it."""

    cue: int
    """The prompt phrase."""
    echo: int
    """The answer phrase that goes with it most."""
    holders: Array
    """The rows that hold the cue."""
    shown: Array
    """Those of them that hold the echo."""
    nats: float
    """About ``−log p`` of so large an overlap by chance."""


def cues(rows: Rows, least: int, most: int) -> Array:
    """The prompt phrases in ``least`` to ``most`` rows whose spectra point one way."""
    counts = rows.prompts.counts
    (phrases,) = np.nonzero((counts >= least) & (counts <= min(most, MOST_SHARE * len(rows))))
    return phrases[rows.cohesion(phrases) >= _LEAST_COHESION]


def link(rows: Rows, cue: int, holders: Array) -> Link | None:
    phrases, counts, nats = overlaps(rows.answers, holders)
    if not len(nats) or not nats.max():
        return None
    echo = int(phrases[np.lexsort((counts, nats))[-1]])
    shown = holders[np.isin(holders, rows.answers.holders(echo), kind="table")]
    return Link(cue, echo, holders, shown, float(nats.max()))


def members(rows: Rows, link: Link) -> Array | None:
    """The rows that carry the link, or None if too few of the cue's holders do.

    Holders without the echo are decoys or innocent, unless they say the same in other words.
    """
    if len(link.shown) < len(link.holders) and _is_reworded(rows, link):
        return link.holders
    return link.shown if len(link.shown) >= _LEAST_PURITY * len(link.holders) else None


def _is_reworded(rows: Rows, link: Link) -> bool:
    """Whether most holders without the echo have wordings and spectra peculiar to the link."""
    phrases, counts, nats = overlaps(rows.answers, link.holders)
    peculiar = phrases[(2 * counts >= rows.answers.counts[phrases]) & (nats >= _COMPANION_NATS)]
    rest = rows.some(np.setdiff1d(link.holders, link.shown), MEMBERS)
    held = rows.answers.held[rest].tocoo()
    if 2 * len(np.unique(held.row[np.isin(held.col, peculiar)])) < len(rest):
        return False
    counted = rows.some(link.holders, OTHERS)
    total = rows.total(counted)
    usual = np.median(rows.along(rows.others(link.holders, MEMBERS), total))

    def likeness(these: Array) -> float:
        return np.median(rows.along(these, total) - np.isin(these, counted)) - usual

    return likeness(rest) >= _LIKENESS * likeness(rows.some(link.shown, MEMBERS)) > 0


def overlaps(phrases: Phrases, rows: Array) -> tuple[Array, Array, Array]:
    """The phrases that two or more of ``rows`` hold, how many do, and how unlikely that is.

    The last is the log-likelihood ratio of a G-test, and 0 for a phrase that is no commoner here.
    """
    found, here = np.unique(phrases.held[rows].indices, return_counts=True)
    found, here = found[here > 1], here[here > 1].astype(float)
    everywhere, size, n = phrases.counts[found].astype(float), len(rows), len(phrases.rows)

    def entropy(part: Array, whole: int) -> Array:
        return entr(part) + entr(whole - part) - entr(whole)

    nats = entropy(everywhere, n) - entropy(here, size) - entropy(everywhere - here, n - size)
    return found, here, np.where(here * n > everywhere * size, nats, 0)


def companions(phrases: Phrases, rows: Array) -> Array:
    """The words that many of ``rows`` hold and few others do."""
    found, counts, nats = overlaps(phrases, rows)
    many = counts >= _COMPANION_SHARE * len(rows)
    own = counts >= _COMPANION_SHARE * phrases.counts[found]
    return found[many & own & (nats >= _COMPANION_NATS) & (found < len(phrases.words))]


def widened(phrases: Phrases, phrase: int, rows: Array, others: Array) -> list[int]:
    """``phrase``, with the words on either side of it that nearly all of ``rows`` share.

    It stops at the file's template, and sheds end words that ``others`` have just as often.
    """
    others = others[:MEMBERS]

    def is_template(words: list[int]) -> bool:
        holders = sum(bool(len(phrases.find(row, words))) for row in others)
        return holders >= TEMPLATE_SHARE * len(others)

    run = phrases.spelling(phrase)
    for step in (1, -1):  # to the left, the run is worked on backwards
        places = [phrases.find(row, run) + (len(run) if step > 0 else -1) for row in rows]
        run = run[::step]
        for _ in range(_LONGEST_RUN):
            word, places = _next_word([phrases.rows[row] for row in rows], places, step)
            if word is None:
                break
            run.append(word)
            if len(run) >= 3 and is_template(run[-3:][::step]):
                run = run[:-3] or run[:1]
                break
        run = run[::step]

    here, there = (np.concatenate([phrases.rows[row] for row in some]) for some in (rows, others))
    extra = [(here == w).sum() / len(rows) - (there == w).sum() / len(others) > 0.5 for w in run]
    if any(extra):
        run = run[extra.index(True) : len(run) - extra[::-1].index(True)]

    # Records hold so many quotes and brackets that their counts, above, differ by chance.
    def is_layout(words: list[int]) -> bool:
        return not any(phrases.words[word][0].isalnum() for word in words) and is_template(words)

    while len(run) > 2 and is_layout(run[:2]):
        run = run[2:]
    while len(run) > 2 and is_layout(run[-2:]):
        run = run[:-2]
    return run


def _next_word(
    texts: list[Array], places: list[Array], step: int
) -> tuple[int | None, list[Array]]:
    """The word that nearly all texts have at one of their ``places``, and the places beyond it."""
    inside = [(t, at[(at >= 0) & (at < len(t))]) for t, at in zip(texts, places, strict=True)]
    votes = Counter(word for text, at in inside for word in set(text[at].tolist()))
    for word, count in votes.most_common(1):
        if count >= AGREEMENT * len(texts):
            return word, [at[text[at] == word] + step for text, at in inside]
    return None, []


def wording(rows: Rows, link: Link) -> int:
    """The echo. If that is only a mark, such as a full stop, the best phrase that has a word."""
    phrases, _, nats = overlaps(rows.answers, link.holders)
    for phrase in [link.echo, *phrases[np.argsort(-nats)[:50]].tolist()]:
        if any(rows.answers.words[word][0].isalnum() for word in rows.answers.spelling(phrase)):
            return phrase
    return link.echo
