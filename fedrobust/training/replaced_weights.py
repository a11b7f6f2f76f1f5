"""Apply what a PEFT folder holds besides LoRA on linear modules: embeddings and whole weights."""

from typing import Any

import torch
from torch import Tensor

from fedrobust.errors import InputError, quote
from fedrobust.lora.folder import PREFIX, Folder, module_name
from fedrobust.lora.state_dicts import Tensors, factor_pairs

_UNDER_LORA = ".base_layer"


def linear_factors(tensors: Tensors) -> dict[str, Tensor]:
    pairs = factor_pairs(tensors).items()
    return {key: tensors[key] for a, b in pairs if "lora_embedding" not in a for key in (a, b)}


@torch.no_grad()
def replace_weights(model: Any, folder: Folder) -> None:
    """Change ``model`` in place. As in PEFT, a weight that is tied to another changes alone."""
    tensors, pairs = folder.tensors, factor_pairs(folder.tensors)
    whole = {
        key.removeprefix(PREFIX): tensors[key] for key in tensors.keys() - {*pairs, *pairs.values()}
    }
    names = {module: name for name, module in model.named_modules()}
    embeddings = f"{names[model.get_input_embeddings()]}.weight"
    head = f"{names[model.get_output_embeddings()]}.weight"
    for key, tensor in whole.items():
        if key.replace(_UNDER_LORA, "") in (embeddings, head):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    if folder.config.get("ensure_weight_tying") and embeddings in whole:
        whole.setdefault(head, whole[embeddings])
    for key, tensor in whole.items():
        if _UNDER_LORA in key:  # the base model's own weight, which stays tied
            _weight(model, key.replace(_UNDER_LORA, ""), tensor).copy_(tensor)
    for key, tensor in whole.items():
        if _UNDER_LORA not in key:
            _replace(model, key, tensor)
    for a, b in pairs.items():
        if "lora_embedding" in a:
            name = f"{module_name(a)}.weight"
            change = folder.scales[a] * (tensors[b].float() @ tensors[a].float()).T
            _replace(model, name, _weight(model, name, change).cpu() + change)


def _replace(model: Any, name: str, tensor: Tensor) -> None:
    old = _weight(model, name, tensor)
    if torch.equal(old, tensor.to(old)):
        return
    if old is model.get_input_embeddings().weight:
        untie(model)
    module, _, kind = name.rpartition(".")
    new = torch.nn.Parameter(tensor.to(old), requires_grad=False)
    setattr(model.get_submodule(module), kind, new)


def untie(model: Any) -> None:
    """So that the embeddings and the output layer are saved and loaded apart."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _weight(model: Any, name: str, like: Tensor) -> Tensor:
    weight = dict(model.named_parameters(remove_duplicate=False)).get(name)
    if weight is None or weight.shape != like.shape:
        raise InputError(
            f"The adapter holds {quote(name)}, and this model has no such weight of that shape. "
            "Name its base model, unquantised, with --model."
        )
    return weight
