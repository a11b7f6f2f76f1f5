"""Attacks that stay close to the honest updates, but act where the model is most sensitive.

Both keep within the honest radius, which is the median distance of an honest step from their mean.
"""

import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.attacks.base import Attack
from fedrobust.attacks.view import View
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.lora.vector import Product, Vector


class Spike(Attack):
    """Add to the honest mean a rank-one term along each module's strongest input direction.

    The sum stays within the honest radius. A rule's distances treat all directions alike, but the
    model does not. The output direction is the same in every round, so the harm builds up.
    """

    def craft(self, view: View) -> Vector:
        input_directions = view.input_directions()
        dense = {key: torch.zeros_like(tensor) for key, tensor in view.mean.dense.items()}
        products = {}
        for a_key, b_key in factor_pairs(view.model).items():
            input_direction = input_directions[a_key]
            output_direction = _fixed_direction(a_key, len(view.model[b_key]))
            if a_key in view.mean.products:
                products[a_key] = Product(output_direction[:, None], input_direction[None])
            else:  # the rule sees factors, so change B where A sends that input
                hidden_direction = _normalise(view.model[a_key] @ input_direction)
                dense[b_key] = torch.outer(output_direction, hidden_direction)
        return view.farthest(Vector(dense, products))


class HiddenProduct(Attack):
    """Send factors that lie close to the honest factors, but whose product lies far from theirs.

    The whole honest radius goes into one rank of one module, split between ``A`` and ``B``. So the
    product grows with the radius squared. A rule in the flat space sees nothing unusual.
    """

    def craft(self, view: View) -> dict[str, Tensor]:
        flat_view = view.factors
        input_directions = view.input_directions()
        pairs = factor_pairs(view.model)
        # The module with the widest input. Of several, the last in key order.
        a_key = max(reversed(pairs), key=lambda key: view.model[key].shape[1])
        b_key = pairs[a_key]

        change = {key: torch.zeros_like(tensor) for key, tensor in flat_view.mean.dense.items()}
        change[b_key][:, -1] = _fixed_direction(a_key, len(change[b_key]))
        if a_key in change:  # it is absent if A is frozen
            change[a_key][-1] = input_directions[a_key]
        return flat_view.adapter(flat_view.farthest(Vector(change)))


def _fixed_direction(key: str, length: int) -> Tensor:
    """A random unit vector that is the same in every round."""
    draws = seeds.generator("spike", key).standard_normal(length)
    return _normalise(torch.from_numpy(draws).float())


def _normalise(vector: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vector, dim=0)
