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
    """Describe a Llama. ``heads`` counts its attention heads, and then its key-value heads."""
    attention_heads, key_value_heads = heads
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": attention_heads,
        "num_key_value_heads": key_value_heads,
        "vocab_size": vocabulary,
    }


LLAMA_7B = llama(4096, 11008, 32, (32, 32), 32_000)
SMOLLM2_135M = llama(576, 1536, 30, (9, 3), 49_152) | {"tie_word_embeddings": True}
GEMMA3_270M = llama(640, 2048, 18, (4, 1), 262_144) | {
    "model_type": "gemma3_text",
    "head_dim": 256,
    "sliding_window": 512,
}
TINY = llama(64, 128, 2, (4, 2), 512)


def saved(shape: Shape, folder: Path, device: str = "cpu", dtype: Any = torch.float32) -> str:
    """Save a random model and a small tokenizer. Returns what to put in ``model.name``."""
    train_rows, _ = demo_task()
    texts = (turn["content"] for row in train_rows for turn in row.messages)
    tokenizer = small_tokenizer(texts, size=512)
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def batches(
    count: int, size: int, lengths: Sequence[int], seed: int = 0, opening: int = 0
) -> list[list[Tokens]]:
    """Make ``count`` batches of ``size`` random rows. The last half of a row is its answer.

    ``lengths`` gives the shortest and the longest row. All rows begin with the same ``opening``
    tokens, as they do under a template with a system prompt.
    """
    rng = np.random.default_rng(seed)
    shortest, longest = lengths

    def draw_row() -> Tokens:
        length = int(rng.integers(shortest, longest + 1))
        ids = (*range(2, 2 + opening), *rng.integers(2, 512, length - opening).tolist())
        answer_start = (length + opening) // 2
        return Tokens(ids, tuple(range(answer_start, length)))

    def draw_batch() -> list[Tokens]:
        return [draw_row() for _ in range(size)]

    return [draw_batch() for _ in range(count)]
