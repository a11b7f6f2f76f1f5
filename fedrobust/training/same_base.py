"""Refuse an adapter on another base model than its own. Many models have the same shapes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fedrobust.errors import InputError, quote
from fedrobust.lora import base_models
from fedrobust.training.revisions import FOLDER, revision_of

_ROUNDING = 2**-6
"""Saving a model in a smaller dtype changes no weight by more than this share."""


def require_same_base(
    adapter: object, config: Mapping[str, Any], name: str, revision: str | None
) -> None:
    """``config`` is the PEFT config of ``adapter``, which is about to be put on model ``name``.

    A copy, a quantised copy or a moved folder is the same base. Weights decide where both models
    are on this machine, and otherwise their names do.
    """
    trained_on, recorded = config.get("base_model_name_or_path"), config.get("revision")
    if not (isinstance(trained_on, str) and trained_on) or (trained_on == name and not recorded):
        return
    revision = revision_of(name, revision)
    same = _same_weights(_weight_files(trained_on, recorded), _weight_files(name, revision))
    if same is None and str(recorded).startswith(FOLDER) and revision.startswith(FOLDER):
        same = recorded == revision
    if same is None:
        known = [trained_on, name]
        same = base_models.identity(trained_on, known) == base_models.identity(name, known)
    if not same:
        raise InputError(
            f"{adapter} was trained on {quote(trained_on, 200)}, and {quote(name, 200)} is another "
            "model, on which it would give wrong answers. Name its own base model. A copy of that "
            "is accepted if the original is on this machine too, or if its folder has the model's "
            "name."
        )


def _weight_files(name: str, revision: object) -> list[Path]:
    """The model's safetensors files. Empty, unless this very revision is on this machine."""
    from huggingface_hub import snapshot_download

    folder = None
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        has_changed = str(revision).startswith(FOLDER) and revision != revision_of(name, None)
        folder = None if has_changed else name
    else:
        with suppress(OSError, ValueError):
            wanted = revision if isinstance(revision, str) else None
            folder = snapshot_download(
                name, revision=wanted, allow_patterns="*.safetensors", local_files_only=True
            )
    return sorted(Path(folder).glob("*.safetensors")) if folder else []


def _same_weights(theirs: list[Path], ours: list[Path]) -> bool | None:
    """None if the two have no weights to compare."""
    one, other = _first_rows(theirs), _first_rows(ours)
    common = [key for key in one.keys() & other.keys() if one[key].shape == other[key].shape]
    if not common:
        return None
    return all(torch.allclose(one[key], other[key], rtol=_ROUNDING, atol=1e-5) for key in common)


def _first_rows(files: list[Path]) -> dict[str, torch.Tensor]:
    """Of each weight that is not quantised."""
    rows = {}
    for file in files:
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is not a dict)
                part = tensors.get_slice(key)
                if part.get_dtype() in ("F32", "F16", "BF16") and part.get_shape():
                    rows[key] = part[:1].float()
    return rows
