"""Read a PEFT adapter folder that someone else has published, without trusting it.

``read_folder`` returns the config, the tensors under PEFT's standard keys, and each module's scale.
It refuses pickle files, oversize files, and variants of LoRA that are not plain products ``B·A``.
Each ``RefusedError`` holds a reason that can follow the folder's name, such as "it uses DoRA".
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrobust.errors import RefusedError, quote
from fedrobust.lora import experts
from fedrobust.lora.state_dicts import decode, factor_pairs, module_of, require_plain_products

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""What PEFT puts before the base model's own name for a module."""

MAX_CONFIG_BYTES = 1 << 20
MAX_WEIGHT_BYTES = 1 << 34

# What training code leaves in keys: wrappers' prefixes, and the adapter's name, such as "default".
_WRAPPER_PREFIXES = re.compile(r"^(?:base_model\.model\.|base_model\.|module\.|_orig_mod\.)+")
_FACTOR_WITH_ADAPTER_NAME = re.compile(r"(lora_(?:embedding_)?[AB])(?:\.(?!weight$|bias$)[^.]+)?")
_MODULES_TO_SAVE = re.compile(r"\.modules_to_save(?:\.[^.]+(?=\.))?")

_PLAIN_PATTERN = re.compile(r"\^?(?:[\w.-]|\\\.)+\$?")
"""A pattern for modules that is only a dotted name, and so is safe to run at any length."""

_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of ``init_lora_weights`` that leave the base model as it is."""

_UNSUPPORTED_METHODS = {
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
"""Each method's name, by the config key that switches it on."""


@dataclass(frozen=True, eq=False)
class Folder:
    """An adapter with its keys in PEFT's standard spelling. Its values are not checked yet."""

    config: Mapping[str, Any]
    tensors: dict[str, Tensor]
    """Stacked experts are split, so that each expert has a pair of factors."""
    scales: dict[str, float]
    """What multiplies ``B·A``, for each ``A`` key."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """For each module that adapts one of ``target_parameters``, that parameter's full name."""

    @property
    def base_model(self) -> str | None:
        name = self.config.get("base_model_name_or_path")
        return name if isinstance(name, str) and name else None


def read_folder(path: Path) -> Folder:
    """Read an adapter. Raises :class:`RefusedError` unless it is plain LoRA in safetensors."""
    config = _read_config(path)
    tensors = _read_tensors(path)
    a_keys = list(factor_pairs(tensors))
    if not a_keys:
        raise RefusedError("it holds no LoRA factors")
    parameters = _adapted_parameters(config, [module_name(key) for key in a_keys])

    scales: dict[str, float] = {}
    expert_counts: dict[str, int] = {}
    for key in a_keys:
        module = module_name(key)
        target = parameters.get(module, module)
        max_count = experts.MAX_EXPERTS if module in parameters else 1
        count, scale = _count_and_scale(config, target, tensors[key], max_count)
        if count > 1 or experts.is_stacked(module):
            expert_counts[key] = count
            for expert in range(count):
                scales[experts.expert_key(key, expert)] = scale
        else:
            scales[key] = scale
    return Folder(config, experts.unstack(tensors, expert_counts), scales, parameters)


def module_name(key: str) -> str:
    """The base model's name for the module that an ``A`` key adapts."""
    return module_of(key).removeprefix(PREFIX)


def _read_file(path: Path, max_bytes: int) -> bytes:
    try:
        if not path.is_file():
            raise RefusedError(f"it has no {path.name}, so it is not a PEFT adapter folder")
        if path.stat().st_size > max_bytes:
            raise RefusedError(f"oversize: {path.name} is over {max_bytes:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise RefusedError(f"{path.name} cannot be read: {error.strerror}") from None


def _read_config(folder: Path) -> dict[str, Any]:
    """Parse the config, and refuse any method but plain LoRA."""
    try:
        config = json.loads(_read_file(folder / CONFIG, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{CONFIG} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise RefusedError(f"{CONFIG} is not a JSON object")

    peft_type = config.get("peft_type", "LORA")
    if peft_type != "LORA":
        raise RefusedError(f"it is a {quote(peft_type)} adapter, not LoRA")
    for key, method in _UNSUPPORTED_METHODS.items():
        if config.get(key):
            raise RefusedError(f"it uses {method}, which is not a sum of LoRA products")
    initialisation = config.get("init_lora_weights", True)
    if initialisation not in _PLAIN_INITIALISATIONS:
        raise RefusedError(
            f"it was initialised with {quote(initialisation)}, which changes the base model; "
            "convert it to plain LoRA with PEFT"
        )
    return config


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    """Read the weights file, and put its tensors under PEFT's standard keys."""
    if not (folder / WEIGHTS).exists() and any(folder.glob("adapter_model.*")):
        raise RefusedError(
            f"it has no {WEIGHTS}, only a pickle file, and loading one can run code; "
            "ask its owner to save it as safetensors"
        )
    stored = decode(_read_file(folder / WEIGHTS, MAX_WEIGHT_BYTES))
    if any("lora_magnitude_vector" in key for key in stored):
        raise RefusedError("it uses DoRA, which is not a sum of LoRA products")
    require_plain_products(stored)

    # Once embeddings are resized, PEFT saves that module twice, and also the module it replaced.
    # So a repeated key is an error only for a factor, and the replaced module is skipped.
    tensors: dict[str, Tensor] = {}
    for key, tensor in stored.items():
        if ".original_module." in key:
            continue
        standard_key = _standard_key(key)
        if standard_key in tensors and ".lora_" in key:
            raise RefusedError("it holds several adapters in one file")
        tensors[standard_key] = tensor
    return tensors


def _standard_key(key: str) -> str:
    key = _MODULES_TO_SAVE.sub("", key)
    key = _FACTOR_WITH_ADAPTER_NAME.sub(r"\1", key)
    return PREFIX + _WRAPPER_PREFIXES.sub("", key)


def _adapted_parameters(config: Mapping[str, Any], modules: Collection[str]) -> dict[str, str]:
    """Match each LoRA module with the raw parameter in ``target_parameters`` that it adapts.

    The tensors' keys do not name the parameter. PEFT wraps the parameter's owner once for each
    adapted parameter, in the order in which they were declared. So the first parameter's factors
    lie under the most levels of ``base_layer``. In transformers, experts declare ``down`` last.
    """
    targets = config.get("target_parameters") or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise RefusedError("target_parameters is not a list of names")
    if not targets:
        return {}

    names_by_path = defaultdict[str, set[str]](set)
    for target in targets:
        path, _, name = target.rpartition(".")
        names_by_path[path].add(name)

    wrappers_by_owner = defaultdict[str, list[str]](list)  # the innermost wrapper comes first
    for module in sorted(dict.fromkeys(modules), key=len, reverse=True):
        wrappers_by_owner[module.replace(".base_layer", "")].append(module)

    parameters = {}
    for owner, wrappers in wrappers_by_owner.items():
        names = _targeted_names(owner, names_by_path)
        if not names:
            continue
        if len(names) != len(wrappers):
            raise RefusedError(f"target_parameters does not match the factors of {quote(owner)}")
        declared_order = sorted(names, key=lambda name: ("down" in name, name))
        for wrapper, name in zip(wrappers, declared_order, strict=True):
            parameters[wrapper] = f"{owner}.{name}"
    return parameters


def _targeted_names(owner: str, names_by_path: Mapping[str, set[str]]) -> set[str]:
    """The names of the targeted parameters of ``owner``. A target may give any end of its path."""
    parts = owner.split(".")
    paths = [".".join(parts[start:]) for start in range(len(parts))]
    if experts.is_stacked(owner):
        paths.append("")  # a target with no path at all is taken to mean the experts
    return {name for path in paths for name in names_by_path.get(path, ())}


def _count_and_scale(
    config: Mapping[str, Any], target: str, a: Tensor, max_count: int
) -> tuple[int, float]:
    """How many products are stacked in the factor ``a`` of ``target``, and their LoRA scale."""
    rank = _setting_for(target, config, "rank_pattern", default=config.get("r", 8))
    alpha = _setting_for(target, config, "alpha_pattern", default=config.get("lora_alpha", 8))

    has_rank = a.ndim >= 2 and isinstance(rank, int | float) and rank != 0
    count = len(a) / rank if has_rank else 0
    if count not in range(1, max_count + 1):  # which also refuses a fraction
        raise RefusedError(
            f"{CONFIG} gives {quote(target)} rank {quote(rank)}, "
            f"and its factor has shape {quote(tuple(a.shape))}"
        )
    if not isinstance(alpha, int | float) or not 0 < alpha < torch.finfo(torch.float32).max:
        raise RefusedError(f"lora_alpha is {quote(alpha)}, not a positive number")
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return int(count), alpha / divisor


def _setting_for(target: str, config: Mapping[str, Any], table: str, default: Any) -> Any:
    """The value of the first pattern in ``config[table]`` that matches ``target``."""
    patterns = config.get(table) or {}
    if not isinstance(patterns, dict):
        raise RefusedError(f"{table} is not a JSON object")
    for pattern, value in patterns.items():
        if _matches(pattern, target):
            return value
    return default


def _matches(pattern: str, target: str) -> bool:
    """Match a pattern as PEFT does. It is an untrusted regex, and is refused if it may be slow."""
    if not _PLAIN_PATTERN.fullmatch(pattern) and _may_run_long(pattern):
        raise RefusedError(f"the pattern {quote(pattern)} is too intricate to run safely")
    try:
        return re.match(rf"(.*\.)?({pattern})$", target[-200:]) is not None
    except (re.error, OverflowError):
        raise RefusedError(f"the pattern {quote(pattern)} is not a regular expression") from None


def _may_run_long(pattern: str) -> bool:
    operator_count = sum(pattern.count(operator) for operator in "*+?{(")
    has_repeated_group_or_backreference = bool(re.search(r"\)[*+{]|\\\d", pattern))
    return len(pattern) > 200 or operator_count > 4 or has_repeated_group_or_backreference
