"""Put LoRA modules into a model, and draw or load the adapter that a run starts from."""

import math
from pathlib import Path
from types import MethodType
from typing import Any

import peft
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fedrobust import seeds
from fedrobust.errors import InputError, RefusedError, quote, suggest
from fedrobust.lora.folder import Folder, module_name, read_folder
from fedrobust.lora.publishing import plain_config, renamed
from fedrobust.lora.state_dicts import Tensors, factor_pairs
from fedrobust.training.loading import checkpoint_modules, decoder_layers
from fedrobust.training.quantisation import import_bitsandbytes, widen
from fedrobust.training.replaced_weights import linear_factors, untie
from fedrobust.training.same_base import require_same_base
from fedrobust.training.settings import LoraSettings

_USUAL = ["q_proj", "v_proj", "o_proj", "down_proj"]
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def read_start(path: str, *, trains: bool = True) -> Folder:
    """The adapter that a model is loaded with. One that ``trains`` must be plain linear LoRA."""
    try:
        folder = read_folder(Path(path))
    except RefusedError as refusal:
        raise InputError(f"The adapter {path} cannot be used: {refusal}.") from None
    if folder.parameters:
        raise InputError(
            f"The adapter {path} has LoRA on experts (target_parameters), and only linear "
            "modules are adapted here. Merge it into its base model with PEFT, and name the result."
        )
    others = folder.tensors.keys() - linear_factors(folder.tensors).keys()
    if trains and others:
        raise InputError(
            f"The adapter {path} holds {quote(min(others))}, and only LoRA on linear modules is "
            "trained here. Run `fedrobust export` on it, and name the result in model.name."
        )
    return folder


def read_first(path: str, model: str, revision: str | None) -> Folder:
    """The ``model.adapter`` of a run that begins, which must have been made for its base model."""
    folder = read_start(path)
    require_same_base(path, folder.config, model, revision)
    return folder


def attach(model: Any, lora: LoraSettings, start: Folder | None) -> dict[str, torch.nn.Parameter]:
    """Add LoRA to ``model`` in place. Returns its float32 factors under their saved names."""
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    if start is None:
        ranks = dict.fromkeys(_targets(model, list(linear), lora), lora.rank)
    else:
        tensors = renamed(linear_factors(start.tensors), linear)
        ranks = {module_name(key): len(tensors[key]) for key in factor_pairs(tensors)}
        if missing := ranks.keys() - linear.keys():
            raise InputError(
                f"model.adapter adapts {quote(min(missing))}, which this model does not have. "
                f"Set model.name to its base model, {quote(start.base_model)}."
            )
    if not ranks:  # an adapter of embeddings alone
        ranks = dict.fromkeys(_targets(model, list(linear), lora)[:1], 1)
    config = peft.LoraConfig(
        target_modules=sorted(ranks),
        rank_pattern=ranks,
        alpha_pattern={name: lora.scale * rank for name, rank in ranks.items()},
        fan_in_fan_out=any(isinstance(linear[name], Conv1D) for name in ranks),
    )
    with torch.random.fork_rng(devices=[]):  # PEFT draws factors, which are replaced anyway
        import_bitsandbytes()
        wrapped = peft.get_peft_model(model, config)
    model.eval()
    for name in ranks:
        module = model.get_submodule(name)
        vars(module)["forward"] = MethodType(_forward, module)
    factors = {n.replace(".default", ""): p for n, p in wrapped.named_parameters() if "lora_" in n}
    return dict(sorted(factors.items()))


def _forward(module: Any, given: Tensor) -> Tensor:
    """PEFT's forward pass for plain LoRA, with the scale and the sum inside the last product.

    The factors are cast to the model's dtype, as under autocast. PEFT casts the input to float32
    instead, and that copy of every module's input is kept for the backward pass.
    """
    rows = given.flatten(0, -2)
    frozen = module.base_layer(rows)
    a, b = (each["default"].weight.to(frozen.dtype) for each in (module.lora_A, module.lora_B))
    total = torch.addmm(frozen, rows.to(a.dtype) @ a.T, b.T, alpha=module.scaling["default"])
    return total.unflatten(0, given.shape[:-1])


def peft_config(
    model: Any, factors: Tensors, scale: float, name: str, revision: str
) -> dict[str, Any]:
    """It names modules as the checkpoint's own class does, which is what a server loads."""
    factors = renamed(factors, checkpoint_modules(model, name, revision))
    transposed = any(getattr(part, "fan_in_fan_out", False) for part in model.modules())
    return plain_config(factors, scale, name, revision=revision, fan_in_fan_out=transposed)


@torch.no_grad()
def merged(model: Any) -> Any:
    """``model`` with its LoRA modules added into its weights, and then taken out.

    Quantised weights are widened first, since rounding them again would lose the adapter's change.
    """
    adapted = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    for name, module in adapted.items():
        model.set_submodule(name, module.get_base_layer())
    widen(model)
    for name, module in adapted.items():
        plain = model.get_submodule(name)
        if plain.weight is model.get_input_embeddings().weight:
            untie(model)
        total = plain.weight + module.get_delta_weight("default")
        plain.weight = torch.nn.Parameter(total.to(plain.weight.dtype), requires_grad=False)
    return model


def fresh_adapter(like: Tensors, seed: int) -> dict[str, Tensor]:
    """``B = 0``, and ``A`` as PEFT draws it."""
    adapter = {key: torch.zeros(tensor.shape) for key, tensor in like.items()}
    for key in factor_pairs(like):
        bound = 1 / math.sqrt(like[key].shape[1])
        stream = torch.Generator().manual_seed(seeds.derive(seed, "lora", key))
        adapter[key].uniform_(-bound, bound, generator=stream)
    return adapter


def loaded_adapter(like: Tensors, start: Folder, scale: float) -> dict[str, Tensor]:
    """The factors of ``start``, restated at ``scale``."""
    modules = list(map(module_name, factor_pairs(like)))
    tensors, scales = renamed(start.tensors, modules), renamed(start.scales, modules)
    if not linear_factors(tensors):
        return fresh_adapter(like, 0)
    adapter = {key: tensors[key].float() for key in like}
    for a, b in factor_pairs(like).items():
        adapter[b] = adapter[b] * (scales[a] / scale)
    for key, tensor in adapter.items():
        if tensor.shape != like[key].shape or not tensor.isfinite().all():
            raise InputError(
                f"model.adapter does not fit this model: {quote(key)} has the wrong shape or is "
                f"not finite. Set model.name to its base model, {quote(start.base_model)}."
            )
    return adapter


def _targets(model: Any, linear: list[str], lora: LoraSettings) -> list[str]:
    stack, layers = decoder_layers(model)
    top = range(len(layers))[-lora.top_layers :]
    inside = [name for name in linear if name.startswith(tuple(f"{stack}.{i}." for i in top))]
    kinds = {name.rpartition(".")[2] for name in inside}
    wanted = lora.modules or (_USUAL if kinds.issuperset(_USUAL) else ["all-linear"])
    unusable = _unusable_kinds(model, kinds)
    if wanted == ["all-linear"]:
        return [name for name in inside if name.rpartition(".")[2] not in unusable]
    for kind in wanted:
        if kind in unusable:
            raise InputError(
                f"lora.modules: this model's {quote(kind)} cannot be adapted. Leave it out."
            )
        if not any(name.endswith(f".{kind}") for name in inside):
            raise InputError(
                f"lora.modules: the model has no {quote(kind)}. {suggest(kind, kinds)}"
            )
    return [name for name in inside if name.endswith(tuple(f".{kind}" for kind in wanted))]


def _unusable_kinds(model: Any, kinds: set[str]) -> set[str]:
    """Mamba layers read these modules' weights without calling them, and so would skip LoRA."""
    is_mamba = model.config.model_type in _MAMBAS or "dt_proj" in kinds
    return {"out_proj", "dt_proj"} if is_mamba else set()
