"""Find a model, on the hub or in a folder, and identify its weights without loading them.

A *revision* is the commit of a hub model, or a hash of a folder's weights.
"""

import hashlib
import os
from functools import cache
from pathlib import Path

from fedrobust.errors import InputError, first_line, quote

FOLDER_REVISION_PREFIX = "folder-"
"""How the revision of a model in a folder begins."""

_SAMPLED_BYTES = 1 << 20
"""How much is hashed at each end of a weights file."""
_HUB_TIMEOUT_SECONDS = 10


def revision_of(name: str, revision: str | None) -> str:
    """Resolve a hub model's branch or tag to its commit. For a folder, hash its weights."""
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return f"{FOLDER_REVISION_PREFIX}{folder_hash(Path(name))[:32]}"
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionResolutionError

    try:
        commit = HfApi().resolve_revision(name, revision=revision, local_files_only=is_local(name))
        return str(commit.resolved)
    except (OSError, ValueError, RevisionResolutionError) as error:
        require_access(name, error)
        raise InputError(
            f"Cannot find the model {quote(name, 200)}: {first_line(error)} "
            "Check model.name and model.revision."
        ) from None


def require_access(name: str, error: BaseException | None) -> None:
    """If the hub's refusal of a gated model caused ``error``, raise one that says how to log in."""
    from huggingface_hub.errors import GatedRepoError

    while error and not isinstance(error, GatedRepoError):
        error = error.__cause__
    if error:
        raise InputError(
            f"The model {quote(name, 200)} is gated. Accept its terms on its page on the hub, and "
            "then log in with `hf auth login`, or set HF_TOKEN."
        ) from None


@cache
def is_local(name: str) -> bool:
    """Whether a model must come from disk: it is a folder, or the hub does not answer.

    transformers asks the hub for each file, and falls back on the cache for only some errors.
    """
    if os.path.isdir(name):  # noqa: PTH112
        return True
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    try:
        HfApi().model_info(name, timeout=_HUB_TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        return bool(error.response.status_code >= 500)
    except Exception:  # noqa: BLE001 (sockets, proxies and TLS each raise their own kinds)
        return True
    return False


def folder_hash(folder: Path) -> str:
    """Hash each weights file's size and its two ends, which is enough to tell models apart."""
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
