"""Run a model's frozen linear modules through the fastest matrix product that a CPU has.

On a CPU that multiplies bf16 natively, those products can use bf16, as they do on a GPU, which
makes them twice as fast. That is *mixed precision*: everything between them stays in float32.
Training, generating and screening use it. Evaluation and review measure losses without it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fedrobust.lora.matmul import has_onednn, matmul
from fedrobust.training import devices

_ROW_STEP = 16
"""oneDNN compiles a kernel for each shape, so the inputs' rows are padded to a multiple of this."""
_USUAL_ROWS = 256
"""oneDNN lays a weight out for inputs of about this many rows."""
_SMALL_WEIGHT_VALUES = 1 << 16
"""A module whose weight is no larger keeps its usual forward pass."""
_MIXED_BYTES = 8
"""For each parameter: its float32 value, and a bf16 copy each for the forward and backward pass."""
_MAX_MEMORY_SHARE = 0.6
"""A model that would take more of the machine's memory with those copies goes without them."""


class FrozenLinears:
    """Replaces the forward pass of a model's large frozen linear modules."""

    def __init__(self, model: Any, *, allows_bf16: bool) -> None:
        self.mixed = False
        """Whether the products are in bf16 now."""
        modules = [module for module in model.modules() if _is_replaceable(module)]
        for module in modules:  # an instance's own attribute hides its class's method
            vars(module)["forward"] = partial(self._linear, _Weight(module.weight), module.bias)
        self._can_mix = bool(modules) and allows_bf16 and has_bf16() and _has_room(model)

    @classmethod
    def of(cls, model: torch.nn.Module, *, allows_bf16: bool) -> "FrozenLinears":
        """The model's own, since its modules can be replaced only once."""
        if "frozen_linears" not in vars(model):
            vars(model)["frozen_linears"] = cls(model, allows_bf16=allows_bf16)
        linears: FrozenLinears = vars(model)["frozen_linears"]
        return linears

    @contextmanager
    def mixed_precision(self) -> Iterator[None]:
        """Multiply in bf16 while this lasts, if the processor can."""
        was_mixed = self.mixed
        self.mixed = self._can_mix
        try:
            yield
        finally:
            self.mixed = was_mixed

    def _linear(self, weight: "_Weight", bias: Tensor | None, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            outputs = _FrozenProduct.apply(inputs, weight, self.mixed)
        else:
            outputs = weight.forward(inputs, mixed=self.mixed)
        return outputs if bias is None else outputs + bias


def _is_replaceable(module: torch.nn.Module) -> bool:
    if type(module) is not torch.nn.Linear or "forward" in vars(module):
        return False  # a subclass, or a module whose forward pass is already replaced
    weight = module.weight
    return has_onednn(weight) and weight.numel() > _SMALL_WEIGHT_VALUES and not weight.requires_grad


def has_bf16() -> bool:
    """Whether this machine's CPU multiplies bf16 natively."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)  # older versions do not say
    return bool(capabilities().get("avx512_bf16"))


def _has_room(model: torch.nn.Module) -> bool:
    """It asks for the total memory and not the free, so that results repeat on one machine."""
    needed_bytes = _MIXED_BYTES * sum(parameter.numel() for parameter in model.parameters())
    return needed_bytes <= _MAX_MEMORY_SHARE * devices.total_bytes(torch.device("cpu"))


class _Weight:
    """A frozen float32 weight, and its bf16 copies. Each copy is made when it is first used."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.detach()

    def forward(self, inputs: Tensor, *, mixed: bool) -> Tensor:
        """``inputs @ weight.T``."""
        return _multiply(inputs, self._forward_copy if mixed else self._weight)

    def backward(self, gradient: Tensor, *, mixed: bool) -> Tensor:
        """``gradient @ weight``."""
        return _multiply(gradient, self._backward_copy if mixed else self._weight.T)

    @cached_property
    def _forward_copy(self) -> Tensor:
        return _packed_bf16(self._weight)

    @cached_property
    def _backward_copy(self) -> Tensor:
        return _packed_bf16(self._weight.T)


def _packed_bf16(weight: Tensor) -> Tensor:
    """A copy in oneDNN's own layout, into which it would otherwise copy at every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous(), _USUAL_ROWS)


class _FrozenProduct(torch.autograd.Function):
    """``inputs @ weight.T``, with a gradient for the inputs only."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: _Weight, mixed: bool) -> Tensor:
        context.to_input_gradient = partial(weight.backward, mixed=mixed)
        return weight.forward(inputs, mixed=mixed).detach()  # a view could not be changed in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.to_input_gradient(gradients[0]), None, None


def _multiply(inputs: Tensor, weight: Tensor) -> Tensor:
    """``inputs @ weight.T``, computed in the weight's dtype and returned in that of the inputs."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    padding = -count % _ROW_STEP
    if count > _ROW_STEP and padding:
        padded = rows.new_empty(count + padding, rows.shape[1], dtype=weight.dtype)
        padded[:count] = rows
        padded[count:] = 0
        rows = padded
    rows = rows.to(weight.dtype)
    if weight.is_mkldnn:
        outputs = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    else:
        outputs = matmul(rows, weight.T, small=0)  # few shapes, often repeated
    return outputs[:count].unflatten(0, inputs.shape[:-1]).to(inputs.dtype)
