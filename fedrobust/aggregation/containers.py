"""Convert between named tensors and the forms in which callers hold a model.

A caller's model may be a dict, a list of arrays, a single tensor or array, or safetensors bytes.
``to_tensors`` turns any of these into a dict of tensors, and ``from_tensors`` puts a merged model
back in the caller's form. The arrays of a list get the keys ``"0"``, ``"1"`` and so on, and a
single array gets the key ``""``.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedrobust.errors import RefusedError, quote
from fedrobust.lora.state_dicts import Tensors, decode


def to_tensors(model: object) -> dict[str, Tensor]:
    """View an untrusted model as named tensors, without copying where that can be avoided."""
    if isinstance(model, bytes):
        return decode(model)
    if isinstance(model, list | tuple) and _is_list_of_arrays(model):
        model = dict(enumerate(model))
    elif isinstance(model, list | tuple | Tensor | np.ndarray):  # a list of numbers is one array
        model = {"": model}
    if not isinstance(model, Mapping):
        raise RefusedError(f"a {type(model).__name__} is not a state dict, tensor or array")
    tensors = {str(key): to_tensor(key, value) for key, value in model.items()}
    if not tensors or len(tensors) != len(model):  # such as the keys 1 and "1"
        raise RefusedError("the update is empty, or two of its keys read alike")
    return tensors


def to_tensor(key: object, value: object) -> Tensor:
    """View one untrusted value as a dense tensor. ``key`` names it in a refusal."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_meta or value.is_nested:
            raise RefusedError(f"{quote(key)} is not an ordinary dense tensor")
        return value.detach() if value.requires_grad else value
    try:
        array = np.asarray(value)
        array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
        # Torch warns of read-only arrays, but a merge never writes to its inputs.
        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError):
        raise RefusedError(f"{quote(key)} is not an array of numbers") from None


def from_tensors(tensors: Tensors, like: Any) -> Any:
    """Put ``tensors`` in the form and key order of the model ``like``. For bytes, return a dict."""

    def convert(key: object, original: object) -> Any:
        tensor = tensors[str(key)]
        return tensor if isinstance(original, Tensor) else tensor.cpu().numpy()

    if isinstance(like, bytes):
        return dict(tensors)
    if isinstance(like, Mapping):
        return {key: convert(key, value) for key, value in like.items()}
    if isinstance(like, list | tuple) and _is_list_of_arrays(like):
        return [convert(index, value) for index, value in enumerate(like)]
    return convert("", like)


def _is_list_of_arrays(items: list[Any] | tuple[Any, ...]) -> bool:
    return not items or isinstance(items[0], Tensor | np.ndarray)
