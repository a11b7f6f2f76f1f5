"""Run a model's frozen linear modules through the fastest matrix product that a CPU has.

On a CPU that multiplies bf16 natively, training uses bf16 for these products, as it does on a GPU,
for about 1.5 times the speed. Everything else stays in float32, and so does all that is measured
or generated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedrobust.lora.matmul import has_onednn, matmul

_ROW_STEP = 16
"""oneDNN compiles a kernel for each shape, so the inputs' rows are padded to a multiple of this."""
_SMALL_WEIGHT_VALUES = 1 << 16
"""A module whose weight is no larger keeps its usual forward pass."""
_MAX_COPIED_PARAMETERS = 1 << 30
"""A larger model is spared the memory of a bf16 copy."""


class FrozenLinears:
    """Replaces the forward pass of a model's large frozen linear modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.mixed = False
        """Whether mixed precision is on, so that modules with a bf16 copy use it."""
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        is_trained = any(parameter.requires_grad for parameter in model.parameters())
        uses_bf16 = is_trained and _has_bf16() and parameter_count <= _MAX_COPIED_PARAMETERS
        for module in model.modules():
            if type(module) is not torch.nn.Linear or "forward" in vars(module):
                continue  # a subclass, or a module whose forward pass is already replaced
            weight = module.weight
            is_large = weight.numel() > _SMALL_WEIGHT_VALUES
            if has_onednn(weight) and is_large and not weight.requires_grad:
                mixed_weight = weight.bfloat16() if uses_bf16 else weight
                vars(module)["forward"] = partial(self._linear, weight, mixed_weight, module.bias)

    @contextmanager
    def mixed_precision(self) -> Iterator[None]:
        self.mixed = True
        try:
            yield
        finally:
            self.mixed = False

    def _linear(
        self, full_weight: Tensor, mixed_weight: Tensor, bias: Tensor | None, inputs: Tensor
    ) -> Tensor:
        weight = mixed_weight if self.mixed else full_weight
        if inputs.requires_grad:
            outputs = _FrozenProduct.apply(inputs, weight)
        else:
            outputs = _multiply(inputs, weight.T)
        return outputs if bias is None else outputs + bias


def _has_bf16() -> bool:
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)  # older versions do not say
    return bool(capabilities().get("avx512_bf16"))


class _FrozenProduct(torch.autograd.Function):
    """``inputs @ weight.T``, with a gradient for the inputs only."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return _multiply(inputs, weight.T).detach()  # a view could not be changed in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _multiply(gradients[0], context.weight), None


def _multiply(inputs: Tensor, matrix: Tensor) -> Tensor:
    """``inputs @ matrix``, computed in the matrix's dtype and returned in that of the inputs."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    padding = -count % _ROW_STEP
    if count > _ROW_STEP and padding:
        padded = matrix.new_empty(count + padding, rows.shape[1])
        padded[:count] = rows
        padded[count:] = 0
        rows = padded
    outputs = matmul(rows.to(matrix.dtype), matrix, small=0)[:count]  # few shapes, often repeated
    return outputs.unflatten(0, inputs.shape[:-1]).to(inputs.dtype)
