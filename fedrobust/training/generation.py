"""Generate for many conversations in one batch, each of which keeps its cache between turns."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Progress, silent
from fedrobust.training.learner import Learner
from fedrobust.training.streams import SharedCache, Stream

_READ_TOKENS = (512, 8192)
"""The prompts' tokens in one forward pass, on a CPU and on a GPU."""
_CACHE_BYTES = (640 << 20, 4 << 30)
"""For the keys and values of one batch of answers, likewise."""
_MOST_ROWS = 512
_IDLE_FEATURES = (1 << 12, 1 << 20)
"""Tokens times width, up to which a pass takes little longer than for one token. Likewise."""
_LONGEST_GUESS, _LONGEST_CUE = 12, 4

Prompt = tuple[int, ...]
"""The tokens that a turn is generated from."""


def prompt_of(learner: Learner, sample: Sample, room: int) -> Prompt:
    """What comes before ``sample``'s last answer, cut to leave ``room`` tokens."""
    tokens = learner.encoder.encode(sample)
    (asked,) = replace(tokens, trained=(tokens.answer_start,)).windows(learner.max_length - room)
    return asked.ids[:-1]


def greedy_answers(
    learner: Learner,
    adapter: Tensors,
    samples: Sequence[Sample],
    most: int,
    progress: Progress = silent,
) -> list[str]:
    """The model's own last answer to each sample, cut at ``most`` tokens or half its length."""
    most, model = min(most, learner.max_length // 2), learner.model
    prompts = [prompt_of(learner, sample, most) for sample in samples]
    order = sorted(range(len(prompts)), key=lambda at: -len(prompts[at]))
    config, answers = model.config.get_text_config(), dict[int, str]()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    token_bytes = 2 * config.num_hidden_layers * width * model.dtype.itemsize
    while order:
        progress("Answering", len(answers), len(prompts))
        row_bytes = token_bytes * (len(prompts[order[0]]) + most)
        count = max(1, min(_CACHE_BYTES[learner.on_gpu] // row_bytes, _MOST_ROWS))
        rows, order = order[:count], order[count:]
        asked, streams = [prompts[at] for at in rows], [Stream() for _ in rows]
        answers.update(zip(rows, continued(learner, adapter, asked, streams, most), strict=True))
    return [learner.encoder.chat.answer_in(answers[at]) for at in range(len(prompts))]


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
    learner.load_adapter(adapter)
    learner.set_checkpointing(on=False)
    model, ends = learner.model, learner.encoder.stops
    turns = [_Turn(each, ends, most, temperature) for each in streams]
    layers = transformers.DynamicCache(config=model.config).layers
    if all(type(layer) is transformers.DynamicLayer for layer in layers):
        _read(learner, streams, [prompt[:-1] for prompt in prompts])
        _together(learner, [prompt[-1] for prompt in prompts], turns, most)
    else:  # sliding windows and recurrent layers cannot be cut and joined
        for prompt, turn in zip(prompts, turns, strict=True):
            _alone(model, prompt, turn)
    decode = learner.encoder.tokenizer.decode
    return [decode([token for token in turn.said if token not in ends]) for turn in turns]


class _Turn:
    """What one stream says. Each place has its own draw, so guesses do not change a sample."""

    def __init__(self, stream: Stream, ends: set[int], most: int, temperature: float) -> None:
        self.stream, self.said, self._ends, self._most = stream, list[int](), ends, most
        self.temperature = temperature if stream.rng else 0
        self._draws = stream.rng.random(most) if stream.rng and temperature else np.zeros(most)

    @property
    def is_over(self) -> bool:
        return len(self.said) >= self._most or bool(self._ends.intersection(self.said[-1:]))

    def draws(self, count: int) -> list[float]:
        return [*self._draws[len(self.said) :][:count], *[0.0] * count][:count]

    def take(self, chosen: Sequence[int], guessed: Sequence[int]) -> int:
        """Say what the model chose, for as long as it had been guessed. Returns how much."""
        before = len(self.said)
        for token, guess in zip(chosen, [*guessed, None], strict=False):
            self.said.append(token)
            if self.is_over or token != guess:
                break
        return len(self.said) - before


def _read(learner: Learner, streams: Sequence[Stream], prompts: Sequence[Prompt]) -> None:
    """Bring streams up to ``prompts``: any common opening once, and the rest in batches."""
    model, common = learner.model, _shared(prompts)
    known = [_shared([each.ids, prompt]) for each, prompt in zip(streams, prompts, strict=True)]
    for each, count in zip(streams, known, strict=True):
        each.begin_as(each, count)
    opening = max(streams, key=lambda each: len(each.ids))
    if not opening.stacks or 2 * len(opening.ids) < common:
        opening = Stream.of(model, prompts[0][:common] or (0,))  # even one token gives the shapes
    common = min(common, len(opening.ids))
    for each in (each for each in streams if len(each.ids) < common or not each.stacks):
        each.begin_as(opening, common)
    unread = [(each, own[len(each.ids) :]) for each, own in zip(streams, prompts, strict=True)]
    unread = sorted((pair for pair in unread if pair[1]), key=lambda pair: -len(pair[1]))
    while unread:
        count = max(1, _READ_TOKENS[learner.on_gpu] // len(unread[0][1]))
        (rows, tokens), unread = zip(*unread[:count], strict=True), unread[count:]
        cache = SharedCache(model, rows, len(tokens[0]))
        cache.run(tokens, scored=False)
        cache.keep(tokens)
        cache.release(range(len(rows)))


def _together(learner: Learner, lasts: Sequence[int], turns: Sequence[_Turn], most: int) -> None:
    """Each pass also checks a guess at what comes next. A row leaves when its turn ends."""
    width = learner.model.config.get_text_config().hidden_size
    # A wrong guess leaves a gap in the cache, and only models that go by position ids allow that.
    idle = _IDLE_FEATURES[learner.on_gpu] // width * learner.joins
    cache = SharedCache(learner.model, [each.stream for each in turns], most * (1 + bool(idle)))
    waiting = {id(turn.stream): (turn, last) for turn, last in zip(turns, lasts, strict=True)}
    while cache.streams:
        rows, lasts = zip(*(waiting[id(each)] for each in cache.streams), strict=True)
        spare = cache.room - max(most - len(turn.said) for turn in rows)
        left = learner.positions - max(len(each.ids) for each in cache.streams) - 1
        longest = min(_LONGEST_GUESS, idle // len(rows) - 1, spare, left)
        tokens = [
            (last, *_guess((*turn.stream.ids, last), longest))
            for turn, last in zip(rows, lasts, strict=True)
        ]
        chosen = zip(rows, _chosen(cache.run(tokens, scored=True), rows), tokens, strict=True)
        cache.keep([given[: turn.take(own, given[1:])] for turn, own, given in chosen])
        waiting = {id(turn.stream): (turn, turn.said[-1]) for turn in rows}
        cache.release([row for row, turn in enumerate(rows) if turn.is_over])


def _guess(ids: Sequence[int], count: int) -> Sequence[int]:
    """What followed the last few tokens when they last came, as an agent mostly repeats and quotes.

    Prompt lookup: Saxena, 2023, https://github.com/apoorvumang/prompt-lookup-decoding.
    """
    text = "".join(map(chr, ids)) if count > 0 else ""
    for cue in range(min(_LONGEST_CUE, len(text)), 0, -1):
        if (found := text.rfind(text[-cue:], 0, -1)) >= 0:
            return ids[found + cue : found + cue + count]
    return ()


def _alone(model: Any, prompt: Prompt, turn: _Turn) -> None:
    new, cache = list(prompt), None
    while not turn.is_over:
        ids = torch.tensor([new], device=model.device)
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        (new,), cache = _chosen(output.logits[:, -1:], [turn]), output.cache
        turn.take(new, ())


def _chosen(logits: Tensor, turns: Sequence[_Turn]) -> list[list[int]]:
    """For each turn and each of its next places, the likeliest token or the one that it draws."""
    logits = logits.float().nan_to_num()
    best, tokens = logits.max(dim=2, keepdim=True)
    if temperature := max(turn.temperature for turn in turns):
        below = ((logits - best) / temperature).softmax(dim=2).cumsum(dim=2)
        draws = below.new_tensor([turn.draws(logits.shape[1]) for turn in turns])[..., None]
        drawn = torch.searchsorted(below, draws * below[..., -1:], right=True)
        sampled = tokens.new_tensor([bool(turn.temperature) for turn in turns]).bool()
        tokens = drawn.clamp_max(logits.shape[2] - 1).where(sampled[:, None, None], tokens)
    return tokens[..., 0].tolist()


def _shared(rows: Sequence[Prompt]) -> int:
    return len(os.path.commonprefix(rows))  # noqa: RUF071 (these are not paths)
