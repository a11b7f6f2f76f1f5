"""State dicts: which keys are LoRA factors, and how tensors become bytes on disk and on the wire.

``encode`` and ``decode`` convert between tensors and safetensors bytes.

A transport says how a round's adapters travel. Under ``float32``, whole adapters go both ways.
Under ``bf16`` and ``int8``, a member gets a bf16 copy of the model, and sends back only its change.
That change is added to the coordinator's float32 model, so rounding never builds up::

    coordinator: outbound  →  member: widened, train, pack  →  coordinator: unpack
"""

import re
from collections.abc import Collection, Mapping
from typing import Literal

import safetensors.torch
import torch
from torch import Tensor

from fedrobust.errors import RefusedError, quote

Tensors = Mapping[str, Tensor]
TransportName = Literal["float32", "bf16", "int8"]

_FACTOR_A = re.compile(r"(?P<head>(?:^|\.)lora_(?:embedding_)?)A(?=\.|$)")
_EXTRA_LORA_TENSOR = re.compile(r"(?:^|\.)(lora_(?!(?:embedding_)?[AB]\b|magnitude_vector\b)\w+)")
"""A ``lora_…`` tensor that is neither a factor nor DoRA's magnitudes."""
_METHOD_BY_TENSOR = {"lora_E": "AdaLoRA", "lora_diag": "KaSA"}

_UNIT_SUFFIX = ":unit"
"""Under ``int8``, each tensor's quantisation step is sent under its key with this suffix."""


def factor_pairs(keys: Collection[str]) -> dict[str, str]:
    """Map each ``A`` key to its ``B`` key, in sorted order. An ``A`` with no ``B`` is left out."""
    pairs = {}
    for key in sorted(keys):
        b_key, replacements = _FACTOR_A.subn(r"\g<head>B", key, count=1)
        if replacements and b_key in keys:
            pairs[key] = b_key
    return pairs


def module_of(key: str) -> str:
    """The path of the module that an ``A`` key adapts."""
    return _FACTOR_A.split(key, maxsplit=1)[0]


def require_plain_products(keys: Collection[str]) -> None:
    """Refuse a method, such as AdaLoRA, that keeps further tensors beside ``A`` and ``B``.

    A merge factors each product anew, and those tensors would not fit the new factors.
    """
    modules = {module_of(key) for key in factor_pairs(keys)}
    for key in keys:
        match = _EXTRA_LORA_TENSOR.search(key)
        if match and key[: match.start()] in modules:
            tensor_name = match[1]
            method = _METHOD_BY_TENSOR.get(tensor_name, "another method")
            raise RefusedError(
                f"it uses {method} ({quote(tensor_name)}), which is not a plain LoRA product. With "
                "'flat:' before the rule, its tensors are merged as they are"
            )


def encode(tensors: Tensors) -> bytes:
    """Serialise as safetensors. The same tensors give the same bytes, whatever their order."""
    prepared = {}
    seen_storages = set[int]()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses two tensors that share memory.
        prepared[key] = tensor.clone() if storage in seen_storages else tensor
        seen_storages.add(storage)
    return safetensors.torch.save(prepared, metadata={"format": "pt"})


def decode(payload: bytes) -> dict[str, Tensor]:
    """Parse untrusted safetensors bytes. The keys come back sorted."""
    try:
        tensors = safetensors.torch.load(payload)
    except Exception as error:  # a hostile header can raise anything from the parser or from torch
        raise RefusedError("the bytes are not a safetensors file") from error
    # Copies are aligned alike on every load, which keeps floating-point results repeatable.
    return {key: tensors.pop(key).clone() for key in sorted(tensors)}


def encode_for_members(transport: TransportName, model: bytes) -> bytes:
    """Convert the encoded model to the bytes that members are sent."""
    if transport == "float32":
        return model
    return encode({key: tensor.bfloat16() for key, tensor in decode(model).items()})


def decode_as_float32(model: bytes) -> dict[str, Tensor]:
    """Decode a model that a member was sent, as float32 tensors to train from."""
    return {key: tensor.float() for key, tensor in decode(model).items()}


def pack(transport: TransportName, start: Tensors, trained: Tensors) -> bytes:
    """Encode what a member sends back after it has trained from ``start``."""
    if transport == "float32":
        return encode(trained)
    packed = {}
    for key, tensor in trained.items():
        change = tensor.float()
        if key in start and start[key].shape == tensor.shape:  # an attacker's tensor may not fit
            change = change - start[key]
        if transport == "bf16":
            packed[key] = change.bfloat16()
        else:
            unit = change.abs().max().clamp(min=1e-30) / 127
            packed[key] = (change / unit).round().to(torch.int8)
            packed[key + _UNIT_SUFFIX] = unit
    return encode(packed)


def unpack(transport: TransportName, base: Tensors, payload: bytes) -> dict[str, Tensor]:
    """Rebuild a member's adapter from its untrusted bytes. It has still to pass admission."""
    sent = decode(payload)
    if transport == "float32":
        return sent
    dtype = torch.bfloat16 if transport == "bf16" else torch.int8
    expected = {key: (tensor.shape, dtype) for key, tensor in base.items()}
    if transport == "int8":
        expected |= {key + _UNIT_SUFFIX: (torch.Size(), torch.float32) for key in base}
    received = {key: (tensor.shape, tensor.dtype) for key, tensor in sent.items()}
    if received != expected:
        raise RefusedError(f"its keys, shapes or dtypes are not those of a change in {transport}")
    return {key: base[key] + sent[key].float() * sent.get(key + _UNIT_SUFFIX, 1) for key in base}
