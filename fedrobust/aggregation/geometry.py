"""Small computations on a Gram matrix that several rules share."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from fedrobust.aggregation.spaces.flat import Array

MAX_SUBSETS = 200_000

RELATED, SHARED_TASK = 0.2, 0.4
"""Median cosines. Below the first, tasks have little in common, and above the second they are one
task. docs/defence.md has the measurements."""


def squares_between(gram: Array) -> Array:
    """Every pair's squared distance. Rounding can leave one below zero, so they are clipped."""
    return (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clip(0)


def cosines_of(gram: Array) -> Array:
    """Every pair's cosine. A zero vector has cosine 0 with everything."""
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    return (gram / np.outer(lengths, lengths)).clip(-1, 1)


def spread(squared_distances: Array, weights: Array) -> tuple[float, Array]:
    """The weighted covariance's top eigenvalue, and each update's offset along its eigenvector.

    The ``d × d`` covariance shares its eigenvalues with an ``n × n`` matrix, so this is exact. The
    offsets are right up to a common factor.
    """
    to_mean = squared_distances @ weights
    centred = (to_mean[:, None] + to_mean - squared_distances - weights @ to_mean) / 2
    roots = np.sqrt(weights)
    # NumPy's eigh would wake a second pool of threads, which then spins against torch's.
    values, vectors = torch.linalg.eigh(torch.from_numpy(centred * np.outer(roots, roots)))
    return float(values[-1]), centred @ (roots * vectors[:, -1].numpy())


def clipping(norms: Array, radius: float) -> Array:
    """The factors that shrink vectors of these ``norms`` into a ball of ``radius``."""
    return np.divide(radius, norms, out=np.ones_like(norms), where=norms > radius)


def subsets(n: int, size: int) -> Iterator[Array]:
    """Every choice of ``size`` among ``n``, as batches with one choice in each row."""
    choices = itertools.combinations(range(n), size)
    while batch := list(itertools.islice(choices, max(1, (1 << 21) // size**2))):
        yield np.array(batch)


def too_many_subsets(n: int, f: int) -> str | None:
    if math.comb(n, f) <= MAX_SUBSETS:
        return None
    return f"would try over {MAX_SUBSETS:,} subsets, so it needs fewer updates"


def majority_cluster(cosines: Array) -> Array:
    """The updates in HDBSCAN's cluster of over half, by cosine distance. All, if none forms."""
    from sklearn.cluster import HDBSCAN  # a second of imports that other rules do not need

    n = len(cosines)
    if n < 3:
        return np.arange(n)
    distances = (1 - (cosines + cosines.T) / 2) * (1 - np.eye(n))
    clusterer = HDBSCAN(
        min_cluster_size=n // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    labels = clusterer.fit_predict(distances)
    return np.flatnonzero(labels == labels.max())


def median_cosines(cosines: Array) -> Array:
    """Each update's median cosine with the others, which ``f`` liars cannot move out of range.

    The first round tells most. Members who share a task all learn the same thing in it, and later
    on their updates are mostly noise, as unlike each other as those for different tasks.
    """
    n = len(cosines)
    if n < 2:
        return np.ones(n)
    return np.median(cosines[~np.eye(n, dtype=bool)].reshape(n, n - 1), axis=1)
