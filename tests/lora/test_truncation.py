import numpy as np
import pytest
import torch

from fedrobust.lora.matmul import matmul
from fedrobust.lora.truncation import Shape, balance_factors, truncate_matrix, truncate_product
from fedrobust.lora.vector import Product
from tests.lora.making import best_of_rank


def decaying(rows, inner, columns):
    rng = np.random.default_rng(0)
    b = rng.normal(size=(rows, inner)) * 0.8 ** np.arange(inner)
    return Product(torch.tensor(b).float(), torch.tensor(rng.normal(size=(inner, columns))).float())


@pytest.mark.parametrize("size", [(30, 12, 20), (20, 700, 30), (700, 700, 660), (5, 40, 9)])
@pytest.mark.parametrize("dense", [False, True])
def test_every_route_is_as_good_as_the_svd(size, dense):
    product = decaying(*size)
    matrix = product.matrix().double().numpy()
    cut = (
        truncate_matrix(product.matrix(), Shape(4))
        if dense
        else truncate_product(product, Shape(4))
    )
    error, least = (
        np.linalg.norm(m - matrix) for m in (cut.matrix().numpy(), best_of_rank(matrix, 4))
    )
    assert error <= least * 1.001
    np.testing.assert_allclose(cut.a @ cut.a.T, np.eye(4) / 3, atol=1e-5)


def test_a_zero_product_keeps_the_starting_a():
    start = torch.randn(2, 6)
    cut = truncate_product(Product(torch.zeros(5, 4), torch.randn(4, 6)), Shape(2, start))
    assert torch.equal(cut.a, start)
    assert not cut.b.any()


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
def test_the_fast_product_is_the_product(transposed):
    left, right = (torch.randn(300, 300).T if t else torch.randn(300, 300) for t in transposed)
    np.testing.assert_allclose(matmul(left, right), left.double() @ right.double(), atol=1e-3)


def test_balancing_keeps_the_product_and_lets_a_grow_with_b():
    cut = truncate_product(decaying(30, 12, 20), Shape(4))
    even = balance_factors(cut)
    torch.testing.assert_close(even.matrix(), cut.matrix())
    torch.testing.assert_close(even.a.norm(dim=1), even.b.norm(dim=0))
    fresh = Product(0 * cut.b, cut.a)
    assert torch.equal(balance_factors(fresh).a, fresh.a)


def test_a_stack_is_cut_as_each_of_its_matrices_is():
    full, spare = decaying(30, 12, 20), torch.randn(3, 4, 20)
    bs = torch.stack([full.b, full.b * (torch.arange(12) < 2), 0 * full.b])
    cut = truncate_product(Product(bs, full.a.expand(3, -1, -1)), Shape(4, spare))
    for b, a, given, own in zip(cut.b, cut.a, bs, spare, strict=True):
        alone = truncate_product(Product(given, full.a), Shape(4, own))
        torch.testing.assert_close((b, a), (alone.b, alone.a), atol=1e-3, rtol=0)
