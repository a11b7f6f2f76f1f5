"""Load a base model, with no pickle and no remote code."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from fedrobust.errors import InputError, first_line, quote
from fedrobust.training import quantisation
from fedrobust.training.memory import Footprint
from fedrobust.training.placement import Placement
from fedrobust.training.revisions import is_local, require_access
from fedrobust.training.settings import ModelSettings


def model_file(name: str, revision: str | None, file: str) -> Path | None:
    """One of a model's small files, from its folder or the hub. None if it has no such file."""
    found = transformers.utils.cached_file(
        name,
        file,
        revision=revision,
        local_files_only=is_local(name),
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def load_skeleton(name: str, revision: str | None) -> Any:
    """The model's modules with no weights, for a coordinator, which needs only their shapes."""
    with loading(name):
        config = _config(name, revision)
        with torch.device("meta"):
            return _loader(config).from_config(config, trust_remote_code=False)


def checkpoint_modules(model: Any, name: str, revision: str) -> list[str]:
    """If ``model`` is only the text part of a multimodal checkpoint, the modules of the whole."""
    if not model.config.base_config_key:
        return []
    with loading(name):
        config = _config(name, revision)
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return []
        with torch.device("meta"):
            whole = transformers.AutoModelForImageTextToText.from_config(config)
    return [module for module, _ in whole.named_modules()]


def placement_of(settings: ModelSettings) -> Placement:
    several = "," in settings.device
    footprint = Footprint.of(load_skeleton(settings.name, settings.revision)) if several else None
    return Placement.of(settings, footprint)


def load_model(settings: ModelSettings) -> Any:
    placement, name = placement_of(settings), settings.name
    device_map: object = str(placement.own[0])
    if placement.own[1:]:
        skeleton = load_skeleton(name, settings.revision)
        device_map = placement.device_map(skeleton, decoder_layers(skeleton)[0])
    with loading(name):
        config = _config(name, settings.revision)
    options = quantisation.options(config, settings, placement.dtype)
    with loading(name):
        model = _loader(config).from_pretrained(
            name,
            revision=settings.revision,
            local_files_only=(local := is_local(name)),
            adapter_kwargs={"local_files_only": local},
            dtype=placement.dtype,
            device_map=device_map,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            **options,
        )
    quantisation.keep_differentiable(model)
    if settings.four_bit:
        quantisation.note_uncovered(model)
    return model.eval()


def usable_length(model: Any, settings: ModelSettings) -> int:
    return min(settings.max_length, positions(model) or settings.max_length)


def positions(model: Any) -> int | None:
    """How many tokens the model says that it takes."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def rope_switch(model: Any) -> float:
    """How many tokens a pass may have before the model turns to other rotary frequencies.

    LongRoPE, as in Phi-3, chooses them for a whole pass by its longest row.
    """
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    long = [kind for kind in kinds if kind.get("rope_type") == "longrope"]
    return min((kind["original_max_position_embeddings"] for kind in long), default=math.inf)


def decoder_layers(model: Any) -> tuple[str, torch.nn.ModuleList]:
    """The stack of transformer blocks, and its name."""
    stacks = [pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.ModuleList)]
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    if not stacks:
        raise InputError("The model has no stack of layers to adapt. Choose another model.name.")
    text = set(model.get_decoder().modules())  # a vision tower may be as deep
    return max(stacks, key=lambda pair: (len(pair[1]) == depth, pair[1] in text, len(pair[1])))


def _config(name: str, revision: str | None) -> Any:
    return transformers.AutoConfig.from_pretrained(
        name, revision=revision, local_files_only=is_local(name), trust_remote_code=False
    )


def _loader(config: Any) -> Any:
    """Some multimodal models, such as Qwen3-VL, have no class for text alone."""
    kind = type(config)
    whole = kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    if whole and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Whatever goes wrong in here is reported as a fault of the model ``name``."""
    if name.startswith(("/", ".")) and not os.path.isdir(name):  # noqa: PTH112
        raise InputError(f"Cannot load the model {quote(name, 200)}: there is no such folder.")
    # For good, since some architectures ask the hub for a kernel only when they first run.
    os.environ["USE_HUB_KERNELS"] = "NO"
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or the hub is asked to convert pickles
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            f"The model {quote(name, 200)} does not fit in the GPU's memory. Set model.four_bit, "
            "or name several cards in model.device. `fedrobust doctor` says what fits."
        ) from None
    except Exception as error:  # the hub, the parsers and each architecture raise their own kinds
        require_access(name, error)
        raise InputError(
            f"Cannot load the model {quote(name, 200)}: {first_line(error)}\n"
            "Name a causal language "
            "model with safetensors weights, on the hub or in a folder."
        ) from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
