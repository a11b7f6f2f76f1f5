"""Attention over rows that lie end to end in one sequence, with no padding and no mask.

Each row gets its own causal call of torch's ``scaled_dot_product_attention``. That reaches the
flash kernel with no further package, and costs the sum of the rows' squared lengths, where a mask
would cost the square of their sum. The rows' common opening is in the sequence once, and is put
before each row for attention alone.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_PLAIN, _BY_ROW = "sdpa", "sdpa_by_row"
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which makes a plan for each new length."""


def set_row_attention(model: Any, *, on: bool) -> None:
    """Once it is on, a call that gives no ``row_lengths`` still gets the plain attention."""
    wanted, replaced = (_BY_ROW, _PLAIN) if on else (_PLAIN, _BY_ROW)
    transformers.AttentionInterface.register(_BY_ROW, _attention)
    masks = transformers.AttentionMaskInterface
    masks.register(_BY_ROW, masks()[_PLAIN])
    if (config := model.config.get_text_config())._attn_implementation == replaced:
        config._attn_implementation = wanted


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    row_lengths: Sequence[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """``row_lengths`` begins with the length of the opening, which the others leave out."""
    if row_lengths is None:
        return _plain(module, query, key, value, attention_mask, **options)
    parts = (each.split(list(row_lengths), dim=2) for each in (query, key, value))
    (opening, *rows), shared, outputs = zip(*parts, strict=True), row_lengths[0], list[Tensor]()
    for row in rows:
        whole = (
            [torch.cat(pair, dim=2) for pair in zip(opening, row, strict=True)] if shared else row
        )
        output = _plain(module, *whole, None, **options)[0]
        outputs.append(output[:, shared:] if outputs and shared else output)
    return torch.cat(outputs, dim=1), None


def _plain(module: torch.nn.Module, query: Tensor, *more: Any, **options: Any) -> Any:
    with sdpa_kernel(_BACKENDS) if query.is_cuda else nullcontext():
        return transformers.AttentionInterface()[_PLAIN](module, query, *more, **options)
