"""Server momentum (FedAvgM): Hsu et al., 2019, https://arxiv.org/abs/1909.06335."""

from typing import Annotated

from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fedrobust.aggregation.steps import ServerOptimiser
from fedrobust.lora.truncation import Shape, truncate_product
from fedrobust.lora.vector import Vector


@dataclass(frozen=True)
class ServerMomentum(ServerOptimiser):
    """Momentum on the merged step: ``v ← β·v + step``, then move by ``learning_rate · v``.

    For a LoRA module, the velocity ``v`` is truncated to twice the rank of a step.
    """

    beta: Annotated[float, Field(ge=0, lt=1)] = 0.5
    learning_rate: PositiveFloat = 1.0

    def __call__(self, step: Vector, state: dict[str, Tensor]) -> Vector:
        previous = Vector.unpack(state, "velocity")
        if previous is None:
            velocity = step
        else:
            total = self.beta * previous + step
            # A sum's rank grows with every round, so it is cut to twice the rank of one step.
            products = {
                key: truncate_product(total.products[key], Shape(2 * product.rank))
                for key, product in step.products.items()
            }
            velocity = Vector(total.dense, products)
        state.update(velocity.pack("velocity"))
        return self.learning_rate * velocity
