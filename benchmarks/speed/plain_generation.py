"""The peers that generation is compared with: transformers' two ways, and llama.cpp.

Each function returns the processor's seconds, without loading the model, and the answers' tokens.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import psutil
import torch
import transformers

from benchmarks.common import llama_cpp
from benchmarks.speed.plain_training import load_base_model
from fedrobust.training.batches import left_padded

BATCH_SIZE = 32
"""The rows in a call of ``generate``, and llama.cpp's slots."""

Prompts = Sequence[Sequence[int]]
Timed = tuple[float, list[list[int]]]


def load_merged(name: str, adapter: Path) -> Any:
    """The model in bf16, with the adapter merged into its weights."""
    base = load_base_model(name, torch.device("cpu"), torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().bfloat16()


def _greedy(max_new_tokens: int, stops: list[int]) -> Any:
    return transformers.GenerationConfig(
        max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stops, pad_token_id=stops[0]
    )


def time_generate(model: Any, prompts: Prompts, max_new_tokens: int, stops: list[int]) -> Timed:
    """Call ``generate`` on batches of prompts of similar lengths."""
    began = os.times().user
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    answers = {}
    for start in range(0, len(order), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        ids, mask = left_padded([prompts[row] for row in rows], model.device)
        output = model.generate(ids, _greedy(max_new_tokens, stops), attention_mask=mask)
        answers.update(zip(rows, output[:, ids.shape[1] :].tolist(), strict=True))
    return os.times().user - began, [answers[row] for row in range(len(prompts))]


def time_generate_batch(
    model: Any, prompts: Prompts, max_new_tokens: int, stops: list[int]
) -> Timed:
    """Use continuous batching. On a CPU it attends over a whole batch's keys under a mask, so it
    is fastest with small batches."""
    batching = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=512, max_batch_tokens=256, max_requests_per_batch=BATCH_SIZE
    )
    began = os.times().user
    outputs = model.generate_batch(
        list(map(list, prompts)), _greedy(max_new_tokens, stops), batching
    )
    return os.times().user - began, [output.generated_tokens for output in outputs.values()]


def time_llama_cpp(gguf: Path, prompts: Prompts, max_new_tokens: int) -> Timed:
    """Send all the prompts at once to ``llama-server``, which refills its slots by itself."""
    context = BATCH_SIZE * (max(map(len, prompts)) + max_new_tokens + 1)
    request = {"n_predict": max_new_tokens, "temperature": 0, "return_tokens": True}
    with llama_cpp.serving(gguf, "--parallel", str(BATCH_SIZE), "-c", str(context)) as client:
        (server,) = (child for child in psutil.Process().children() if "llama" in child.name())
        began = server.cpu_times().user
        replies = client.post("/completion", json={"prompt": prompts, **request}, timeout=3600)
        seconds = server.cpu_times().user - began
    in_order = sorted(replies.json(), key=lambda reply: reply["index"])
    return seconds, [reply["tokens"] for reply in in_order]
