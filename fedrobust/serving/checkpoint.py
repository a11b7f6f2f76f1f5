"""Read a base model a part at a time, with the values that ``load_model`` would give it.

A *part* is one layer, or all that lies outside the layers, such as the embeddings. Each is loaded
into a skeleton by transformers' own loader, which renames, fuses and quantises weights as usual::

    checkpoint = Checkpoint(settings)
    for part in checkpoint.parts:
        checkpoint.load(part)
        weights = checkpoint.take()

``from_pretrained`` cannot load a part, so this file calls the steps inside it. transformers does
not promise to keep those, and no other file uses them.
"""

import json
import re
from collections import defaultdict
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from fedrobust.errors import InputError, quote
from fedrobust.training import quantisation
from fedrobust.training.loading import load_config, loading, model_file, skeleton_of
from fedrobust.training.settings import ModelSettings

Part = dict[Path, list[str]]
"""The keys to read from each file."""

_LAYER = re.compile(r".*?\.\d+\.")
"""Matches a key up to its layer's number."""
_ON_CPU = {"": "cpu"}


class Checkpoint:
    """A base model's files, and a skeleton that holds one part of them at a time."""

    def __init__(self, settings: ModelSettings, dtype: torch.dtype) -> None:
        self._name = settings.name
        config = load_config(settings.name, settings.revision)
        options = quantisation.loading_options(config, settings, dtype)
        with loading(settings.name):
            quantiser, config, _ = get_hf_quantizer(
                config, options.get("quantization_config"), _ON_CPU, True, {}
            )
            self.model = skeleton_of(config, dtype)
            self.model.generation_config = _generation_config(self.model, settings)
            self.parts = _parts(_weight_files(settings))
            """The part outside the layers comes first."""

        weight_names = list(self.model.state_dict())
        self.transposed = {
            f"{name}.weight"
            for name, module in self.model.named_modules()
            if isinstance(module, Conv1D)
        }
        """The weights that are stored as [inputs, outputs], as in GPT-2. Most are the reverse."""
        self._not_taken = {name for name, _ in self.model.named_parameters()}

        if quantiser:
            quantisation.require_widenable(quantiser.quantization_config)
            with loading(settings.name):
                quantiser.preprocess_model(self.model, dtype=dtype, device_map=_ON_CPU)
        self._placeholders = {name: self._weight(name) for name in weight_names}
        self._how_to_load = LoadStateDictConfig(
            device_map=_ON_CPU,
            dtype=dtype,
            dtype_plan=self.model._get_dtype_plan(dtype),
            hf_quantizer=quantiser,
            weight_mapping=get_model_conversion_mapping(self.model, None, quantiser),
        )

    def load(self, part: Part) -> None:
        """Put the part's weights into ``model``."""
        with loading(self._name), ExitStack() as open_files:
            stored: dict[str, Any] = {}
            for path, keys in part.items():
                file = open_files.enter_context(safe_open(path, "pt", backend="pread"))
                stored |= {key: file.get_slice(key) for key in keys}
            convert_and_load_state_dict_in_model(self.model, stored, self._how_to_load)
        for name, other_name in self.model.all_tied_weights_keys.items():
            self._tie(name, other_name)

    def take(self) -> dict[str, Tensor]:
        """Move the loaded weights out of ``model``, unquantised. Tied weights are one object."""
        weights = {}
        for name, placeholder in self._placeholders.items():
            if not self._weight(name).is_meta:
                weights[name] = self._unquantised(name)
                self._set_weight(name, placeholder)
        self._not_taken -= weights.keys()
        return weights

    def require_all_taken(self) -> None:
        """Call this after the last part. transformers would draw a missing weight at random."""
        if self._not_taken:
            raise self.missing_weight_error(min(self._not_taken))

    def missing_weight_error(self, name: str) -> InputError:
        return InputError(
            f"The files of the model {quote(self._name, 200)} have no {quote(name)} that fits its "
            "config.json. Download it again, or name a whole copy with --model."
        )

    def _tie(self, name: str, other_name: str) -> None:
        """A checkpoint may hold either of two tied weights, or both. If they differ, both stay."""
        weight = self._weight(name)
        other = self._weight(other_name)
        if other.is_meta:
            if not weight.is_meta:
                self._set_weight(other_name, weight)
        elif weight.is_meta or torch.equal(weight, other):
            self._set_weight(name, other)

    def _unquantised(self, name: str) -> Tensor:
        weight = self._weight(name)
        widened = quantisation.widened_weight(self._owner(name), weight)
        if widened is None:
            return weight.requires_grad_(False)
        if name in self.transposed:  # bitsandbytes keeps a row for each output
            widened = widened.T
        return widened.to(self._how_to_load.dtype)

    def _weight(self, name: str) -> Tensor:
        return attrgetter(name)(self.model)

    def _set_weight(self, name: str, weight: Tensor) -> None:
        setattr(self._owner(name), name.rpartition(".")[2], weight)

    def _owner(self, name: str) -> torch.nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])


def as_saved(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole parts of ``model``, under the names and in the layout that ``save_pretrained`` uses."""
    model._weight_conversions = None  # the architecture's own, and not those that quantised it
    return revert_weight_conversion(model, weights)


def _generation_config(model: Any, settings: ModelSettings) -> Any:
    path = model_file(settings.name, settings.revision, GENERATION_CONFIG_NAME)
    if path is None:
        return model.generation_config
    return transformers.GenerationConfig.from_pretrained(path.parent)


def _weight_files(settings: ModelSettings) -> list[Path]:
    """The model's safetensors files, which are downloaded if need be."""

    def find(file: str) -> Path:
        path = model_file(settings.name, settings.revision, file)
        if path is None:
            raise FileNotFoundError(f"it has no {file}.")
        return path

    index = model_file(settings.name, settings.revision, SAFE_WEIGHTS_INDEX_NAME)
    if index is None or model_file(settings.name, settings.revision, SAFE_WEIGHTS_NAME):
        return [find(SAFE_WEIGHTS_NAME)]
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [find(shard) for shard in sorted(shards)]


def _parts(files: list[Path]) -> list[Part]:
    parts_by_layer = defaultdict[str, Part](dict, {"": {}})
    for path in files:
        with safe_open(path, "pt", backend="pread") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                layer = _LAYER.match(key)
                part = parts_by_layer[layer.group() if layer else ""]
                part.setdefault(path, []).append(key)
    return list(parts_by_layer.values())
