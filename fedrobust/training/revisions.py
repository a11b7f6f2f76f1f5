"""Tell one model's weights from another's, without loading them."""

import hashlib
import os
from pathlib import Path

from fedrobust.errors import InputError, first_line, quote

FOLDER = "folder-"
"""How the revision of a model in a folder begins."""

_SAMPLED_BYTES = 1 << 20


def revision_of(name: str, revision: str | None) -> str:
    """The commit that a hub model is at, or a hash of a folder's weights."""
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return f"{FOLDER}{folder_hash(Path(name))[:32]}"
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionResolutionError

    try:  # with the hub out of reach, this answers from the cache
        return str(HfApi().resolve_revision(name, revision=revision).resolved)
    except (OSError, ValueError, RevisionResolutionError) as error:
        raise InputError(
            f"Cannot find the model {quote(name, 200)}: {first_line(error)} "
            "Check model.name and model.revision."
        ) from None


def folder_hash(folder: Path) -> str:
    """Each weights file's size and its two ends, which is enough to tell models apart."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with path.open("rb") as file:
                digest.update(file.read(_SAMPLED_BYTES))
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _SAMPLED_BYTES))
                digest.update(f"{size}".encode() + file.read())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return digest.hexdigest()
