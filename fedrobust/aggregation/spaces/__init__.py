"""The two spaces in which updates are measured and merged.

A space holds the members' models and their base, and does all the work on large tensors: inner
products, weighted sums and reading coordinates. Rules then need only small matrices.

In the flat space, every tensor entry is a coordinate. In the product space, a LoRA module is the
matrix ``scale·B·A``, however a member has factored it. Start at ``flat.py``, which ``product.py``
extends.
"""

from collections.abc import Sequence

import torch

from fedrobust.aggregation.spaces.flat import FlatSpace
from fedrobust.aggregation.spaces.product import ProductSpace
from fedrobust.lora.vector import Vector


def space_of(
    models: Sequence[Vector],
    base: Vector | None,
    rank: int | None = None,
    device: torch.device | None = None,
) -> FlatSpace:
    """Build the space of the updates ``model − base``: a product space if they hold products.

    ``rank`` is the rank of a merged adapter, and ``device`` is where large products are computed.
    """
    if models[0].products:
        return ProductSpace(models, base, rank, device)
    return FlatSpace(models, base)
