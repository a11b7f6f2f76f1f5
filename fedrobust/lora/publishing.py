"""Write a PEFT folder that any loader reads rightly: one rank, one scale, and keys that fit."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch

from fedrobust.lora import experts
from fedrobust.lora.folder import CONFIG, PREFIX, WEIGHTS, module_name
from fedrobust.lora.state_dicts import Tensors, encode, factor_pairs

T = TypeVar("T")

FOUR_BIT = "four_bit"
"""In a config, says that the adapter was trained on 4-bit weights. PEFT warns of keys that it does
not know, so in a folder it stands in ``BASE_NOTE``."""
BASE_NOTE = "base_model.json"


def folder_files(
    config: Mapping[str, Any], tensors: Tensors, template: str | None = None
) -> dict[str, bytes]:
    """The content of a PEFT folder, by file name. The weights come last, to mark it as whole.

    The tensors get the names and the rank that ``config`` gives them.
    """
    tensors = renamed(tensors, config["target_modules"])
    if not config["rank_pattern"]:
        tensors = _padded(tensors, config["r"])
    tensors = experts.restacked(tensors)
    contents = {"chat_template.jinja": template.encode()} if template else {}
    config = dict(config)
    if config.pop(FOUR_BIT, False):
        contents[BASE_NOTE] = f"{json.dumps({FOUR_BIT: True})}\n".encode()
    contents[CONFIG] = f"{json.dumps(config, indent=2)}\n".encode()
    return contents | {WEIGHTS: encode(tensors)}


def plain_config(
    tensors: Tensors,
    scale: float,
    base_model: str | None,
    parameters: Mapping[str, str] | None = None,
    **extra: Any,
) -> dict[str, Any]:
    """The PEFT config of ``tensors``, naming each module in full.

    All modules get the largest rank, so ``lora_alpha / r`` is the scale of each. vLLM and llama.cpp
    read no ``alpha_pattern``.
    """
    pairs = factor_pairs(tensors)
    rank = max(len(tensors[key]) for key in pairs)
    modules = {module_name(experts.whole_key(key)) for key in pairs}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "target_modules": sorted(modules.difference(parameters or ())),
        **({"target_parameters": sorted(parameters.values())} if parameters else {}),
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": {},
        "alpha_pattern": {},
        "inference_mode": True,
        **extra,
    }


def exact_config(tensors: Tensors, scale: float, base_model: str | None) -> dict[str, Any]:
    """As :func:`plain_config`, but each module keeps its own rank."""
    ranks = {module_name(key): len(tensors[key]) for key in factor_pairs(tensors)}
    alphas = {name: scale * rank for name, rank in ranks.items()}
    return plain_config(tensors, scale, base_model, rank_pattern=ranks, alpha_pattern=alphas)


def renamed(values: Mapping[str, T], modules: Collection[str]) -> dict[str, T]:
    """``values``, with each factor's key spelt as ``modules`` spell its module.

    A multimodal checkpoint's own class keeps its text layers under ``language_model``, and the
    class that loads only those does not. Loaders pass over keys that do not fit, without a word.
    """
    own = {name.replace("language_model.", ""): name for name in modules}

    def spelt(key: str) -> str:
        module, found, rest = key.removeprefix(PREFIX).partition(".lora_")
        name = own.get(module.replace("language_model.", ""), module)
        return key if name == module else PREFIX + name + found + rest

    return {spelt(key): value for key, value in values.items()}


def _padded(tensors: Tensors, rank: int) -> Tensors:
    """The same products at ``rank``. New rows of ``A`` are not zero, so that they can train."""
    padded, noise = dict(tensors), torch.Generator().manual_seed(0)
    for key, other in factor_pairs(tensors).items():
        a, b = tensors[key], tensors[other]
        if (missing := rank - len(a)) > 0:
            rows = torch.randn(missing, *a.shape[1:], generator=noise) / math.sqrt(3 * a[0].numel())
            padded[key] = torch.cat([a, rows.to(a)])
            padded[other] = torch.cat([b, b.new_zeros(len(b), missing, *b.shape[2:])], dim=1)
    return padded
