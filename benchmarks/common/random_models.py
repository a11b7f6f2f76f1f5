"""Models with random weights and rows of random tokens, which need no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from fedrobust.data.tokens import Tokens
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.testing.tiny import small_tokenizer

Shape = dict[str, Any]


def llama(width: int, inner: int, layers: int, heads: tuple[int, int], vocabulary: int) -> Shape:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
    }


LLAMA_7B = llama(4096, 11008, 32, (32, 32), 32_000)
SMOLLM2_135M = llama(576, 1536, 30, (9, 3), 49_152) | {"tie_word_embeddings": True}
TINY = llama(64, 128, 2, (4, 2), 512)


def saved(shape: Shape, folder: Path, device: str = "cpu", dtype: Any = torch.float32) -> str:
    """Returns what to put in ``model.name``."""
    texts = (turn["content"] for row in demo_task()[0] for turn in row.messages)
    tokenizer = small_tokenizer(texts, size=512)
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def batches(
    count: int, size: int, lengths: Sequence[int], seed: int = 0, opening: int = 0
) -> list[list[Tokens]]:
    """Rows whose lengths are even over a range, and whose last half is the answer.

    They begin with the same ``opening`` tokens, as a template's system prompt makes them.
    """
    rng = np.random.default_rng(seed)

    def row() -> Tokens:
        length = int(rng.integers(lengths[0], lengths[1] + 1))
        ids = (*range(2, 2 + opening), *rng.integers(2, 512, length - opening).tolist())
        return Tokens(ids, tuple(range((length + opening) // 2, length)))

    return [[row() for _ in range(size)] for _ in range(count)]
