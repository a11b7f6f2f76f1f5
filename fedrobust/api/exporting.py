"""Export a tuned model: its base model with the adapter merged in. ``serving/`` does the work."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from fedrobust import files
from fedrobust.api.stored import StoredAdapter
from fedrobust.errors import InputError, first_line
from fedrobust.federation import model_cards
from fedrobust.ledger.verification import ADAPTER
from fedrobust.outputs import require_new_folder
from fedrobust.settings import MAX_BYTES, read_text
from fedrobust.training.revisions import revision_of
from fedrobust.training.settings import ModelSettings

Format = Literal["transformers", "gguf"]

GGUF_FILE = "model.gguf"
MODELFILE = "Modelfile"
DEFAULT_DTYPES = {"transformers": "float32", "gguf": "float16"}
"""Of the two 16-bit types, float16 has the more digits with which to keep a small change."""


def export(
    path: Path,
    out: Path,
    base: str | None = None,
    dtype: str | None = None,
    file_format: Format = "transformers",
) -> None:
    """Write the base model with the adapter merged in. ``out`` appears whole, or not at all."""
    stored = StoredAdapter.to_serve(path)
    if stored.history and stored.history.roster:
        raise InputError(
            f"{stored.folder} is a coordinator's run. Its shared adapter holds what any member "
            f"taught it, which may be a backdoor, so each member should export its personal/. To "
            f"export the shared adapter all the same, name {stored.folder / ADAPTER}, which is "
            "there once the run has finished."
        )
    require_new_folder(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
            unfinished = Path(scratch, "model")
            unfinished.mkdir()
            _write(stored, unfinished, base, dtype or DEFAULT_DTYPES[file_format], file_format)
            unfinished.replace(out)
    except (OSError, SafetensorError) as error:
        raise files.storage_error(out, first_line(error), full=False) from None


def _write(
    stored: StoredAdapter, folder: Path, base: str | None, dtype: str, file_format: Format
) -> None:
    # These import transformers, which takes seconds, so a wrong path has been refused by now.
    from fedrobust.serving.merged import MergedModel
    from fedrobust.serving.transformers_folder import write_transformers_folder

    settings, _ = stored.settings(base, dtype=dtype)
    tokenizer = _tokenizer(stored, settings)
    merged = MergedModel(settings, getattr(torch, dtype), stored.as_folder(), tokenizer)
    if file_format == "gguf":
        from fedrobust.serving.gguf_file import write_gguf
        from fedrobust.serving.modelfile import modelfile

        write_gguf(merged, folder / GGUF_FILE)
        (folder / MODELFILE).write_text(modelfile(merged.encoder.chat, GGUF_FILE))
    else:
        write_transformers_folder(merged, settings, folder)

    revision = revision_of(settings.name, settings.revision)
    card = model_cards.merged_card(settings.name, revision, file_format, dtype, _card(stored))
    model_cards.write_card(folder, card)


def _tokenizer(stored: StoredAdapter, settings: ModelSettings) -> Any:
    """The tokenizer and the chat template that the adapter was trained with."""
    from fedrobust.training.tokenizers import load_tokenizer

    tokenizer = load_tokenizer(settings.name, settings.revision, settings.adapter)
    if stored.history and stored.history.start.chat_template:
        tokenizer.chat_template = stored.history.start.chat_template
    return tokenizer


def _card(stored: StoredAdapter) -> str:
    """The adapter's model card: made from its run, or read from its folder. It may be empty."""
    if stored.history:
        return model_cards.run_card(stored.history.start, stored.history.summary())
    path = stored.folder / model_cards.CARD
    return read_text(path, "a model card", MAX_BYTES) if path.is_file() else ""
