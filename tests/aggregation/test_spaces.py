"""The product space against dense float64, and the invariances that it promises."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import fedrobust
from fedrobust.aggregation.rules import RULES
from fedrobust.aggregation.spaces import flat, product
from tests.lora import making
from tests.lora.making import best_of_rank, federation, flattened, products

EXACT = sorted(
    set(RULES.builtins) - {"flame"} | {"flame(noise=0)", "arc+nnm+geomedian", "nnm+median"}
)
rules, seeds = st.sampled_from(EXACT), st.integers(0, 10_000)


def merge(members, name, base, **options):
    return fedrobust.aggregate(members, fedrobust.rule(name, f=2), base=base, **options)


def gram_of(members, **options):
    seen = []
    fedrobust.aggregate(members, lambda u: seen.append(u.gram) or u.uniform(), **options)
    return seen[0]


@pytest.mark.parametrize("name", [n for n in EXACT if n != "fedadam"])  # it truncates its step too
def test_a_rule_on_factors_is_the_rule_on_dense_products_then_truncated(name):
    base, members = federation(1)
    result = merge(members, name, base, reference=members[0])
    dense = merge(
        [products(m) for m in members], name, products(base), reference=products(members[0])
    )
    np.testing.assert_allclose(result.weights, dense.weights, atol=1e-6)
    for module, matrix in products(result.merged).items():
        np.testing.assert_allclose(matrix, best_of_rank(dense.merged[module], 3), atol=1e-6)


@given(rules, seeds, st.sampled_from([1, 30, 1e5]))
def test_refactoring_changes_nothing(name, seed, condition):
    base, members = federation(seed)
    rng = np.random.default_rng(seed)
    others = [making.twisted(rng, member, condition) for member in members]
    one, two = (merge(each, name, base, reference=members[0]) for each in (members, others))
    np.testing.assert_allclose(one.weights, two.weights, atol=1e-5)
    np.testing.assert_allclose(flattened(one.merged), flattened(two.merged), atol=1e-4)


@given(rules, seeds, st.permutations(range(11)), st.sampled_from(["", "flat:"]))
def test_order_changes_nothing(name, seed, order, space):
    base, members = federation(seed)
    one = merge(members, space + name, base, reference=members[0])
    shuffled = [dict(reversed(members[i].items())) for i in order]
    two = merge(shuffled, space + name, base, reference=members[0])
    np.testing.assert_allclose([one.weights[i] for i in order], two.weights, atol=1e-6)
    np.testing.assert_allclose(flattened(one.merged), flattened(two.merged), atol=1e-6)


@given(seeds, st.lists(st.integers(1, 9), min_size=2, max_size=6))
def test_mixed_ranks_and_scales_give_the_dense_gram(seed, ranks):
    rng = np.random.default_rng(seed)
    members, scales = [making.adapter(rng, rank) for rank in ranks], rng.uniform(1, 4, len(ranks))
    rows = np.array([scale * flattened(m) for m, scale in zip(members, scales, strict=True)])
    np.testing.assert_allclose(gram_of(members, scales=scales), rows @ rows.T, atol=1e-8)


@pytest.mark.parametrize(("spread", "outlier"), [(0.3, 1), (1e-4, 1), (0.3, 1e5)])
def test_large_float32_updates_keep_their_distances(spread, outlier):
    """Enough values to take the float32 route, with updates that are close or one that is huge."""
    rng, shapes = np.random.default_rng(0), {"q": (2000, 1500)}
    base = making.adapter(rng, 64, torch.float32, shapes)
    members = [making.near(rng, base, spread) for _ in range(11)]
    members[0] = {key: tensor * outlier**0.5 for key, tensor in members[0].items()}
    gram, dense = gram_of(members, base=base), [products(m, shapes)["q"] for m in members[:4]]
    for i, j in [(0, 1), (1, 2), (2, 3)]:
        distance = gram[i, i] + gram[j, j] - 2 * gram[i, j]
        assert distance == pytest.approx(((dense[i] - dense[j]) ** 2).sum(), rel=1e-3)


def test_many_members_are_tiled_without_changing_the_gram():
    rng = np.random.default_rng(0)
    members = [making.adapter(rng, 9) for _ in range(150)]
    rows = np.array([flattened(member) for member in members])
    np.testing.assert_allclose(gram_of(members), rows @ rows.T, atol=1e-7)


def test_an_ill_conditioned_float32_factoring_cannot_hide_a_norm():
    base, members = federation(0, dtype=torch.float32)
    members[0] = making.twisted(np.random.default_rng(0), members[0], 1e7)
    step = flattened(members[0]) - flattened(base)
    assert gram_of(members, base=base)[0, 0] == pytest.approx(step @ step, rel=1e-3)


def test_coordinate_rules_refuse_adapters_over_the_cap_and_others_do_not(monkeypatch):
    monkeypatch.setattr(product, "MAX_COORDINATES", 100)
    base, members = federation(0)
    with pytest.raises(fedrobust.InputError, match="over the limit of 100"):
        merge(members, "median", base)
    assert sum(merge(members, "caf", base).weights) == pytest.approx(1)


@given(st.lists(st.integers(0, 70), min_size=1, max_size=6), seeds)
def test_chunks_may_split_and_join_tensors(sizes, seed):
    rng = np.random.default_rng(seed)
    base, *members = ([rng.normal(size=(size, 2)) for size in [3, *sizes]] for _ in range(6))
    steps = np.array([np.concatenate(member) - np.concatenate(base) for member in members])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "MAX_CHUNK_VALUES", 5 * 32)
        gram, merged = gram_of(members, base=base), merge(members, "median", base).merged
    np.testing.assert_allclose(gram, np.tensordot(steps, steps, [(1, 2), (1, 2)]), atol=1e-9)
    np.testing.assert_allclose(np.concatenate(merged), np.concatenate(base) + np.median(steps, 0))


def test_a_large_float32_merge_is_as_near_as_the_best_of_its_rank():
    rng, shapes = np.random.default_rng(0), {"q": (300, 7000)}
    base = making.adapter(rng, 16, torch.float32, shapes)
    members = [making.near(rng, base, 0.05) for _ in range(20)]
    result = merge(members, "caf", base)
    dense = (products(member, shapes)["q"] for member in members)
    wanted = sum(weight * matrix for weight, matrix in zip(result.weights, dense, strict=True))
    error = products(result.merged, shapes)["q"] - best_of_rank(wanted, 16)
    assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(wanted - products(base, shapes)["q"])


@pytest.mark.parametrize("offset", [None, 100.0])
def test_large_updates_have_the_norms_of_their_gram_matrix(offset):
    torch.manual_seed(0)
    base = offset and {key: torch.full((300_000,), offset) for key in "ab"}
    updates = [{key: n * torch.randn(300_000) + (offset or 0) for key in "ab"} for n in range(1, 6)]

    def checked(updates):
        assert updates.norms == pytest.approx(updates.gram.diagonal() ** 0.5, rel=1e-4)
        return updates.uniform([updates.norms.argmin()])

    assert fedrobust.aggregate(updates, checked, base=base).weights == [1, 0, 0, 0, 0]
