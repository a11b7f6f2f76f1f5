"""Load a base model, with no pickle and no remote code, and read facts from its configuration.

``load_model`` gives the model with its weights, and ``load_skeleton`` only its shapes.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from fedrobust.errors import InputError, first_line, quote
from fedrobust.training import quantisation
from fedrobust.training.memory import Footprint
from fedrobust.training.placement import Placement
from fedrobust.training.revisions import is_local, require_access
from fedrobust.training.settings import ModelSettings


class DecoderLayers(NamedTuple):
    """A model's stack of transformer blocks."""

    name: str
    """Its path in the model, such as ``model.layers``."""
    layers: torch.nn.ModuleList


def model_file(name: str, revision: str | None, file: str) -> Path | None:
    """One of a model's small files, from its folder or the hub. None if it has no such file."""
    path = transformers.utils.cached_file(
        name,
        file,
        revision=revision,
        local_files_only=is_local(name),
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def load_skeleton(name: str, revision: str | None) -> Any:
    """The model's modules with no weights, for a coordinator, which needs only their shapes."""
    config = load_config(name, revision)
    with loading(name):
        return skeleton_of(config, config.dtype)


def skeleton_of(config: Any, dtype: torch.dtype | None) -> Any:
    with torch.device("meta"):
        return _loader(config).from_config(config, dtype=dtype, trust_remote_code=False)


def checkpoint_modules(model: Any, name: str, revision: str) -> list[str]:
    """The module names of a multimodal checkpoint, of which ``model`` is only the text part.

    Empty for any other model.
    """
    if not model.config.base_config_key:
        return []
    config = load_config(name, revision)
    with loading(name):
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return []
        with torch.device("meta"):
            multimodal = transformers.AutoModelForImageTextToText.from_config(config)
    return [module_name for module_name, _ in multimodal.named_modules()]


def placement_of(settings: ModelSettings) -> Placement:
    """The devices and the dtype that the model of ``settings`` gets."""
    footprint = None
    if "," in settings.device:  # with several devices, the model's size decides how they share it
        footprint = Footprint.of(load_skeleton(settings.name, settings.revision))
    return Placement.of(settings, footprint)


def load_model(settings: ModelSettings) -> Any:
    """Load the base model onto its devices, in evaluation mode."""
    name = settings.name
    placement = placement_of(settings)
    device_map: object = str(placement.local[0])
    if len(placement.local) > 1:
        skeleton = load_skeleton(name, settings.revision)
        device_map = placement.device_map(skeleton, decoder_layers(skeleton).name)
    config = load_config(name, settings.revision)
    quantisation_options = quantisation.loading_options(config, settings, placement.dtype)
    with loading(name):
        local_files_only = is_local(name)
        model = _loader(config).from_pretrained(
            name,
            revision=settings.revision,
            local_files_only=local_files_only,
            adapter_kwargs={"local_files_only": local_files_only},
            dtype=placement.dtype,
            device_map=device_map,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            **quantisation_options,
        )
    quantisation.keep_differentiable(model)
    if settings.four_bit:
        quantisation.warn_of_fused_experts(model)
    return model.eval()


def usable_length(model: Any, settings: ModelSettings) -> int:
    """``model.max_length``, or the model's context length if that is shorter."""
    return min(settings.max_length, context_length(model) or settings.max_length)


def context_length(model: Any) -> int | None:
    """How many tokens the model says that it takes, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def rope_switch(model: Any) -> float:
    """How many tokens a pass may have before the model turns to other rotary frequencies.

    LongRoPE, as in Phi-3, chooses them for a whole pass by its longest row. Any other model never
    switches, and gets infinity.
    """
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    nested = [value for value in parameters.values() if isinstance(value, dict)]
    lengths = [
        rope["original_max_position_embeddings"]
        for rope in (parameters, *nested)
        if rope.get("rope_type") == "longrope"
    ]
    return min(lengths, default=math.inf)


def decoder_layers(model: Any) -> DecoderLayers:
    """Find the transformer blocks among the model's lists of modules.

    It prefers a list of the configured depth, then one in the text decoder, then the longest.
    """
    candidates = [
        DecoderLayers(name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    ]
    if not candidates:
        raise InputError("The model has no stack of layers to adapt. Choose another model.name.")
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    text_modules = set(model.get_decoder().modules())  # a vision tower may be as deep

    def preference(candidate: DecoderLayers) -> tuple[bool, bool, int]:
        layers = candidate.layers
        return len(layers) == depth, layers in text_modules, len(layers)

    return max(candidates, key=preference)


def load_config(name: str, revision: str | None) -> Any:
    with loading(name):
        return transformers.AutoConfig.from_pretrained(
            name, revision=revision, local_files_only=is_local(name), trust_remote_code=False
        )


def _loader(config: Any) -> Any:
    """The auto class to load with. Some multimodal models, such as Qwen3-VL, have none for text."""
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not has_text_class and not config.is_encoder_decoder and is_multimodal:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Wrap a call that loads from the model ``name``, so that any error is an ``InputError``."""
    if name.startswith(("/", ".")) and not os.path.isdir(name):  # noqa: PTH112
        raise InputError(f"Cannot load the model {quote(name, 200)}: there is no such folder.")
    # These stay set, since some architectures ask the hub for a kernel only when they first run.
    os.environ["USE_HUB_KERNELS"] = "NO"
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or the hub is asked to convert pickles
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            f"The model {quote(name, 200)} does not fit in the GPU's memory. Set model.four_bit, "
            "or name several GPUs in model.device. `fedrobust doctor` says what fits."
        ) from None
    except Exception as error:  # the hub, the parsers and each architecture raise their own kinds
        require_access(name, error)
        raise InputError(
            f"Cannot load the model {quote(name, 200)}: {first_line(error)}\n"
            "Name a causal language model with safetensors weights, on the hub or in a folder."
        ) from error
    finally:
        if had_progress_bars:
            transformers.logging.enable_progress_bar()
