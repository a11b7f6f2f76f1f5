"""Load the tokenizer and the chat template that go with a model, or with an adapter."""

import json
from pathlib import Path
from typing import Any

import transformers

from fedrobust.data.chat.template import FALLBACK_TEMPLATE
from fedrobust.errors import InputError, quote
from fedrobust.training.loading import loading, model_file
from fedrobust.training.revisions import is_local

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")
"""Where a tokenizer finds its chat template."""
_ALL_TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "processor_config.json",
)
"""A multimodal checkpoint may keep its template in its processor's files, which tokenizers skip."""


def load_tokenizer(name: str, revision: str | None = None, adapter: str | None = None) -> Any:
    """Load the tokenizer of the model ``name``, with its chat template.

    If the folder ``adapter`` has a tokenizer or a template, the adapter was trained with those, so
    they are used instead.
    """
    if adapter and any(Path(adapter, file).is_file() for file in _VOCABULARY_FILES):
        tokenizer = _load_pretrained(adapter, None)
    else:
        tokenizer = _load_pretrained(name, revision)
        if adapter:
            tokenizer.chat_template = saved_template(adapter, None) or tokenizer.chat_template
    if not tokenizer.chat_template:
        tokenizer.chat_template = saved_template(name, revision)
    return tokenizer


def template_to_save(tokenizer: Any, name: str, revision: str | None) -> str | None:
    """The template to put beside an adapter. None if the base model's tokenizer brings it."""
    template = tokenizer.chat_template or FALLBACK_TEMPLATE
    if isinstance(template, dict):  # several named templates
        return None
    if template == _read_template(name, revision, _TOKENIZER_TEMPLATE_FILES):
        return None
    return str(template)


def saved_template(name: str, revision: str | None) -> str | None:
    """The chat template in any of the files of a model or an adapter's folder, if there is one."""
    return _read_template(name, revision, _ALL_TEMPLATE_FILES)


def _read_template(name: str, revision: str | None, files: tuple[str, ...]) -> str | None:
    """The chat template in the first of a model's ``files`` that has one."""
    with loading(name):
        for file in files:
            path = model_file(name, revision, file)
            if path is None:
                continue
            text = path.read_text(encoding="utf-8")
            template = json.loads(text).get("chat_template") if path.suffix == ".json" else text
            if isinstance(template, str) and template:
                return template
    return None


def _load_pretrained(name: str, revision: str | None) -> Any:
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, local_files_only=is_local(name), trust_remote_code=False
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
        raise InputError(
            f"The model {quote(name, 200)} has no tokenizer. Save it there with save_pretrained()."
        )
    return tokenizer
