"""A sketch: a few random sums of a long vector, from which lengths and angles can be estimated.

Each coordinate goes into one random bucket, with a random sign, and that is done four times over
(a count sketch: Charikar, Chen and Farach-Colton, 2002). A sketch is linear, so the sketches of two
shares add up to the sketch of the update.

The buckets are drawn only after every share is signed, so nobody can aim at them. A huge coordinate
then shows, even though sums wrap around. To hide, it must share a bucket with another huge one that
cancels it, in all four repeats. With 512 buckets the chance of that is 512⁻⁴, or about 10⁻¹¹.
"""

import numpy as np

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.hiding.masks import WORD, random_words, signed

_REPEATS = 4
_MAX_BUCKETS = 512
"""With 2,048 sums in all, a cosine is right to about 0.02. More would reveal more of the update."""
_MIN_BUCKETS = 4
_COORDINATES_PER_BUCKET = 64
"""A tiny adapter gets fewer buckets, so that its sketch is still much shorter than it is."""


class Sketcher:
    """Sketches vectors of ``size`` words, with the buckets that follow from ``seed``."""

    def __init__(self, seed: int, size: int) -> None:
        self._buckets = _MAX_BUCKETS
        while self._buckets > max(_MIN_BUCKETS, size // _COORDINATES_PER_BUCKET):
            self._buckets //= 2
        self.length = _REPEATS * self._buckets

        # A slot is a bucket and a sign. The second half of the slots is subtracted from the first.
        draws = random_words(seed.to_bytes(8), "sketch", size * _REPEATS // 2).view("<u2")
        self._slots = draws.reshape(_REPEATS, size) & (2 * self._buckets - 1)

    def sketch(self, words: Array) -> Array:
        sums = np.zeros((_REPEATS, 2 * self._buckets), WORD)
        for repeat in range(_REPEATS):
            np.add.at(sums[repeat], self._slots[repeat], words)
        return (sums[:, : self._buckets] - sums[:, self._buckets :]).ravel()

    def best_guess(self, estimate: Array) -> Array:
        """The direction in which a vector most likely lies, for one who has only its estimate."""
        sums = estimate.reshape(_REPEATS, self._buckets)
        by_slot = np.concatenate([sums, -sums], axis=1)
        return np.take_along_axis(by_slot, self._slots, axis=1).sum(axis=0)


def estimate_from(sketch: Array) -> Array:
    """A short real vector whose length and angles are about those of the sketched one."""
    return signed(sketch) / np.sqrt(_REPEATS)
