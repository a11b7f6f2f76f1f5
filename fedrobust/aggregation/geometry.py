"""Computations that several rules share: distances, cosines, clipping, subsets and clusters.

They work on small NumPy arrays with one row or one entry for each update, such as the Gram matrix
of the updates' inner products. None of them reads a model's tensors.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from fedrobust.aggregation.spaces.flat import Array

MAX_SUBSETS = 200_000
"""The most subsets that a rule may search exhaustively."""

_BATCH_VALUES = 1 << 21
"""The most pairwise distances that one batch of subsets may select."""

RELATED_COSINE = 0.2
"""Below this median cosine, members' tasks have little in common. See
benchmarks/defence/README.md."""
SHARED_TASK_COSINE = 0.4
"""From this median cosine up, members share one task. benchmarks/defence/README.md has the
measurements."""


def pairwise_squared_distances(gram: Array) -> Array:
    """Every pair's squared distance. Rounding can leave one below zero, so they are clipped."""
    return (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clip(0)


def cosine_matrix(gram: Array) -> Array:
    """Every pair's cosine. A zero vector has cosine 0 with everything."""
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    return (gram / np.outer(lengths, lengths)).clip(-1, 1)


def median_cosines(cosines: Array) -> Array:
    """Each update's median cosine with the others, which says how related its task is to theirs.

    ``f`` hostile updates cannot move a median out of the range of the honest values.

    The first round is the most informative, because members who share a task all learn the same
    thing in it. Their later updates are mostly noise, and look as unrelated as different tasks.
    """
    n = len(cosines)
    if n < 2:
        return np.ones(n)
    off_diagonal = cosines[~np.eye(n, dtype=bool)].reshape(n, n - 1)
    return np.median(off_diagonal, axis=1)


def top_component(squared_distances: Array, weights: Array) -> tuple[float, Array]:
    """Find the direction in which the weighted updates vary most: their first principal component.

    Returns the variance along it, which is the covariance's top eigenvalue, and each update's
    offset along it. The offsets are right only up to a common factor.

    The ``d × d`` covariance shares its eigenvalues with an ``n × n`` matrix, so this is exact.
    """
    # The Gram matrix of the updates less their weighted mean, recovered from the distances.
    mean_squares = squared_distances @ weights
    centred_gram = (
        mean_squares[:, None] + mean_squares - squared_distances - weights @ mean_squares
    ) / 2
    roots = np.sqrt(weights)
    # NumPy's eigh would wake a second pool of threads, which then spins against torch's.
    values, vectors = torch.linalg.eigh(torch.from_numpy(centred_gram * np.outer(roots, roots)))
    return float(values[-1]), centred_gram @ (roots * vectors[:, -1].numpy())


def clipping_factors(norms: Array, radius: float) -> Array:
    """The factors that shrink vectors of these ``norms`` into a ball of ``radius``."""
    return np.divide(radius, norms, out=np.ones_like(norms), where=norms > radius)


def subset_batches(n: int, size: int) -> Iterator[Array]:
    """Every subset of ``size`` among ``n`` indices, in batches with one subset in each row."""
    subsets = itertools.combinations(range(n), size)
    batch_size = max(1, _BATCH_VALUES // size**2)
    while batch := list(itertools.islice(subsets, batch_size)):
        yield np.array(batch)


def distances_within(squared_distances: Array, subsets: Array) -> Array:
    """For each row of ``subsets``, the matrix of squared distances between its updates."""
    return squared_distances[subsets[:, :, None], subsets[:, None, :]]


def check_subset_count(n: int, f: int) -> str | None:
    """Say why the subsets of ``n − f`` updates cannot all be tried, or return None if they can."""
    if math.comb(n, f) <= MAX_SUBSETS:
        return None
    return f"would try over {MAX_SUBSETS:,} subsets, so it needs fewer updates"


def majority_cluster(cosines: Array) -> Array:
    """The indices of the cluster that holds over half of the updates, or all if none forms.

    The clustering is HDBSCAN's, by cosine distance.
    """
    from sklearn.cluster import HDBSCAN  # a second of imports that other rules do not need

    n = len(cosines)
    if n < 3:
        return np.arange(n)
    distances = (1 - (cosines + cosines.T) / 2) * (1 - np.eye(n))  # symmetric, with a zero diagonal
    clusterer = HDBSCAN(
        min_cluster_size=n // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    labels = clusterer.fit_predict(distances)  # 0 in the cluster, and -1 outside it
    return np.flatnonzero(labels == labels.max())
