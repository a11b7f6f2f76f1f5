"""Refuse to put an adapter on a base model that it was not trained on.

Many models have the same shapes, so such an adapter would load, and then give wrong answers.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from fedrobust.errors import InputError, quote
from fedrobust.lora import base_models
from fedrobust.training.revisions import FOLDER_REVISION_PREFIX, revision_of

_ROUNDING = 2**-6
"""Saving a model in a smaller dtype changes no weight by more than this share."""


def require_same_base(
    adapter: object, config: Mapping[str, Any], name: str, revision: str | None
) -> None:
    """Raise ``InputError`` unless the model ``name`` is the base in the adapter's PEFT ``config``.

    ``adapter`` names the adapter in the message.

    A copy, a quantised copy or a moved folder is the same base. Weights decide where both models
    are on this machine, and otherwise their names do.
    """
    trained_on = config.get("base_model_name_or_path")
    trained_revision = config.get("revision")
    if not isinstance(trained_on, str) or not trained_on:
        return  # the adapter does not say
    if trained_on == name and not trained_revision:
        return
    if not _is_same_model(trained_on, trained_revision, name, revision_of(name, revision)):
        raise InputError(
            f"{adapter} was trained on {quote(trained_on, 200)}, and {quote(name, 200)} is another "
            "model, on which it would give wrong answers. Name its own base model. A copy of that "
            "is accepted if the original is on this machine too, or if its folder has the model's "
            "name."
        )


def _is_same_model(trained_on: str, trained_revision: object, name: str, revision: str) -> bool:
    """Decide by the best evidence that there is: weights, then folders' hashes, then names."""
    same_weights = _same_weights(
        _weight_files(trained_on, trained_revision), _weight_files(name, revision)
    )
    if same_weights is not None:
        return same_weights
    if str(trained_revision).startswith(FOLDER_REVISION_PREFIX) and revision.startswith(
        FOLDER_REVISION_PREFIX
    ):
        return trained_revision == revision
    names = [trained_on, name]
    return base_models.identity(trained_on, names) == base_models.identity(name, names)


def _weight_files(name: str, revision: object) -> list[Path]:
    """The model's safetensors files. Empty, unless this very revision is on this machine."""
    from huggingface_hub import snapshot_download

    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        if str(revision).startswith(FOLDER_REVISION_PREFIX) and revision != revision_of(name, None):
            return []  # the folder's weights have changed
        folder = name
    else:
        try:
            folder = snapshot_download(
                name,
                revision=revision if isinstance(revision, str) else None,
                allow_patterns="*.safetensors",
                local_files_only=True,
            )
        except (OSError, ValueError):
            return []
    return sorted(Path(folder).glob("*.safetensors"))


def _same_weights(files: list[Path], other_files: list[Path]) -> bool | None:
    """Whether two models' weights begin alike, within rounding. None if none can be compared."""
    rows = _first_rows(files)
    other_rows = _first_rows(other_files)
    keys = [key for key in rows if key in other_rows and rows[key].shape == other_rows[key].shape]
    if not keys:
        return None
    return all(
        torch.allclose(rows[key], other_rows[key], rtol=_ROUNDING, atol=1e-5) for key in keys
    )


def _first_rows(files: list[Path]) -> dict[str, torch.Tensor]:
    """Read the first row of each weight that is not quantised. Unreadable files are skipped."""
    rows = {}
    for file in files:
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is not a dict)
                weight = tensors.get_slice(key)
                if weight.get_dtype() in ("F32", "F16", "BF16") and weight.get_shape():
                    rows[key] = weight[:1].float()
    return rows
