"""FedAdam: Reddi et al., 2021, https://arxiv.org/abs/2003.00295."""

from typing import Annotated

from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fedrobust.aggregation.spaces.product import check_dense_size
from fedrobust.aggregation.steps import ServerOptimiser
from fedrobust.lora.truncation import Shape, truncate_matrix
from fedrobust.lora.vector import Vector


@dataclass(frozen=True)
class FedAdam(ServerOptimiser):
    """Adam on the merged step, without bias correction, as in the paper's Algorithm 2.

    ``learning_rate`` and ``tau`` are in the units of the weights. The moments are dense, so LoRA
    modules are multiplied out, and the result is kept at twice the rank of a step.
    """

    learning_rate: PositiveFloat = 0.01
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    tau: PositiveFloat = 1e-4

    def __call__(self, step: Vector, state: dict[str, Tensor]) -> Vector:
        check_dense_size(step)
        dense = {key: self._adam_step(key, tensor, state) for key, tensor in step.dense.items()}
        products = {}
        for key, product in step.products.items():
            matrix = self._adam_step(key, product.matrix(), state)
            # Adam's step has full rank. It is cut to twice the rank of the step that came in.
            products[key] = truncate_matrix(matrix, Shape(2 * product.rank))
        return Vector(dense, products)

    def _adam_step(self, key: str, delta: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Advance one tensor's two moments in ``state``, and return its step."""
        first_moment = self.beta1 * state.get(f"m/{key}", 0) + (1 - self.beta1) * delta
        second_moment = self.beta2 * state.get(f"v/{key}", 0) + (1 - self.beta2) * delta**2
        state[f"m/{key}"] = first_moment
        state[f"v/{key}"] = second_moment
        return self.learning_rate * first_moment / (second_moment.sqrt() + self.tau)
