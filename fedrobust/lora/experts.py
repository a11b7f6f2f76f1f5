"""LoRA on the experts of a mixture-of-experts model.

PEFT stores the factors of all of a layer's experts stacked in one ``A`` and one ``B``. For ``E``
experts at rank ``r``, expert ``e``'s ``j``-th row is row ``e·r + j`` of ``A``, and its ``j``-th
column is column ``j·E + e`` of ``B``. So the product ``B·A`` of the stacked factors means nothing,
and their shapes do not reveal ``E``.

A merge therefore unstacks them into one plain pair of factors for each expert, with keys such as
``experts.#3.lora_A.weight``, and restacks the result.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedrobust.errors import InputError, RefusedError, quote
from fedrobust.lora.state_dicts import Tensors, factor_pairs, module_of

MAX_EXPERTS = 4096
UNKNOWN_COUNT = (
    "they hold LoRA on experts (target_parameters), and a state dict does not say how many there "
    "are. Pass experts=, the number in a layer, so that each is merged as its own product"
)
"""The reason to give when stacked factors cannot be merged without the number of experts."""

_STACKED_MODULE = re.compile(
    r"(^|\.)(experts(\.mlp)?|(\w*moe|mlp|experts)\.(in|out)put_linear|base_layer)$"
)
"""``base_layer`` is listed, since only a module with several raw parameters has factors there."""
_EXPERT_NUMBER = re.compile(r"\.#(\d+)(?=\.lora_[AB]\b)")
_MAX_RELATIVE_ERROR = 0.01


def is_stacked(module: str) -> bool:
    """Whether, going by its name, a module holds all of a layer's experts."""
    return bool(_STACKED_MODULE.search(module))


def stacked_pairs(tensors: Tensors) -> dict[str, str]:
    """``A`` key to ``B`` key for each module whose experts are still stacked."""
    pairs = factor_pairs(tensors)
    return {a_key: b_key for a_key, b_key in pairs.items() if is_stacked(module_of(a_key))}


def expert_key(key: str, expert: int) -> str:
    """The key of one expert's part of the stacked factor ``key``."""
    return re.sub(r"(?=\.lora_[AB]\b)", f".#{expert}", key, count=1)


def stacked_key(key: str) -> str:
    """The inverse of :func:`expert_key`. Any other key is returned as it is."""
    return _EXPERT_NUMBER.sub("", key)


def check_expert_count(experts: int | None) -> None:
    """Raise ``InputError`` unless a user's ``experts=`` is None or a sensible number."""
    if experts is not None and not (isinstance(experts, int) and 0 < experts <= MAX_EXPERTS):
        raise InputError(f"experts is {quote(experts)}. It must be from 1 to {MAX_EXPERTS}.")


def unstack(tensors: Tensors, counts: Mapping[str, int]) -> dict[str, Tensor]:
    """Split stacked factors into a pair for each expert. ``counts`` has ``E`` by ``A`` key."""
    unstacked = dict(tensors)
    pairs = factor_pairs(tensors)
    for a_key, count in counts.items():
        b_key = pairs[a_key]
        a, b = unstacked.pop(a_key), unstacked.pop(b_key)
        can_multiply = a.ndim == 2 and b.shape[1:] == a.shape[:1] and a.numel() > 0
        if not can_multiply or len(a) % count != 0:
            raise RefusedError(
                f"the factors of {quote(module_of(a_key))}, with shapes {tuple(a.shape)} and "
                f"{tuple(b.shape)}, are not those of {count} experts"
            )
        for expert, rows in enumerate(a.chunk(count)):
            unstacked[expert_key(a_key, expert)] = rows
            unstacked[expert_key(b_key, expert)] = b[:, expert::count]
    return unstacked


def unstack_all(tensors: Tensors, experts: int | None) -> Tensors:
    """Split every stacked module into this many ``experts``. With None, nothing changes."""
    if not experts:
        return tensors
    return unstack(tensors, dict.fromkeys(stacked_pairs(tensors), experts))


def restack(tensors: Tensors) -> dict[str, Tensor]:
    """Stack the experts' factors again, as PEFT stores them. The inverse of :func:`unstack`."""
    result = {}
    parts = defaultdict[str, dict[int, Tensor]](dict)  # by stacked key, then by expert
    for key, tensor in tensors.items():
        match = _EXPERT_NUMBER.search(key)
        if match:
            parts[stacked_key(key)][int(match[1])] = tensor
        else:
            result[key] = tensor

    def in_expert_order(key: str) -> list[Tensor]:
        return [parts[key][expert] for expert in sorted(parts[key])]

    for a_key, b_key in factor_pairs(parts).items():
        result[a_key] = torch.cat(in_expert_order(a_key))
        result[b_key] = torch.stack(in_expert_order(b_key), dim=2).flatten(1)
    return result


def check_stacked_merge(updates: Sequence[Tensors], merged: Tensors, f: int) -> None:
    """Refuse a merge of still-stacked factors, unless it is within 1% of merging their products.

    Without the number of experts, the stacked ``A`` and ``B`` are merged separately. The product of
    the means differs from the mean of the products by the covariance of ``B`` and ``A``, which is
    zero if members share a factor. That covariance is estimated as if there were one expert, since
    the pairing of rows and columns is unknown.

    The ``f`` updates farthest from ``merged`` are left out, or one attacker could stop every merge.
    """
    pairs = stacked_pairs(merged)
    if not pairs:
        return
    keys = [key for pair in pairs.items() for key in pair]

    def squared_distance(update: Tensors) -> float:
        return sum(float(update[key].dist(merged[key])) ** 2 for key in keys)

    nearest = sorted(updates, key=squared_distance)[: max(1, len(updates) - f)]
    squared_error = squared_norm = 0.0
    for a_key, b_key in pairs.items():
        a = torch.stack([update[a_key].float() for update in nearest])
        b = torch.stack([update[b_key].float() for update in nearest])
        covariance = torch.einsum("nor,nri->oi", b - b.mean(0), a - a.mean(0)) / len(nearest)
        squared_error += float(covariance.square().sum())
        squared_norm += float((b.mean(0) @ a.mean(0)).square().sum())
    if squared_error > _MAX_RELATIVE_ERROR**2 * squared_norm:
        raise RefusedError(UNKNOWN_COUNT)
