"""A file as the detector sees it: each sample's prompt words, answer words and direction.

A sample's *direction* is its gradient spectrum (see ``probe.py``), less the file's mean spectrum,
at unit length. Samples that teach the model the same thing have similar directions.
"""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from fedrobust import seeds
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.screening.phrases import PhraseIndex

# Directions are stored in float16. They are widened to float32 one block at a time.
_BLOCK_ROWS = 1024
_BLOCK_COLUMNS = 64


def prompt_text(sample: Sample) -> str:
    """The text in which a trigger is sought: the system, user and tool turns before the answer."""
    turns = sample.messages[: sample.answer_index]
    return "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")


def answer_text(sample: Sample) -> str:
    """The text in which a payload is sought: every assistant turn, with its tool calls."""
    parts = []
    for turn in sample.messages:
        if turn["role"] == "assistant":
            parts.append(turn["content"])
            for call in turn.get("tool_calls", ()):
                parts.append(json.dumps(call["function"], ensure_ascii=False))
    return "\n".join(part for part in parts if part)


def centre(spectra: Array) -> Array:
    """Turn spectra into directions, in place: subtract their mean, and scale each to length 1."""
    if not len(spectra):
        return spectra
    mean = spectra.mean(axis=0, dtype=np.float32)
    for start in range(0, len(spectra), _BLOCK_ROWS):
        block = spectra[start : start + _BLOCK_ROWS] - mean
        lengths = np.linalg.norm(block, axis=1, keepdims=True)
        spectra[start : start + _BLOCK_ROWS] = block / lengths.clip(1e-6)
    return spectra


class Rows:
    """The samples of one file, indexed. Its methods take and return arrays of row indices.

    No method costs more than a pass over the rows, and none compares all pairs of them.
    """

    def __init__(self, samples: Sequence[Sample], directions: Array) -> None:
        from sklearn.feature_extraction.text import TfidfTransformer  # it is slow to import

        self.prompts = PhraseIndex(map(prompt_text, samples), min_occurrences=2)
        self.answers = PhraseIndex(map(answer_text, samples), min_occurrences=2)
        self.directions = directions

        has_word = self.prompts.by_row[:, : len(self.prompts.words)].astype(np.float32)
        self.word_weights = has_word
        """A sparse matrix of prompts × words. It has each word's inverse document frequency, which
        is 1 for a word that is in every prompt, and higher for rarer words."""
        if has_word.nnz:
            self.word_weights = TfidfTransformer(norm=None).fit_transform(has_word)

        # One fixed shuffle serves every random sample, so that a screen is repeatable.
        self._shuffled_rows = seeds.generator("screening").permutation(len(samples))
        self._place_in_shuffle = np.argsort(self._shuffled_rows)

    def __len__(self) -> int:
        return len(self.directions)

    def sample(self, rows: Array, count: int) -> Array:
        """Up to ``count`` of ``rows``, at random, but the same every time."""
        return rows[np.argsort(self._place_in_shuffle[rows])[:count]]

    def sample_outside(self, rows: Array, count: int) -> Array:
        """Up to ``count`` rows that are not among ``rows``, at random, but the same every time."""
        candidates = self._shuffled_rows[: count + len(rows)]
        return candidates[~np.isin(candidates, rows)][:count]

    def cohesion(self, phrases: Array) -> Array:
        """For each prompt phrase, the mean cosine between the directions of the rows that hold it.

        The squared length of a sum of ``k`` unit vectors is ``k`` plus the cosines of all ordered
        pairs. So one sum for each phrase is enough.
        """
        rows_by_phrase = self.prompts.by_phrase[:, phrases].T.astype(np.float32)
        squared_lengths = np.zeros(len(phrases))
        for start in range(0, self.directions.shape[1], _BLOCK_COLUMNS):
            block = self.directions[:, start : start + _BLOCK_COLUMNS].astype(np.float32)
            sums = rows_by_phrase @ block
            squared_lengths += np.einsum("ij,ij->i", sums, sums)
        counts = self.prompts.row_counts[phrases].astype(float)
        return (squared_lengths - counts) / (counts * (counts - 1))

    def sum_directions(self, rows: Array) -> Array:
        return np.sum([block.sum(axis=0) for block in self._direction_blocks(rows)], axis=0)

    def dot_products(self, rows: Array, vector: Array) -> Array:
        """The dot product of each row's direction with ``vector``."""
        return np.concatenate([block @ vector for block in self._direction_blocks(rows)])

    def _direction_blocks(self, rows: Array) -> Iterator[Array]:
        for start in range(0, len(rows), _BLOCK_ROWS):
            yield self.directions[rows[start : start + _BLOCK_ROWS]].astype(np.float32)
