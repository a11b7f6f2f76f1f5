"""Write a PEFT folder that any loader reads correctly: one rank, one scale, and keys that fit.

``plain_config`` makes the config for some tensors, and ``folder_files`` returns the folder's files
as bytes. The caller writes them to disk.
"""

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
"""A config key of fedrobust's own, which says that the adapter was trained on 4-bit weights."""
BASE_NOTE = "base_model.json"
"""The file that holds ``FOUR_BIT`` in a folder, since PEFT warns of unknown keys in its config."""


def folder_files(
    config: Mapping[str, Any], tensors: Tensors, template: str | None = None
) -> dict[str, bytes]:
    """The content of a PEFT folder, by file name, with a chat ``template`` if one is given.

    The tensors get the names and the rank that ``config`` gives them. The weights come last, so a
    folder that has its weights file is complete.
    """
    tensors = match_module_names(tensors, config["target_modules"])
    if not config["rank_pattern"]:
        tensors = _pad_to_rank(tensors, config["r"])
    tensors = experts.restack(tensors)

    contents = {}
    if template:
        contents["chat_template.jinja"] = template.encode()
    peft_config = dict(config)
    if peft_config.pop(FOUR_BIT, False):
        contents[BASE_NOTE] = f"{json.dumps({FOUR_BIT: True})}\n".encode()
    contents[CONFIG] = f"{json.dumps(peft_config, indent=2)}\n".encode()
    contents[WEIGHTS] = encode(tensors)
    return contents


def plain_config(
    tensors: Tensors,
    scale: float,
    base_model: str | None,
    parameters: Mapping[str, str] | None = None,
    **extra: Any,
) -> dict[str, Any]:
    """The PEFT config of ``tensors``, with one rank for all modules, and each module named in full.

    vLLM and llama.cpp do not read ``alpha_pattern``. So every module gets the largest rank, and
    ``lora_alpha / r`` is then the scale of each.

    ``parameters`` is as in ``Folder``. ``extra`` adds keys to the config, or replaces them.
    """
    a_keys = list(factor_pairs(tensors))
    rank = max(len(tensors[key]) for key in a_keys)
    modules = {module_name(experts.stacked_key(key)) for key in a_keys}
    targets = {"target_modules": sorted(modules.difference(parameters or ()))}
    if parameters:
        targets["target_parameters"] = sorted(parameters.values())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        **targets,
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


def match_module_names(values: Mapping[str, T], modules: Collection[str]) -> dict[str, T]:
    """Add or remove ``language_model.`` in each key of ``values``, to match ``modules``.

    A multimodal checkpoint's own class keeps its text layers under ``language_model``. The class
    that loads only the text layers does not. Loaders silently skip keys that do not fit.
    """
    by_text_only_name = {_text_only_name(module): module for module in modules}

    def rename(key: str) -> str:
        module, separator, factor = key.removeprefix(PREFIX).partition(".lora_")
        wanted = by_text_only_name.get(_text_only_name(module), module)
        return key if wanted == module else PREFIX + wanted + separator + factor

    return {rename(key): value for key, value in values.items()}


def _text_only_name(module: str) -> str:
    return module.replace("language_model.", "")


def _pad_to_rank(tensors: Tensors, rank: int) -> Tensors:
    """Raise every module to ``rank`` without changing its product.

    The new columns of ``B`` are zero. The new rows of ``A`` are random, so that they can train.
    """
    padded = dict(tensors)
    generator = torch.Generator().manual_seed(0)
    for a_key, b_key in factor_pairs(tensors).items():
        a, b = tensors[a_key], tensors[b_key]
        missing = rank - len(a)
        if missing > 0:
            noise = torch.randn(missing, *a.shape[1:], generator=generator)
            new_rows = noise / math.sqrt(3 * a[0].numel())  # the scale of PEFT's fresh A
            new_columns = b.new_zeros(len(b), missing, *b.shape[2:])
            padded[a_key] = torch.cat([a, new_rows.to(a)])
            padded[b_key] = torch.cat([b, new_columns], dim=1)
    return padded
