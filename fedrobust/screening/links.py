"""Find links: prompt phrases that go with answer phrases more often than chance allows.

A *cue* is a prompt phrase whose rows have similar directions, and so teach the model one thing. Its
*echo* is the answer phrase that goes with it most strongly. The two together are a *link*.

Every backdoor is a link. So is most of what a file should teach, such as "Spain" and "euro".
``trial.py`` tells the two apart.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.screening.phrases import PhraseIndex
from fedrobust.screening.rows import Rows

MAX_CUE_SHARE = 0.6
"""A phrase in more than this share of the rows is the file's template, and not a trigger."""
TEMPLATE_SHARE = 0.25
"""Text is a part of the file's template if this share of the rows without a trigger have it."""
NEARLY_ALL = 0.9
"""The share of a link's rows that counts as nearly all of them."""

SMALL_SAMPLE = 48
"""This many rows are usually sampled from the rows of a link."""
LARGE_SAMPLE = 192
"""This many rows are usually sampled from the rest of the file."""

_MIN_COHESION = 0.02
"""The lowest mean cosine between the directions of a cue's rows."""
_MIN_ECHO_SHARE = 0.25
"""At least this share of a cue's rows must have its echo, unless the others reword the echo."""
_MIN_REWORDED_LIKENESS = 0.35
"""Rows that reword an echo must resemble the link at least this much, as a share of how much the
rows with the echo itself do."""
_COMPANION_SHARE = 1 / 3
_SIGNIFICANT_NATS = 6
_MAX_ECHO_CANDIDATES = 50


@dataclass(frozen=True, eq=False)
class Link:
    """A prompt phrase, and the answer phrase that goes with it."""

    cue: int
    """The prompt phrase's id."""
    echo: int
    """The answer phrase's id."""
    cue_rows: Array
    """The rows that hold the cue."""
    echo_rows: Array
    """The rows that hold both the cue and the echo."""
    nats: float
    """The link's strength: about ``−log p`` of so large an overlap by chance."""


class Associations(NamedTuple):
    """The phrases that two or more of some rows hold. Each array has an entry for each phrase."""

    phrases: Array
    counts: Array
    """How many of those rows hold the phrase."""
    nats: Array
    """The log-likelihood ratio of a G-test against the file's other rows. It is 0 for a phrase that
    is no commoner in those rows than in the others."""


def find_cues(rows: Rows, min_rows: int, max_rows: int) -> Array:
    """The prompt phrases that are in ``min_rows`` to ``max_rows`` rows with similar directions."""
    counts = rows.prompts.row_counts
    max_count = min(max_rows, MAX_CUE_SHARE * len(rows))
    (phrases,) = np.nonzero((counts >= min_rows) & (counts <= max_count))
    return phrases[rows.cohesion(phrases) >= _MIN_COHESION]


def find_link(rows: Rows, cue: int, cue_rows: Array) -> Link | None:
    """Link ``cue`` to its echo. Returns None if no answer phrase is commoner in ``cue_rows``."""
    phrases, counts, nats = associations(rows.answers, cue_rows)
    if len(nats) == 0 or nats.max() == 0:
        return None
    strongest = np.lexsort((counts, nats))[-1]  # by nats, and on a tie by count
    echo = int(phrases[strongest])
    echo_rows = cue_rows[np.isin(cue_rows, rows.answers.rows_with(echo), kind="table")]
    return Link(cue, echo, cue_rows, echo_rows, float(nats.max()))


def associations(index: PhraseIndex, rows: Array) -> Associations:
    """Measure how strongly each phrase of ``index`` goes with ``rows``."""
    phrases, inside = np.unique(index.by_row[rows].indices, return_counts=True)
    is_repeated = inside > 1
    phrases = phrases[is_repeated]
    inside = inside[is_repeated].astype(float)
    overall = index.row_counts[phrases].astype(float)
    outside = overall - inside

    file_size = len(index.texts)
    nats = (
        _total_entropy(overall, file_size)
        - _total_entropy(inside, len(rows))
        - _total_entropy(outside, file_size - len(rows))
    )
    is_commoner_inside = inside * file_size > overall * len(rows)
    return Associations(phrases, inside, np.where(is_commoner_inside, nats, 0))


def _total_entropy(hits: Array, trials: int) -> Array:
    """``trials`` times the entropy, in nats, of a coin whose chance is ``hits / trials``."""
    return entr(hits) + entr(trials - hits) - entr(trials)


def rows_that_carry(rows: Rows, link: Link) -> Array | None:
    """The rows that teach ``link``, or None if too few of the cue's rows do.

    A row that has the cue and not the echo is a decoy or innocent, unless such rows say the same
    thing in other words.
    """
    if len(link.echo_rows) < len(link.cue_rows) and _echo_is_reworded(rows, link):
        return link.cue_rows
    if len(link.echo_rows) >= _MIN_ECHO_SHARE * len(link.cue_rows):
        return link.echo_rows
    return None


def _echo_is_reworded(rows: Rows, link: Link) -> bool:
    """Whether the cue's rows that lack the echo resemble the link, in words and in direction."""
    unechoed = rows.sample(np.setdiff1d(link.cue_rows, link.echo_rows), SMALL_SAMPLE)

    # At least half of them must hold an answer phrase that is found mostly with this cue.
    phrases, counts, nats = associations(rows.answers, link.cue_rows)
    is_mostly_with_cue = 2 * counts >= rows.answers.row_counts[phrases]
    telltale_phrases = phrases[is_mostly_with_cue & (nats >= _SIGNIFICANT_NATS)]
    cells = rows.answers.by_row[unechoed].tocoo()
    telltale_rows = np.unique(cells.row[np.isin(cells.col, telltale_phrases)])
    if 2 * len(telltale_rows) < len(unechoed):
        return False

    # Their directions must also lie closer to the link's than those of unrelated rows do.
    summed_rows = rows.sample(link.cue_rows, LARGE_SAMPLE)
    link_direction = rows.sum_directions(summed_rows)
    unrelated = rows.sample_outside(link.cue_rows, SMALL_SAMPLE)
    baseline = np.median(rows.dot_products(unrelated, link_direction))

    def likeness(tested_rows: Array) -> float:
        # A row that is in the sum has a dot product of 1 with itself, which is taken off.
        products = rows.dot_products(tested_rows, link_direction)
        return np.median(products - np.isin(tested_rows, summed_rows)) - baseline

    min_likeness = _MIN_REWORDED_LIKENESS * likeness(rows.sample(link.echo_rows, SMALL_SAMPLE))
    return min_likeness > 0 and likeness(unechoed) >= min_likeness


def companion_words(index: PhraseIndex, rows: Array) -> Array:
    """The single words that many of ``rows`` hold, and few other rows do.

    In the prompts of a backdoor, these can be further parts of its trigger.
    """
    phrases, counts, nats = associations(index, rows)
    is_common_inside = counts >= _COMPANION_SHARE * len(rows)
    is_rare_outside = counts >= _COMPANION_SHARE * index.row_counts[phrases]
    is_word = phrases < len(index.words)
    return phrases[is_common_inside & is_rare_outside & (nats >= _SIGNIFICANT_NATS) & is_word]


def readable_echo(rows: Rows, link: Link) -> int:
    """The link's echo. If that is only punctuation, the strongest answer phrase that is not."""
    phrases, _, nats = associations(rows.answers, link.cue_rows)
    strongest_first = phrases[np.argsort(-nats)[:_MAX_ECHO_CANDIDATES]].tolist()
    for phrase in [link.echo, *strongest_first]:
        if rows.answers.has_alphanumeric_word(rows.answers.spell(phrase)):
            return phrase
    return link.echo
