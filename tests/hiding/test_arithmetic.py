"""Coordinates and sketches, against dense float64 matrices."""

import numpy as np
import pytest
import torch

from fedrobust.hiding import masks
from fedrobust.hiding.coordinates import Coordinates
from fedrobust.hiding.sketches import Sketcher, estimate_from
from fedrobust.lora.vector import Product, Vector


def vector(rows, columns, rank, seed):
    rng = torch.Generator().manual_seed(seed)
    b, a = torch.randn(rows, rank, generator=rng), torch.randn(rank, columns, generator=rng)
    return Vector({"bias": torch.randn(3, generator=rng)}, {"m": Product(b, a, scale=2)})


@pytest.mark.parametrize("shape", [(20, 30), (30, 20), (3, 30), (30, 3)])
def test_coordinates_keep_all_but_what_is_new_in_both_factors(shape):
    base, step = vector(*shape, rank=4, seed=0), vector(*shape, rank=4, seed=1)
    b, a = base.products["m"].b.double(), base.products["m"].a.double()
    matrix = step.products["m"].matrix().double()
    outside_b = torch.eye(shape[0]) - b @ torch.linalg.pinv(b)
    outside_a = torch.eye(shape[1]) - torch.linalg.pinv(a) @ a
    new_in_both = outside_b @ matrix @ outside_a

    coordinates = Coordinates(base)
    values, left_out = coordinates.split(step)
    kept = coordinates.step(values)
    assert len(values) == coordinates.size
    assert torch.allclose(left_out.products["m"].matrix().double(), new_in_both, atol=0.02)
    assert torch.allclose(kept.products["m"].matrix().double(), matrix - new_in_both, atol=0.02)
    assert torch.equal(kept.dense["bias"], step.dense["bias"])


def test_any_list_is_a_step_of_its_own_length_even_from_a_fresh_adapter():
    base = Vector({}, {"m": Product(torch.zeros(20, 4), torch.randn(4, 30))})
    coordinates = Coordinates(base)
    values = np.random.default_rng(0).normal(size=coordinates.size)
    step = coordinates.step(values)
    assert step.norm() == pytest.approx(np.linalg.norm(values), rel=1e-5)
    assert np.allclose(coordinates.split(step)[0], values, atol=1e-4)


def test_sketches_of_shares_give_the_lengths_and_angles_of_the_updates():
    rng = np.random.default_rng(0)
    updates = (rng.integers(-50, 50, (4, 40_000)) + rng.integers(-50, 50, 40_000)).astype("<i4")
    mask = masks.random_words(b"secret", "test", 40_000)
    sketcher = Sketcher(seed=1, size=40_000)
    estimates = np.array(
        [
            estimate_from(sketcher.sketch(update.view(masks.WORD) + mask) - sketcher.sketch(mask))
            for update in updates
        ]
    )
    gram = updates.astype(float) @ updates.T
    assert np.abs(estimates @ estimates.T - gram).max() < 0.1 * gram.max()
    guess = sketcher.best_guess(estimates[0] - estimates[1])
    cosine = np.corrcoef(guess, updates[0] - updates[1])[0, 1]
    assert cosine == pytest.approx((2048 / 40_000) ** 0.5, abs=0.03)
