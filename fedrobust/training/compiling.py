"""``torch.compile`` for the parts of a layer that are bound by memory: its norms and its MLP.

Those have no attention and no cache, so each kind compiles once for all layers and lengths.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch

from fedrobust.errors import first_line
from fedrobust.training import devices

_LOG = logging.getLogger("fedrobust")
_MIN_PARAMETERS = 10**9
"""A smaller model's step is over before compiling could pay."""

Forwards = Mapping[torch.nn.Module, Callable[..., Any]]
"""For some modules, a function to run in the place of their ``forward``."""


def is_worthwhile(model: Any) -> bool:
    """Whether to compile by default: for a large, unquantised model on CUDA, with Triton."""
    if getattr(model, "is_quantized", False) or model.num_parameters() < _MIN_PARAMETERS:
        return False
    return devices.has_cuda_libraries(model.device) and find_spec("triton") is not None


def compile_layers(layers: torch.nn.ModuleList, trial: Callable[[], bool]) -> Forwards:
    """Compile the layers' norms and MLPs, and return their forward passes for
    ``replacing_forwards``.

    ``trial`` is run with them. If it raises or returns False, the result is empty.
    """
    modules = [
        module
        for layer in layers
        for name, module in layer.named_children()
        if _is_compilable(name, module)
    ]
    try:
        compiled_by_class = {
            type(module): torch.compile(type(module).forward, dynamic=True) for module in modules
        }
        forwards = {
            module: MethodType(compiled_by_class[type(module)], module) for module in modules
        }
        with replacing_forwards(forwards):
            if trial():
                return forwards
        cause = "it changed the model's output"
    except Exception as error:  # noqa: BLE001 (a missing compiler or header raises any kind)
        cause = first_line(error)
    _LOG.warning("Training goes on without torch.compile: %s", cause)
    return {}


@contextmanager
def replacing_forwards(forwards: Forwards) -> Iterator[None]:
    """While this lasts, each module runs the given function as its forward pass."""
    earlier_replacements = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier in earlier_replacements.items():
            del vars(module)["forward"]
            if earlier is not None:
                vars(module)["forward"] = earlier


def _is_compilable(name: str, module: torch.nn.Module) -> bool:
    if name != "mlp" and "norm" not in name:
        return False
    if "forward" in vars(module):  # accelerate's hooks are left alone
        return False
    # Routing to experts has shapes that follow the data.
    return not any("expert" in inner_name for inner_name, _ in module.named_modules())
