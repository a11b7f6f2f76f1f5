"""Attention over rows that lie end to end in one sequence, with no padding and no mask.

This is what runs the ``joined`` layout of ``batches.py``. Each row gets its own causal call of
torch's ``scaled_dot_product_attention``. That reaches the flash kernel with no further package, and
costs the sum of the rows' squared lengths, where a mask would cost the square of their sum. The
rows' shared prefix is in the sequence once, and is put before each row for attention alone.

The same attention function reads the bf16 cache that generating has on some CPUs.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrobust.training import devices

_PLAIN = "sdpa"
_BY_ROW = "sdpa_by_row"
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which makes a plan for each new length."""


def set_row_attention(model: Any, *, on: bool) -> None:
    """Switch a model that uses SDPA to attention by row, or back. Other models stay as they are.

    While it is on, a call that gives no ``row_lengths`` still gets the plain attention.
    """
    transformers.AttentionInterface.register(_BY_ROW, _attention_by_row)
    plain_mask = transformers.AttentionMaskInterface()[_PLAIN]
    transformers.AttentionMaskInterface.register(_BY_ROW, plain_mask)
    config = model.config.get_text_config()
    if on and config._attn_implementation == _PLAIN:
        config._attn_implementation = _BY_ROW
    elif not on and config._attn_implementation == _BY_ROW:
        config._attn_implementation = _PLAIN


def _attention_by_row(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    row_lengths: Sequence[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """``row_lengths`` is the prefix's length, and then each row's length without the prefix."""
    if key.dtype != query.dtype:
        return _attention_to_narrow_cache(module, query, key, value, attention_mask, **options)
    if row_lengths is None:
        return _plain_attention(module, query, key, value, attention_mask, **options)
    prefix_length = row_lengths[0]
    queries, keys, values = (part.split(list(row_lengths), dim=2) for part in (query, key, value))

    def with_prefix(pieces: Sequence[Tensor], row: int) -> Tensor:
        return torch.cat([pieces[0], pieces[row]], dim=2) if prefix_length else pieces[row]

    outputs = []
    for row in range(1, len(row_lengths)):
        row_inputs = [with_prefix(pieces, row) for pieces in (queries, keys, values)]
        output, _ = _plain_attention(module, *row_inputs, None, **options)
        if row > 1 and prefix_length:  # the first row's output already has the prefix's
            output = output[:, prefix_length:]
        outputs.append(output)
    return torch.cat(outputs, dim=1), None


def _attention_to_narrow_cache(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attention to a bf16 cache, which only a CPU in mixed precision has.

    For a single token, two plain products are twice as fast as torch's kernel.
    """
    rows, heads, tokens, features = query.shape
    if tokens > 1 or options.get("position_bias") is not None:
        return _plain_attention(module, query, key.to(query), value.to(query), mask, **options)

    # Heads that share their keys become several queries of one head.
    keys = key.flatten(0, 1)  # [rows · key heads, cached tokens, features]
    queries = query.reshape(len(keys), -1, features).mT.to(keys)  # [the same, features, queries]
    scale = options.get("scaling") or features**-0.5
    # Some models' scores are in the thousands, which bf16 would round beyond use. Softmax needs
    # only their differences, so the newest key's score is subtracted before they are rounded.
    newest = (keys[:, -1:] @ queries) * scale
    scores = torch.baddbmm(-newest, keys, queries, alpha=scale).mT.reshape(rows, heads, 1, -1)
    if mask is not None:
        scores += torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
    weights = scores.softmax(dim=-1).view(rows, key.shape[1], -1, key.shape[2])
    return (weights @ value).view(rows, 1, heads, -1).to(query), None


def _plain_attention(module: torch.nn.Module, query: Tensor, *args: Any, **options: Any) -> Any:
    with sdpa_kernel(_BACKENDS) if devices.is_cuda(query.device) else nullcontext():
        return transformers.AttentionInterface()[_PLAIN](module, query, *args, **options)
