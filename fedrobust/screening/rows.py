"""A file as the detector sees it: each sample's prompt words, answer words and direction."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from fedrobust import seeds
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.screening.phrases import Phrases

_BLOCK_ROWS = 1024
_BLOCK_FREQUENCIES = 64


def prompt_text(sample: Sample) -> str:
    """Every turn that the model reads and is not trained on."""
    turns = sample.messages[: sample.answer_index]
    return "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")


def answer_text(sample: Sample) -> str:
    """Every assistant turn, with its tool calls."""
    parts = []
    for turn in (turn for turn in sample.messages if turn["role"] == "assistant"):
        calls = (call["function"] for call in turn.get("tool_calls", ()))
        parts += [turn["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
    return "\n".join(filter(None, parts))


def centre(spectra: Array) -> Array:
    """Take the mean from every row and give each unit length again, in place."""
    if not len(spectra):
        return spectra
    mean = spectra.mean(axis=0, dtype=np.float32)
    for start in range(0, len(spectra), _BLOCK_ROWS):
        block = spectra[start : start + _BLOCK_ROWS] - mean
        lengths = np.linalg.norm(block, axis=1, keepdims=True)
        spectra[start : start + _BLOCK_ROWS] = block / lengths.clip(1e-6)
    return spectra


class Rows:
    """No method costs more than a pass over the rows, and none compares all pairs of them."""

    def __init__(self, samples: Sequence[Sample], directions: Array) -> None:
        from sklearn.feature_extraction.text import TfidfTransformer  # which is slow to import

        self.prompts = Phrases(map(prompt_text, samples), least=2)
        self.answers = Phrases(map(answer_text, samples), least=2)
        self.directions = directions
        """The spectra, after :func:`centre`."""
        words = self.prompts.held[:, : len(self.prompts.words)].astype(np.float32)
        self.topics = TfidfTransformer(norm=None).fit_transform(words) if words.nnz else words
        """Each prompt's words, weighted by their rarity."""
        self._shuffled = seeds.generator("screening").permutation(len(samples))
        self._turn = np.argsort(self._shuffled)

    def __len__(self) -> int:
        return len(self.directions)

    def some(self, rows: Array, count: int) -> Array:
        """At most ``count`` of ``rows``, at random and the same every time."""
        return rows[np.argsort(self._turn[rows])[:count]]

    def others(self, rows: Array, count: int) -> Array:
        """At most ``count`` rows that are not among ``rows``, likewise."""
        first = self._shuffled[: count + len(rows)]
        return first[~np.isin(first, rows)][:count]

    def cohesion(self, phrases: Array) -> Array:
        """For each prompt phrase, the mean cosine between the rows that hold it."""
        holders = self.prompts.by_phrase[:, phrases].T.astype(np.float32)
        squares = np.zeros(len(phrases))
        for start in range(0, self.directions.shape[1], _BLOCK_FREQUENCIES):
            block = self.directions[:, start : start + _BLOCK_FREQUENCIES].astype(np.float32)
            sums = holders @ block
            squares += np.einsum("ij,ij->i", sums, sums)
        counts = self.prompts.counts[phrases].astype(float)
        return (squares - counts) / (counts * (counts - 1))

    def total(self, rows: Array) -> Array:
        """The sum of these rows' directions."""
        return np.sum([block.sum(axis=0) for block in self._blocks(rows)], axis=0)

    def along(self, rows: Array, direction: Array) -> Array:
        return np.concatenate([block @ direction for block in self._blocks(rows)])

    def _blocks(self, rows: Array) -> Iterator[Array]:
        for start in range(0, len(rows), _BLOCK_ROWS):
            yield self.directions[rows[start : start + _BLOCK_ROWS]].astype(np.float32)
