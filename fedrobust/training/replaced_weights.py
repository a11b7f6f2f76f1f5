"""Apply what a PEFT folder holds besides LoRA on linear modules.

That is LoRA on embeddings, and whole weights such as PEFT's ``modules_to_save``. These cannot be
trained here, so they are written into the base model, to answer with it or to export it.
"""

from typing import Any

import torch
from torch import Tensor

from fedrobust.errors import InputError, quote
from fedrobust.lora.folder import PREFIX, Folder
from fedrobust.lora.state_dicts import Tensors, factor_pairs

_BASE_LAYER = ".base_layer"
"""In a key, this marks the base model's own weight, which PEFT saved from under a LoRA module."""


def linear_factors(tensors: Tensors) -> dict[str, Tensor]:
    """The LoRA factors of linear modules among ``tensors``."""
    factors = {}
    for a_key, b_key in factor_pairs(tensors).items():
        if not _is_embedding_factor(a_key):
            factors[a_key] = tensors[a_key]
            factors[b_key] = tensors[b_key]
    return factors


@torch.no_grad()
def replace_weights(model: Any, folder: Folder) -> None:
    """Change ``model`` in place. As in PEFT, a weight that is tied to another changes alone.

    An export loads a model in parts, so weights that are not loaded are skipped.
    """
    parameters = model.named_parameters(remove_duplicate=False)
    not_loaded = {name for name, parameter in parameters if parameter.is_meta}
    tensors = {
        key: tensor for key, tensor in folder.tensors.items() if _weight_name(key) not in not_loaded
    }
    pairs = factor_pairs(tensors)
    whole_keys = tensors.keys() - {*pairs, *pairs.values()}
    _apply_whole_weights(
        model,
        {key.removeprefix(PREFIX): tensors[key] for key in whole_keys},
        keeps_tie=bool(folder.config.get("ensure_weight_tying")),
    )
    for a_key, b_key in pairs.items():
        if _is_embedding_factor(a_key):
            name = _weight_name(a_key)
            change = folder.scales[a_key] * (tensors[b_key].float() @ tensors[a_key].float()).T
            _replace_weight(model, name, _find_weight(model, name, change).cpu() + change)


def untie(model: Any) -> None:
    """Make the embeddings and the output layer be saved and loaded apart."""
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


def _weight_name(key: str) -> str:
    """The base model's name for the weight that one of an adapter's tensors changes."""
    name, is_factor, _ = key.removeprefix(PREFIX).replace(_BASE_LAYER, "").partition(".lora_")
    return f"{name}.weight" if is_factor else name


def _is_embedding_factor(key: str) -> bool:
    return "lora_embedding" in key


def _apply_whole_weights(model: Any, weights: dict[str, Tensor], *, keeps_tie: bool) -> None:
    """With ``keeps_tie``, new embeddings become the output layer too, unless that is given."""
    module_names = {module: name for name, module in model.named_modules()}
    embeddings_name = f"{module_names[model.get_input_embeddings()]}.weight"
    head_name = f"{module_names[model.get_output_embeddings()]}.weight"
    for key, tensor in weights.items():
        if key.replace(_BASE_LAYER, "") in (embeddings_name, head_name):  # tokens may be added
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    if keeps_tie and embeddings_name in weights:
        weights.setdefault(head_name, weights[embeddings_name])

    # The base model's own weights go first, and are copied in place, so that they stay tied.
    for key, tensor in weights.items():
        if _BASE_LAYER in key:
            _find_weight(model, key.replace(_BASE_LAYER, ""), tensor).copy_(tensor)
    for key, tensor in weights.items():
        if _BASE_LAYER not in key:
            _replace_weight(model, key, tensor)


def _replace_weight(model: Any, name: str, tensor: Tensor) -> None:
    """Give one module a new parameter. Any module that was tied to it keeps the old one."""
    old = _find_weight(model, name, tensor)
    if torch.equal(old, tensor.to(old)):
        return
    if old is model.get_input_embeddings().weight:
        untie(model)
    module_path, _, attribute = name.rpartition(".")
    new = torch.nn.Parameter(tensor.to(old), requires_grad=False)
    setattr(model.get_submodule(module_path), attribute, new)


def _find_weight(model: Any, name: str, replacement: Tensor) -> Tensor:
    """The parameter ``name``. Raises ``InputError`` unless it has the replacement's shape."""
    weight = dict(model.named_parameters(remove_duplicate=False)).get(name)
    if weight is None or weight.shape != replacement.shape:
        raise InputError(
            f"The adapter holds {quote(name)}, and this model has no such weight of that shape. "
            "Name its base model, unquantised, with --model."
        )
    return weight
