"""Quantised base models: 4-bit NF4 on request, and checkpoints that come quantised."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from fedrobust.errors import InputError, quote
from fedrobust.training.devices import dtype_name
from fedrobust.training.memory import fused_expert_weights
from fedrobust.training.settings import ModelSettings

_LOG = logging.getLogger("fedrobust")


def loading_options(config: Any, settings: ModelSettings, dtype: torch.dtype) -> dict[str, Any]:
    """The quantisation arguments of ``from_pretrained``.

    MXFP4 has no backward pass, so such weights are widened (dequantised) as they load.
    """
    if settings.four_bit or stored_method(config):
        import_bitsandbytes()
    if stored_method(config) == "mxfp4":
        cause = f"The model {quote(settings.name, 200)} is stored in MXFP4, which cannot be trained"
        if settings.four_bit:
            raise InputError(f"{cause} or turned into NF4. Leave model.four_bit out to widen it.")
        _LOG.warning("%s, so it is widened as it loads. `fedrobust doctor` gives its size.", cause)
        return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    if not settings.four_bit:
        return {}
    if not find_spec("bitsandbytes"):
        raise InputError("model.four_bit needs bitsandbytes: pip install 'fedrobust[4bit]'")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": nf4}


def stored_method(config: Any) -> str | None:
    """How a checkpoint's weights are quantised, if they are."""
    quantisation = getattr(config, "quantization_config", None) or {}
    return quantisation.get("quant_method")


def require_widenable(config: Any) -> None:
    """Refuse a quantisation whose weights neither loading nor ``widened_weight`` turns back."""
    if config.quant_method != "bitsandbytes" and not getattr(config, "dequantize", False):
        raise InputError(
            "transformers cannot widen this model's quantised weights, so nothing can be merged "
            "into them. Serve the adapter beside it, or name the unquantised model with --model."
        )


def widened_weight(module: Any, weight: torch.Tensor) -> torch.Tensor | None:
    """Dequantise a weight of ``module``. None if bitsandbytes has not quantised it."""
    if not type(weight).__module__.startswith("bitsandbytes"):
        return None
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    return dequantize_bnb_weight(weight, getattr(module, "state", None))


def keep_differentiable(model: Any) -> None:
    """Stop bitsandbytes from repacking weights for a CPU kernel that passes no gradient back."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def warn_of_fused_experts(model: Any) -> None:
    """Say what stays unquantised: bitsandbytes replaces modules, and fused experts are none."""
    expert_bytes = sum(weight.nbytes for weight in fused_expert_weights(model))
    if expert_bytes:
        _LOG.warning(
            "model.four_bit does not cover this model's fused experts. They stay in %s, and take "
            "%.3g GB.",
            dtype_name(model.dtype),
            expert_bytes / 1e9,
        )


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without letting it ask the hub for a kernel.

    On some CPUs it does that on import, through the ``kernels`` package. PEFT would import it
    anyway, so call this first.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None  # makes its import fail
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
