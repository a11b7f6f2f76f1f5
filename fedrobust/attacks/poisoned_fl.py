"""PoisonedFL: Xie et al., "Model Poisoning Attacks to Federated Learning via Multi-Round
Consistency", CVPR 2025."""

import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.attacks.base import Attack, with_length
from fedrobust.attacks.view import View
from fedrobust.lora.vector import Product, Vector

_SCALES = [8 * 0.7**power for power in range(8)]
"""The lengths that are tried, as multiples of the honest mean's. The authors also multiply their
scale by 0.7 until it has an effect."""


class PoisonedFL(Attack):
    """Push every coordinate the same way in every round, by about as much as others move it.

    The authors estimate that size from the last merge, and test their scale every 50 rounds. These
    attackers see the honest mean, and try each scale against the defence in every round.
    """

    def craft(self, view: View) -> Vector:
        mean = view.mean
        dense = {key: t.abs() * _fixed_signs(key, t.shape) for key, t in mean.dense.items()}
        products = {key: _rank_one_push(key, product) for key, product in mean.products.items()}
        push = with_length(Vector(dense, products), mean.norm())
        candidates = (scale * push for scale in _SCALES)
        return max(candidates, key=lambda step: view.merged(step).dot(push))


def _rank_one_push(key: str, honest: Product) -> Product:
    """A matrix with fixed signs, whose rows and columns are about as long as those of ``honest``.

    An adapter has a low rank, so its entries cannot be set one by one. Each entry's sign and size
    is therefore that of its row times that of its column.
    """
    b, a = honest.b, honest.a
    row_norms = ((b @ (a @ a.T)) * b).sum(1, keepdim=True).clamp_min(0).sqrt()
    column_norms = (((b.T @ b) @ a) * a).sum(0, keepdim=True).clamp_min(0).sqrt()
    push_b = row_norms * _fixed_signs(key, row_norms.shape)
    push_a = column_norms * _fixed_signs(key, column_norms.shape)
    return Product(push_b, push_a / push_a.norm().clamp_min(1e-30))


def _fixed_signs(key: str, shape: torch.Size) -> Tensor:
    """Random signs that are the same in every round."""
    signs = seeds.generator("poisoned_fl", key, *shape).choice([-1.0, 1.0], tuple(shape))
    return torch.from_numpy(signs).float()
