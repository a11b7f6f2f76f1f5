"""Generate for many conversations in one batch, each of which keeps its cache between turns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from fedrobust.adapters.payload import Tensors
from fedrobust.data.samples import Sample
from fedrobust.training.learner import Learner

Layers = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values."""


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    end: int
    """The token that ends a turn."""


@dataclass
class Stream:
    """One conversation under one adapter."""

    ids: tuple[int, ...] = ()
    layers: Layers = field(default_factory=list)
    rng: np.random.Generator | None = None


def prompt_of(learner: Learner, sample: Sample, room: int) -> Prompt:
    """What comes before ``sample``'s last answer, cut to leave ``room`` tokens."""
    tokens = learner.encoder.encode(sample)
    (asked,) = replace(tokens, trained=(tokens.answer_start,)).windows(learner.max_length - room)
    return Prompt(asked.ids[:-1], tokens.ids[-1])


@torch.no_grad()
def continued(
    learner: Learner,
    adapter: Tensors,
    prompts: Sequence[Prompt],
    streams: Sequence[Stream],
    most: int,
    temperature: float = 0,
) -> list[str]:
    """Each prompt's next turn. Only what a stream has not yet seen of its prompt is computed."""
    learner.wear(adapter)
    learner.set_checkpointing(on=False)
    model, tokenizer = learner.model, learner.encoder.tokenizer
    ends = {tokenizer.eos_token_id, *(prompt.end for prompt in prompts)}
    layers = transformers.DynamicCache(config=model.config).layers
    if all(type(layer) is transformers.DynamicLayer for layer in layers):
        for at, (prompt, stream) in enumerate(zip(prompts, streams, strict=True)):
            _catch_up(model, stream, prompt.ids[:-1], streams[at - 1])
        said = _together(model, [p.ids[-1] for p in prompts], streams, ends, most, temperature)
    else:  # sliding windows and recurrent layers cannot be cut and joined
        pairs = zip(prompts, streams, strict=True)
        said = [_alone(model, prompt, stream, ends, most, temperature) for prompt, stream in pairs]
    return [tokenizer.decode([token for token in own if token not in ends]) for own in said]


def _catch_up(model: Any, stream: Stream, ids: tuple[int, ...], other: Stream) -> None:
    """A new conversation takes its opening from ``other``, which has the same system prompt."""
    shared = {len(os.path.commonprefix([ids, own.ids])): own for own in (other, stream)}  # noqa: RUF071
    count = max(shared)
    layers = _cut(shared[count].layers, slice(None), slice(count)) if count else []
    if count < len(ids):
        new = torch.tensor([ids[count:]], device=model.device)
        layers = _layers(model(new, cache=_cache(layers), use_cache=True, logits_to_keep=1).cache)
    stream.ids, stream.layers = ids, layers


def _together(
    model: Any,
    tokens: list[int],
    streams: Sequence[Stream],
    ends: set[int],
    most: int,
    temperature: float,
) -> list[list[int]]:
    """Caches are padded on the left, and a row leaves the batch when its turn ends."""
    width, rows = max(len(each.ids) for each in streams), list(range(len(streams)))
    said: list[list[int]] = [[] for _ in streams]
    cache = _cache(
        [
            (_joined([k for k, _ in parts], width), _joined([v for _, v in parts], width))
            for parts in zip(*(each.layers for each in streams), strict=True)
        ]
    )
    while rows:
        for row, token in zip(rows, tokens, strict=True):
            streams[row].ids += (token,)
        width += 1
        lengths = torch.tensor([[len(streams[row].ids)] for row in rows], device=model.device)
        logits = model(
            torch.tensor(tokens, device=model.device)[:, None],
            attention_mask=(torch.arange(width, 0, -1, device=model.device) <= lengths).long(),
            position_ids=lengths - 1,
            cache=cache,
            use_cache=True,
        ).logits[:, -1]
        going = []
        for at, row in enumerate(rows):
            said[row].append(_chosen(logits[at], streams[row], temperature))
            if said[row][-1] in ends or len(said[row]) == most:
                own = slice(width - len(streams[row].ids), None)
                streams[row].layers = _cut(_layers(cache), slice(at, at + 1), own)
            else:
                going.append(at)
        if 0 < len(going) < len(rows):
            cache.reorder_cache(torch.tensor(going, device=model.device))
        rows = [rows[at] for at in going]
        tokens = [said[row][-1] for row in rows]
    return said


def _alone(
    model: Any, prompt: Prompt, stream: Stream, ends: set[int], most: int, temperature: float
) -> list[int]:
    said, new, cache = list[int](), list(prompt.ids), None
    while len(said) < most and not ends.intersection(said[-1:]):
        ids = torch.tensor([new], device=model.device)
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        new, cache = [_chosen(output.logits[0, -1], stream, temperature)], output.cache
        said += new
    return said


def _chosen(logits: Tensor, stream: Stream, temperature: float) -> int:
    logits = logits.float().nan_to_num()
    if not temperature or stream.rng is None:
        return int(logits.argmax())
    below = ((logits - logits.max()) / temperature).softmax(dim=0).cumsum(dim=0)
    return min(len(logits) - 1, int((below <= stream.rng.random() * below[-1]).sum()))


def _cache(layers: Layers) -> Any:
    return transformers.DynamicCache(layers or None)


def _layers(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _cut(layers: Layers, rows: slice, places: slice) -> Layers:
    """Copies, or one row would keep a whole batch's memory."""
    return [(k[rows, :, places].clone(), v[rows, :, places].clone()) for k, v in layers]


def _joined(parts: Sequence[Tensor], width: int) -> Tensor:
    pad = torch.nn.functional.pad
    return torch.cat([pad(each, (0, 0, width - each.shape[2], 0)) for each in parts])
