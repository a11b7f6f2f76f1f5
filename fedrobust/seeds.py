"""Independent random streams, each named by its purpose.

    rng = seeds.generator(seed, "batches", member, round_number)

The same purpose always gives the same stream. No stream carries over from one round to the next,
so a resumed run draws the same numbers as a run that was never stopped.
"""

import hashlib
import json

import numpy as np


def derive(*purpose: str | int) -> int:
    """Return a 63-bit seed that depends on every part of ``purpose``, and on nothing else."""
    digest = hashlib.sha256(json.dumps(purpose).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generator(*purpose: str | int) -> np.random.Generator:
    """Return a new generator, at the start of the stream for ``purpose``."""
    return np.random.default_rng(derive(*purpose))
