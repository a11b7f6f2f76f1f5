"""Load the tokenizer and the chat template that go with a model, or with an adapter."""

import json
from pathlib import Path
from typing import Any

import transformers

from fedrobust.data.chat.template import FALLBACK_TEMPLATE
from fedrobust.errors import InputError, quote
from fedrobust.training.loading import loading, model_file
from fedrobust.training.revisions import is_local

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_JSON_WITH_TEMPLATE = ("chat_template.json", "tokenizer_config.json", "processor_config.json")


def load_tokenizer(name: str, revision: str | None = None, adapter: str | None = None) -> Any:
    """An ``adapter`` that was saved with a tokenizer or a template was trained with those."""
    has_own = adapter and any(Path(adapter, file).is_file() for file in _VOCABULARIES)
    tokenizer = _plain(adapter, None) if adapter and has_own else _plain(name, revision)
    if adapter and not has_own:
        tokenizer.chat_template = saved_template(adapter, None) or tokenizer.chat_template
    if not tokenizer.chat_template:
        tokenizer.chat_template = saved_template(name, revision)
    return tokenizer


def template_to_save(tokenizer: Any, name: str, revision: str | None) -> str | None:
    """The template to put beside an adapter, unless the base model's tokenizer brings it."""
    template = tokenizer.chat_template or FALLBACK_TEMPLATE
    if isinstance(template, dict) or template == _saved_with_tokenizer(name, revision):
        return None
    return str(template)


def saved_template(name: str, revision: str | None) -> str | None:
    """A multimodal checkpoint may keep it in its processor's files, which tokenizers pass over."""
    return _template_in(name, revision, ("chat_template.jinja", *_JSON_WITH_TEMPLATE))


def _saved_with_tokenizer(name: str, revision: str | None) -> str | None:
    return _template_in(name, revision, ("chat_template.jinja", "tokenizer_config.json"))


def _template_in(name: str, revision: str | None, files: tuple[str, ...]) -> str | None:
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


def _plain(name: str, revision: str | None) -> Any:
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, local_files_only=is_local(name), trust_remote_code=False
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
        raise InputError(
            f"The model {quote(name, 200)} has no tokenizer. Save it there with save_pretrained()."
        )
    return tokenizer
