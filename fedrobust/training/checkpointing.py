"""Activation checkpointing: save memory by running a layer again in the backward pass.

transformers does this only for a layer in training mode, where some models also apply dropout.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


class _Checkpointed:
    """Stands in for a layer's ``forward``, and can be switched off."""

    def __init__(self, plain_forward: Callable[..., Any]) -> None:
        self.plain_forward = plain_forward
        self.is_on = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_on and torch.is_grad_enabled():
            return checkpoint(self.plain_forward, *args, use_reentrant=False, **kwargs)
        return self.plain_forward(*args, **kwargs)


def set_checkpointed(layer: torch.nn.Module, *, on: bool) -> None:
    if isinstance(layer.forward, _Checkpointed):
        layer.forward.is_on = on
    elif on:
        vars(layer)["forward"] = _Checkpointed(layer.forward)


def is_checkpointed(layer: torch.nn.Module) -> bool:
    return isinstance(layer.forward, _Checkpointed) and layer.forward.is_on
