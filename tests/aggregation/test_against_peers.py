"""Each rule beside ByzFL's or Flower's. docs/reference/rules.md explains the differences pinned
here."""

import numpy as np
import pytest
from flwr.serverapp import strategy as flower

import fedrobust
from benchmarks.common.peers import byzfl, flower_replies

N, F = 11, 2
pytestmark = pytest.mark.parametrize("seed", range(3))


def rows(seed, width=600):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(N, width)) * rng.uniform(0.5, 2, (N, 1))
    points[:F] += 3 * rng.normal(size=width)
    return points


def ours(name, points, f=F):
    return fedrobust.aggregate(list(points), fedrobust.rule(name, f=f)).merged


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("mean", lambda z: z.Average()),
        ("median", lambda z: z.Median()),
        ("trimmed_mean", lambda z: z.TrMean(F)),
        ("meamed", lambda z: z.Meamed(F)),
        ("geomedian", lambda z: z.GeometricMedian(nu=1e-9, T=300)),
        ("centred_clipping(radius=20)", lambda z: z.CenteredClipping(L=3, tau=20.0)),
        ("nnm+median", lambda z: lambda x: z.Median()(z.NNM(F)(x))),
        ("arc", lambda z: lambda x: z.Average()(z.ARC(F)(x))),
        ("norm_clipping(radius=20)", lambda z: lambda x: z.Average()(z.Clipping(20.0)(x))),
        ("bucketing(size=1)+median", lambda z: lambda x: z.Median()(z.Bucketing(1)(x))),
    ],
)
def test_equals_byzfl(seed, name, theirs):
    points = rows(seed)
    np.testing.assert_allclose(ours(name, points), theirs(byzfl())(points.copy()), atol=1e-5)


def test_byzfls_krum_sums_one_more_neighbour(seed):
    points = rows(seed)
    np.testing.assert_allclose(ours("krum", points), byzfl().Krum(F + 1)(points))


def test_mda_finds_byzfls_diameter_and_breaks_ties_by_variance(seed):
    points = rows(seed)
    np.testing.assert_allclose(ours("mda", points), byzfl().MDA(F)(points), atol=1e-9)


@pytest.mark.parametrize("name", ["smea", "caf"])
def test_spectral_rules_shut_out_what_byzfls_do(seed, name):
    """ByzFL estimates each eigenvector from a random start, so only the verdict can be compared."""
    points = rows(seed)
    points[:F] += 50
    np.random.seed(seed)
    theirs = getattr(byzfl(), name.upper())(F)(points.copy())
    their_weights = np.linalg.lstsq(points.T, theirs)[0]
    weights = fedrobust.aggregate(list(points), fedrobust.rule(name, f=F)).weights
    assert max(sum(weights[:F]), their_weights[:F].sum()) < 1e-3


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("mean", lambda: flower.FedAvg()),
        ("median", lambda: flower.FedMedian()),
        ("trimmed_mean", lambda: flower.FedTrimmedAvg(beta=0.2)),
        ("krum", lambda: flower.Krum(num_malicious_nodes=F)),
        ("multikrum", lambda: flower.MultiKrum(num_malicious_nodes=F, num_nodes_to_select=N - F)),
    ],
)
def test_equals_flower(seed, name, theirs):
    points = rows(seed)
    arrays, _ = theirs().aggregate_train(1, flower_replies([{"w": row} for row in points]))
    np.testing.assert_allclose(ours(name, points), arrays["w"].numpy(), atol=1e-9)


def test_bulyan_equals_flowers_when_both_select_the_same_updates(seed):
    points = np.random.default_rng(seed).normal(size=(N, 60)) * 1.5 ** np.arange(N)[:, None]
    replies = flower_replies([{"w": row} for row in points])
    arrays, _ = flower.Bulyan(num_malicious_nodes=F).aggregate_train(1, replies)
    np.testing.assert_allclose(ours("bulyan", points), arrays["w"].numpy(), atol=1e-9)
