"""Write a merged model as the folder that ``save_pretrained`` would, a shard at a time."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from fedrobust.data.tokens import Encoder
from fedrobust.serving.checkpoint import as_saved
from fedrobust.serving.merged import MergedModel
from fedrobust.training.loading import model_file
from fedrobust.training.settings import ModelSettings

_SHARD_BYTES = 64 << 20
"""Parts are held until they come to this much, and are then written as one file."""
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def write_transformers_folder(merged: MergedModel, base: ModelSettings, folder: Path) -> None:
    """Write the weights, the configuration and the tokenizer into ``folder``."""
    _write_weights(merged, folder)
    config = merged.skeleton.config
    config.architectures = [type(merged.skeleton).__name__]
    config.dtype = merged.dtype
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    config.save_pretrained(folder)
    _generation_config(merged.encoder).save_pretrained(folder)
    merged.encoder.tokenizer.save_pretrained(folder)

    is_multimodal = config.get_text_config() is not config
    if is_multimodal:  # servers cannot load such a model without its processor
        for name in _PROCESSOR_FILES:
            if path := model_file(base.name, base.revision, name):
                shutil.copyfile(path, folder / name)


def _write_weights(merged: MergedModel, folder: Path) -> None:
    keys_by_file: dict[Path, list[str]] = {}
    total_bytes = 0
    for shard in _shards(merged):
        path = folder / f"{len(keys_by_file)}.safetensors"
        save_file(shard, path, metadata={"format": "pt"})
        keys_by_file[path] = list(shard)
        total_bytes += _byte_count(shard)
        shard.clear()  # or it would be held while the next is made

    if len(keys_by_file) == 1:
        path.rename(folder / SAFE_WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    for number, (path, keys) in enumerate(keys_by_file.items(), start=1):
        name = f"model-{number:05}-of-{len(keys_by_file):05}.safetensors"
        path.rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(f"{json.dumps(index, indent=2)}\n")


def _shards(merged: MergedModel) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for part in merged.parts():
        shard |= {key: value.contiguous() for key, value in as_saved(merged.skeleton, part).items()}
        part.clear()
        if _byte_count(shard) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _byte_count(weights: dict[str, Tensor]) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _generation_config(encoder: Encoder) -> Any:
    """Settings under which plain transformers decodes greedily, and stops where fedrobust does."""
    tokenizer = encoder.tokenizer
    pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
    return transformers.GenerationConfig(
        do_sample=False,  # or a pipeline samples, by its own default
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(encoder.stop_tokens),
        pad_token_id=pad_token_id,
    )
