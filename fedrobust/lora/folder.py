"""Read PEFT adapter folders, as people publish them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrobust.errors import RefusedError, quote
from fedrobust.lora import experts
from fedrobust.lora.state_dicts import (
    decode,
    factor_pairs,
    module_of,
    require_plain_products,
)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

MAX_CONFIG_BYTES = 1 << 20
MAX_WEIGHT_BYTES = 1 << 34

_WRAPPERS = re.compile(r"^(?:base_model\.model\.|base_model\.|module\.|_orig_mod\.)+")
_ADAPTER_NAME = re.compile(r"(lora_(?:embedding_)?[AB])(?:\.(?!weight$|bias$)[^.]+)?")
_SAVED_MODULE = re.compile(r"\.modules_to_save(?:\.[^.]+(?=\.))?")
_PLAIN_PATTERN = re.compile(r"\^?(?:[\w.-]|\\\.)+\$?")
_ORDINARY_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_OTHER_METHODS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "layer replication",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "a LoRA bias",
    "arrow_config": "Arrow routing",
    "use_bdlora": "block-diagonal LoRA",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
}


@dataclass(frozen=True, eq=False)
class Folder:
    """An adapter with its keys in PEFT's standard spelling. Its values are not checked yet."""

    config: Mapping[str, Any]
    tensors: dict[str, Tensor]
    scales: dict[str, float]
    """What multiplies ``B·A``, for each ``A`` key."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """For each module that adapts a raw parameter, that parameter's name. If it holds experts,
    ``tensors`` has a pair for each."""

    @property
    def base_model(self) -> str | None:
        name = self.config.get("base_model_name_or_path")
        return name if isinstance(name, str) and name else None


def read_folder(path: Path) -> Folder:
    """Raises :class:`RefusedError` for what is not plain LoRA in safetensors."""
    config = _read_config(path)
    if not (path / WEIGHTS).exists() and any(path.glob("adapter_model.*")):
        raise RefusedError(
            f"it has no {WEIGHTS}, only a pickle file, and loading one can run code; "
            "ask its owner to save it as safetensors"
        )
    stored = decode(_read(path / WEIGHTS, MAX_WEIGHT_BYTES))
    if any("lora_magnitude_vector" in key for key in stored):
        raise RefusedError("it uses DoRA, which is not a sum of LoRA products")
    require_plain_products(stored)
    tensors: dict[str, Tensor] = {}
    # Once embeddings are resized, PEFT saves a module twice, and also the one that it replaced.
    for key in (key for key in stored if ".original_module." not in key):
        if _standard(key) in tensors and ".lora_" in key:
            raise RefusedError("it holds several adapters in one file")
        tensors[_standard(key)] = stored[key]
    if not (pairs := factor_pairs(tensors)):
        raise RefusedError("it holds no LoRA factors")
    parameters = _parameters(config, {module_name(key): tensors[key] for key in pairs})
    scales, counts = dict[str, float](), dict[str, int]()
    for key in pairs:
        name = parameters.get(module := module_name(key), module)
        count, scale = _stacking(config, name, tensors[key], raw=module in parameters)
        if count > 1 or experts.is_stacked(module):
            counts[key] = count
            scales |= {experts.key_of(key, expert): scale for expert in range(count)}
        else:
            scales[key] = scale
    return Folder(config, experts.unstacked(tensors, counts), scales, parameters)


def module_name(key: str) -> str:
    """The base model's name for the module that an ``A`` key adapts."""
    return module_of(key).removeprefix(PREFIX)


def _read(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise RefusedError(f"it has no {path.name}, so it is not a PEFT adapter folder")
        if path.stat().st_size > limit:
            raise RefusedError(f"oversize: {path.name} is over {limit:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise RefusedError(f"{path.name} cannot be read: {error.strerror}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(_read(path / CONFIG, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{CONFIG} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise RefusedError(f"{CONFIG} is not a JSON object")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise RefusedError(f"it is a {quote(kind)} adapter, not LoRA")
    for key, method in _OTHER_METHODS.items():
        if config.get(key):
            raise RefusedError(f"it uses {method}, which is not a sum of LoRA products")
    if (start := config.get("init_lora_weights", True)) not in _ORDINARY_STARTS:
        raise RefusedError(
            f"it was initialised with {quote(start)}, which changes the base model; "
            "convert it to plain LoRA with PEFT"
        )
    return config


def _standard(key: str) -> str:
    key = _ADAPTER_NAME.sub(r"\1", _SAVED_MODULE.sub("", key))
    return PREFIX + _WRAPPERS.sub("", key)


def _parameters(config: Mapping[str, Any], factors: Mapping[str, Tensor]) -> dict[str, str]:
    """By module, the raw parameter that it adapts. Its keys do not name that.

    PEFT wraps a module once for each of its parameters, in the order that they were declared, so
    the first lies under the most ``base_layer``. In transformers, experts declare ``down`` last.
    """
    targets = config.get("target_parameters") or []
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise RefusedError("target_parameters is not a list of names")
    names = defaultdict[str, set[str]](set)
    for owner, _, name in (target.rpartition(".") for target in targets):
        names[owner].add(name)
    wrappers = defaultdict[str, list[str]](list)
    for module in sorted(factors, key=len, reverse=True) if targets else ():
        wrappers[module.replace(".base_layer", "")].append(module)
    found: dict[str, str] = {}
    for owner, modules in wrappers.items():
        path = owner.split(".")
        own = {name for at in range(len(path)) for name in names.get(".".join(path[at:]), ())}
        own |= names[""] if experts.is_stacked(owner) else set()
        if own and len(own) != len(modules):
            raise RefusedError(f"target_parameters does not match the factors of {quote(owner)}")
        ordered = sorted(own, key=lambda name: ("down" in name, name))
        found |= {module: f"{owner}.{name}" for module, name in zip(modules, ordered, strict=False)}
    return found


def _stacking(config: Mapping[str, Any], name: str, a: Tensor, *, raw: bool) -> tuple[int, float]:
    """How many products ``a`` holds, which is one but for a ``raw`` parameter, and their scale."""
    rank = _for_module(config, "rank_pattern", name, config.get("r", 8))
    alpha = _for_module(config, "alpha_pattern", name, config.get("lora_alpha", 8))
    count = len(a) / rank if a.ndim >= 2 and isinstance(rank, int | float) and rank else 0
    if count not in range(1, experts.MAX_EXPERTS + 1 if raw else 2):
        raise RefusedError(
            f"{CONFIG} gives {quote(name)} rank {quote(rank)}, "
            f"and its factor has shape {quote(tuple(a.shape))}"
        )
    if not isinstance(alpha, int | float) or not 0 < alpha < torch.finfo(torch.float32).max:
        raise RefusedError(f"lora_alpha is {quote(alpha)}, not a positive number")
    return int(count), alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(config: Mapping[str, Any], name: str, module: str, default: Any) -> Any:
    patterns = config.get(name) or {}
    if not isinstance(patterns, dict):
        raise RefusedError(f"{name} is not a JSON object")
    return next((value for key, value in patterns.items() if _matches(key, module)), default)


def _matches(pattern: str, module: str) -> bool:
    """As PEFT matches. Patterns are regexes, so any that could run long is refused."""
    if not _PLAIN_PATTERN.fullmatch(pattern) and (
        len(pattern) > 200
        or sum(map(pattern.count, "*+?{(")) > 4
        or re.search(r"\)[*+{]|\\\d", pattern)
    ):
        raise RefusedError(f"the pattern {quote(pattern)} is too intricate to run safely")
    try:
        return re.match(rf"(.*\.)?({pattern})$", module[-200:]) is not None
    except (re.error, OverflowError):
        raise RefusedError(f"the pattern {quote(pattern)} is not a regular expression") from None
