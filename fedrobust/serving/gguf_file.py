"""Write a merged model as a GGUF file, which llama.cpp and Ollama load.

The ``gguf`` package knows the format and each tensor's name. This file adds what it does not: which
sizes llama.cpp reads, and the two places where llama.cpp lays a weight out in another way. It takes
only models that llama.cpp computes exactly as transformers does.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fedrobust.errors import InputError, quote
from fedrobust.serving.gguf_vocabulary import OTHER_WAY, add_vocabulary
from fedrobust.serving.merged import MergedModel

_LLAMA = gguf.MODEL_ARCH.LLAMA
_GEMMA3 = gguf.MODEL_ARCH.GEMMA3
_ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": _GEMMA3,
}
"""llama.cpp's architecture, by the ``model_type`` of a model's text layers."""
_FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}
_GEMMA3_WINDOW_PERIOD = 6
"""In llama.cpp, every sixth layer of Gemma 3 sees the whole context."""
_GEMMA3_27B_LAYERS = 62
"""By this depth llama.cpp knows the one Gemma 3 that scales its attention in another way."""


def write_gguf(merged: MergedModel, path: Path) -> None:
    """Write the model's text layers, tokenizer and chat template to ``path``."""
    config = merged.skeleton.config.get_text_config()
    if config.model_type not in _ARCHITECTURES:
        _refuse(f"its type is {quote(config.model_type)}, and not {', '.join(_ARCHITECTURES)}")
    architecture = _ARCHITECTURES[config.model_type]

    # A file's list of tensors comes before their values, so the values wait in a second file.
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    with closing(writer), tempfile.TemporaryFile(dir=path.parent) as waiting_values:
        writer.temp_file = waiting_values  # type: ignore[assignment]
        writer.add_file_type(_FILE_TYPES[merged.dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_sampling_temp(0.0)
        _add_sizes(writer, config)
        if architecture == _GEMMA3:
            _add_gemma3_attention(writer, config)
        else:
            _add_llama_attention(writer, config, architecture)
        add_vocabulary(writer, merged.encoder, config.vocab_size)
        for name, weight in _text_weights(merged, architecture):
            _add_weight(writer, name, weight)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"This model cannot be exported as GGUF, since {cause}. {OTHER_WAY}")


# What llama.cpp reads in place of config.json


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_llama_attention(
    writer: gguf.GGUFWriter, config: Any, architecture: gguf.MODEL_ARCH
) -> None:
    """For Llama and its like. llama.cpp gives them no sliding window, so the context ends there."""
    if config.hidden_act != "silu":
        _refuse(f"its activation is {quote(config.hidden_act)}")
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(window, config.max_position_embeddings))

    rope = config.rope_parameters
    if rope["rope_type"] == "llama3" and architecture == _LLAMA:
        # llama.cpp takes this scaling as a tensor: what each frequency is divided by.
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        _add_weight(writer, "rope_freqs.weight", plain / scaled)
        rope = rope | {"rope_type": "default"}
    _add_rope(writer, rope)


def _add_gemma3_attention(writer: gguf.GGUFWriter, config: Any) -> None:
    query_scale = _head_width(config)
    if config.num_hidden_layers == _GEMMA3_27B_LAYERS:
        query_scale = config.hidden_size // config.num_attention_heads
    has_usual_windows = all(
        (kind == "full_attention") == (number % _GEMMA3_WINDOW_PERIOD == 0)
        for number, kind in enumerate(config.layer_types, start=1)
    )
    if config.query_pre_attn_scalar != query_scale or not has_usual_windows:
        _refuse("its attention is not that of a published Gemma 3")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_sliding_window(config.sliding_window)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    _add_rope(writer, config.rope_parameters["full_attention"])


def _add_rope(writer: gguf.GGUFWriter, rope: dict[str, Any]) -> None:
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] != "default":
        _refuse(f"it scales its positions by {quote(rope['rope_type'])}")


# Weights


def _text_weights(
    merged: MergedModel, architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, Tensor]]:
    """Each weight as llama.cpp names it and lays it out. A vision tower is left out."""
    model = merged.skeleton
    config = model.config.get_text_config()
    gguf_names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    module_names = {module: name for name, module in model.named_modules()}
    decoder = f"{module_names[model.get_decoder()]}."
    for part in merged.parts():
        for name in list(part):
            weight = part.pop(name)
            if not name.startswith((decoder, "lm_head.")):
                continue
            gguf_name = gguf_names.get_name(name.replace(decoder, "model."), (".weight", ".bias"))
            if gguf_name is None:
                _refuse(f"llama.cpp has no place for its weight {quote(name)}")
            if architecture == _LLAMA and (".q_proj." in name or ".k_proj." in name):
                weight = _interleave_halves(weight, _head_width(config))
            if architecture == _GEMMA3 and name.endswith("norm.weight"):
                weight = weight.float() + 1  # transformers adds this as it computes
            yield gguf_name, weight


def _interleave_halves(weight: Tensor, head_width: int) -> Tensor:
    """Reorder each head's rows for llama.cpp's Llama, which rotates neighbouring features.

    transformers rotates each feature in a head's first half with one in its second half.
    """
    return weight.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _add_weight(writer: gguf.GGUFWriter, name: str, weight: Tensor) -> None:
    if weight.ndim == 1:  # llama.cpp takes norms and biases only in float32
        weight = weight.float()
    weight = weight.contiguous()
    if weight.dtype == torch.bfloat16:  # which NumPy lacks
        raw_bytes = weight.view(torch.uint8).numpy()
        writer.add_tensor(name, raw_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, weight.numpy())
