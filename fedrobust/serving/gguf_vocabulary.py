"""Describe a tokenizer to llama.cpp, which has tokenizers of its own.

The description is taken from the tokenizer as transformers loaded it, and not from the model's
files. The two can differ, and the adapter was trained with the first.
"""

import json
import re
from typing import Any

import gguf
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from fedrobust.data.tokens import Encoder
from fedrobust.errors import InputError

OTHER_WAY = "Export it without --format, and give that folder to llama.cpp's convert_hf_to_gguf.py."

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "▁"
"""How SentencePiece writes a space."""


def add_vocabulary(writer: gguf.GGUFWriter, encoder: Encoder, size: int) -> None:
    """Add the tokenizer, the end tokens and the chat template. The model has ``size`` tokens."""
    tokenizer = encoder.tokenizer
    description = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    bpe = description.get("model", {})
    tokens = _tokens(tokenizer, size)
    if bpe.get("byte_fallback") and "merges" in bpe:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_merge_scores(tokens, bpe["merges"]))
        writer.add_add_space_prefix(_adds_space_after_special_tokens(tokenizer))
    elif "merges" in bpe and (splitter := _splitter_name(description["pre_tokenizer"] or {})):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    else:
        raise InputError(
            "This model cannot be exported as GGUF, since fedrobust knows no tokenizer in "
            f"llama.cpp that splits text as this one does. {OTHER_WAY}"
        )
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(tokenizer, tokens, has_bytes=bpe["byte_fallback"]))
    _add_special_tokens(writer, encoder)
    writer.add_chat_template(tokenizer.get_chat_template())


def _tokens(tokenizer: Any, size: int) -> list[str]:
    """The text of each of the model's tokens. Its embeddings may have spare rows."""
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    return [texts.get(index, f"[PAD{index}]") for index in range(size)]


def _token_types(tokenizer: Any, tokens: list[str], *, has_bytes: bool) -> list[gguf.TokenType]:
    added = tokenizer.added_tokens_decoder
    known = set(tokenizer.get_vocab().values())
    types = []
    for index, text in enumerate(tokens):
        if index not in known:
            types.append(gguf.TokenType.UNUSED)
        elif has_bytes and _BYTE_TOKEN.fullmatch(text):
            types.append(gguf.TokenType.BYTE)
        elif index not in added:
            types.append(gguf.TokenType.NORMAL)
        elif added[index].special:
            types.append(gguf.TokenType.CONTROL)
        else:
            types.append(gguf.TokenType.USER_DEFINED)
    return types


def _add_special_tokens(writer: gguf.GGUFWriter, encoder: Encoder) -> None:
    tokenizer = encoder.tokenizer
    writer.add_add_bos_token(False)  # as in training, only the chat template writes it
    writer.add_add_eos_token(False)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)

    # llama.cpp takes two more end tokens, so the one that was trained goes first. Ollama takes all.
    other_ends = sorted(encoder.stop_tokens - {tokenizer.eos_token_id})
    other_ends.sort(key=lambda token: token != encoder.answer_end)
    setters = (writer.add_eot_token_id, writer.add_eom_token_id)
    for set_token, token in zip(setters, other_ends, strict=False):
        set_token(token)
    writer.add_array("tokenizer.ggml.eos_token_ids", sorted(encoder.stop_tokens))


# Byte-level BPE, as in Llama 3, Qwen and SmolLM2


def _splitter_name(pre_tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way in which text is split into words. None if it is not known."""
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return "gpt-2"
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False},
        ]:
            return "smollm"
        case [
            {"type": "Split", "pattern": {"Regex": pattern}},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            for name, known_pattern in GGUF_PRE_TOKENIZER_SPLITS.items():
                if pattern == known_pattern:
                    return name
    return None


# SentencePiece's BPE, as in Llama 2, Mistral and Gemma


def _merge_scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp joins the pair that makes the best-scored token, so earlier merges score more."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _adds_space_after_special_tokens(tokenizer: Any) -> bool:
    """llama.cpp adds a space there and at a text's start alike, and a chat starts with one."""
    _, first_token, *_ = tokenizer.tokenize(f"{tokenizer.eos_token}a")
    return first_token.startswith(_SPACE)
