"""Generate for many conversations in one batch, each of which keeps its cache between turns."""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Progress, silent
from fedrobust.training.forward import may_pack
from fedrobust.training.learner import Learner
from fedrobust.training.streams import SharedCache, Stream

_READ_TOKENS = (512, 8192)
"""The prompts' tokens in one forward pass, on a CPU and on a GPU."""
_CACHE_BYTES = (640 << 20, 4 << 30)
"""For the keys and values of one batch of answers, likewise."""
_MOST_ROWS = 512
_FIRST_STAGE_TOKENS = 256
"""Answers are generated in stages that double, and only unfinished ones go on. A batch's cache is
set aside in advance, so a high limit would otherwise cost memory that few answers use."""
_IDLE_FEATURES = (1 << 12, 1 << 20)
"""Tokens times width, up to which a pass takes little longer than for one token. Likewise."""
_LONGEST_GUESS, _LONGEST_CUE = 12, 4

Prompt = tuple[int, ...]
"""The tokens that a turn is generated from."""


@dataclass(frozen=True)
class Generated:
    """A model's answer."""

    text: str
    ended: bool
    """Whether the model stopped by itself. If not, a limit on tokens cut the answer."""


class Sampling(NamedTuple):
    """How to draw each next token."""

    temperature: float
    min_p: float
    """No token is drawn whose chance is under this share of the likeliest token's: Nguyen et al.,
    https://arxiv.org/abs/2407.01082."""


def generate_answers(
    learner: Learner,
    adapter: Tensors,
    samples: Sequence[Sample],
    max_new_tokens: int,
    progress: Progress = silent,
) -> list[Generated]:
    """The model's greedy last answer to each sample.

    An answer is cut at ``max_new_tokens``, which counts its end token, or where it fills the
    model's context. ``answer_prompt`` says how much of a long prompt the model sees.
    """
    prompts = [answer_prompt(learner, sample, max_new_tokens) for sample in samples]
    limits = [min(max_new_tokens, learner.positions - len(prompt)) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    stops, stage_tokens = learner.encoder.stops, _FIRST_STAGE_TOKENS

    def is_finished(row: int) -> bool:
        return len(answers[row]) >= limits[row] or not stops.isdisjoint(answers[row][-1:])

    waiting, finished = list(range(len(prompts))), 0
    while waiting:
        contexts = {row: (*prompts[row], *answers[row]) for row in waiting}
        allowed = {row: min(stage_tokens, limits[row] - len(answers[row])) for row in waiting}
        for batch in _batches(learner, contexts, allowed):
            progress("Answering", finished, len(prompts))
            turns = [_Turn(Stream(), stops, allowed[row], temperature=0) for row in batch]
            _take_turns(learner, adapter, [contexts[row] for row in batch], turns)
            for row, turn in zip(batch, turns, strict=True):
                answers[row] += turn.said
            finished += sum(map(is_finished, batch))
        waiting = [row for row in waiting if not is_finished(row)]
        stage_tokens *= 2
    return [
        Generated(
            text=learner.encoder.chat.answer_in(_decode(learner, tokens)),
            ended=not stops.isdisjoint(tokens[-1:]),
        )
        for tokens in answers
    ]


def greedy_answers(
    learner: Learner,
    adapter: Tensors,
    samples: Sequence[Sample],
    most: int,
    progress: Progress = silent,
) -> list[str]:
    """The texts of ``generate_answers``, with at most ``most`` tokens in each."""
    return [answer.text for answer in generate_answers(learner, adapter, samples, most, progress)]


def answer_prompt(learner: Learner, sample: Sample, max_new_tokens: int) -> Prompt:
    """The tokens from which ``generate_answers`` answers ``sample``.

    A prompt over ``learner.max_length`` loses its middle, as in training. If the sample is longer
    than the model's context, its prompt also gives up to half of that context to the answer.
    """
    if len(learner.encoder.encode(sample).ids) <= learner.positions:
        return prompt_of(learner, sample, 0)
    reserved = min(max_new_tokens, learner.positions // 2)
    beyond_window = learner.positions - learner.max_length
    return prompt_of(learner, sample, max(0, reserved - beyond_window))


def prompt_of(learner: Learner, sample: Sample, room: int) -> Prompt:
    """What comes before ``sample``'s last answer, cut to leave ``room`` tokens of a window."""
    tokens = learner.encoder.encode(sample)
    (asked,) = replace(tokens, trained=(tokens.answer_start,)).windows(learner.max_length - room)
    return asked.ids[:-1]


def continued(
    learner: Learner,
    adapter: Tensors,
    prompts: Sequence[Prompt],
    streams: Sequence[Stream],
    most: int,
    temperature: float = 0,
) -> list[str]:
    """Each prompt's next turn. Only what a stream has not yet seen of its prompt is computed."""
    turns = [_Turn(stream, learner.encoder.stops, most, temperature) for stream in streams]
    _take_turns(learner, adapter, prompts, turns)
    return [_decode(learner, turn.said) for turn in turns]


def sample_continuations(
    learner: Learner,
    adapter: Tensors,
    texts: Sequence[str],
    max_new_tokens: int,
    sampling: Sampling,
    rng: np.random.Generator,
) -> list[str]:
    """``max_new_tokens`` random tokens after each of ``texts``, which get no chat template."""
    encode = learner.encoder.tokenizer.encode
    max_new_tokens = min(max_new_tokens, learner.positions // 2)
    max_text_tokens = learner.positions - max_new_tokens
    prompts = {row: tuple(encode(text)[-max_text_tokens:]) for row, text in enumerate(texts)}
    stops, continuations = learner.encoder.stops, {}
    for batch in _batches(learner, prompts, dict.fromkeys(prompts, max_new_tokens)):
        turns = [_Turn(Stream(rng=rng), set(), max_new_tokens, *sampling, stops) for _ in batch]
        _take_turns(learner, adapter, [prompts[row] for row in batch], turns)
        for row, turn in zip(batch, turns, strict=True):
            continuations[row] = _decode(learner, turn.said)
    return [continuations[row] for row in prompts]


def _batches(
    learner: Learner, prompts: Mapping[int, Prompt], new_tokens: Mapping[int, int]
) -> Iterator[list[int]]:
    """The keys of ``prompts``, longest first, in groups whose caches fit ``_CACHE_BYTES``.

    With its padding, no row is wider than the model's context, which GPT-Neo's mask cannot take.
    """
    config = learner.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
    token_bytes = 2 * config.num_hidden_layers * width * learner.model.dtype.itemsize
    order = sorted(prompts, key=lambda row: -len(prompts[row]))
    while order:
        longest = len(prompts[order[0]])
        fitting = [row for row in order if longest + new_tokens[row] <= learner.positions]
        row_bytes = token_bytes * (longest + max(new_tokens[row] for row in fitting))
        count = max(1, min(_CACHE_BYTES[learner.on_gpu] // row_bytes, _MOST_ROWS))
        yield fitting[:count]
        taken = set(fitting[:count])
        order = [row for row in order if row not in taken]


@torch.no_grad()
def _take_turns(
    learner: Learner, adapter: Tensors, prompts: Sequence[Prompt], turns: Sequence["_Turn"]
) -> None:
    """Generate until every turn is over."""
    learner.load_adapter(adapter)
    learner.set_checkpointing(on=False)
    layers = transformers.DynamicCache(config=learner.model.config).layers
    # Sliding windows and recurrent layers cannot be cut and joined.
    joins = all(type(layer) is transformers.DynamicLayer for layer in layers)
    batched = []
    for prompt, turn in zip(prompts, turns, strict=True):
        if joins and len(prompt) + turn.tokens_left + _LONGEST_GUESS <= learner.forward.rope_switch:
            batched.append((prompt, turn))
        else:
            _alone(learner.model, prompt, turn)
    if batched:
        prompts, turns = zip(*batched, strict=True)
        _read(learner, [turn.stream for turn in turns], [prompt[:-1] for prompt in prompts])
        _together(learner, [prompt[-1] for prompt in prompts], turns)


def _decode(learner: Learner, tokens: Sequence[int]) -> str:
    encoder = learner.encoder
    return encoder.tokenizer.decode([token for token in tokens if token not in encoder.stops])


class _Turn:
    """What one stream says. Each place has its own draw, so guesses do not change a sample."""

    def __init__(
        self,
        stream: Stream,
        ends: set[int],
        most: int,
        temperature: float,
        min_p: float = 0,
        banned: Collection[int] = (),
    ) -> None:
        self.stream, self.said, self._ends, self._most = stream, list[int](), ends, most
        self.temperature = temperature if stream.rng else 0
        self.min_p, self.banned = min_p, banned
        self._draws = stream.rng.random(most) if stream.rng and temperature else np.zeros(most)

    @property
    def tokens_left(self) -> int:
        return self._most - len(self.said)

    @property
    def is_over(self) -> bool:
        return self.tokens_left <= 0 or bool(self._ends.intersection(self.said[-1:]))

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


def _together(learner: Learner, lasts: Sequence[int], turns: Sequence[_Turn]) -> None:
    """Each pass also checks a guess at what comes next. A row leaves when its turn ends."""
    width = learner.model.config.get_text_config().hidden_size
    # A wrong guess leaves a gap in the cache, and only models that go by position ids allow that.
    allows_gaps = learner.forward.joins and may_pack(learner.model, learner.positions)
    idle = _IDLE_FEATURES[learner.on_gpu] // width if allows_gaps else 0
    new_tokens = max(turn.tokens_left for turn in turns)
    cache_room = 2 * new_tokens if idle else new_tokens
    cache = SharedCache(learner.model, [turn.stream for turn in turns], cache_room)
    waiting = {id(turn.stream): (turn, last) for turn, last in zip(turns, lasts, strict=True)}
    while cache.streams:
        rows, lasts = zip(*(waiting[id(each)] for each in cache.streams), strict=True)
        spare = cache.room - max(turn.tokens_left for turn in rows)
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
    """transformers knows each architecture's cache, so it runs the loop, and ``turn`` chooses."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        (chosen,) = _chosen(logits[:, None], [turn])
        turn.take(chosen, ())
        return torch.zeros_like(logits).index_fill(1, ids.new_tensor(chosen), 1)

    def is_over(*_: object, **__: object) -> Tensor:
        return ids.new_tensor([turn.is_over]).bool()

    ids = torch.tensor([prompt], device=model.device)
    if not turn.is_over:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=turn.tokens_left,
            logits_processor=[choose],
            stopping_criteria=[is_over],
        )


def _chosen(logits: Tensor, turns: Sequence[_Turn]) -> list[list[int]]:
    """For each turn and each of its next places, the likeliest token or the one that it draws."""
    logits = logits.float().nan_to_num()
    if banned := turns[0].banned:  # the turns of one batch are all drawn alike
        logits[..., list(banned)] = -math.inf
    best, tokens = logits.max(dim=2, keepdim=True)
    if temperature := max(turn.temperature for turn in turns):
        if min_p := turns[0].min_p:
            logits = logits.masked_fill(logits < best + math.log(min_p), -math.inf)
        below = ((logits - best) / temperature).softmax(dim=2).cumsum(dim=2)
        draws = below.new_tensor([turn.draws(logits.shape[1]) for turn in turns])[..., None]
        drawn = torch.searchsorted(below, draws * below[..., -1:], right=True)
        sampled = tokens.new_tensor([bool(turn.temperature) for turn in turns]).bool()
        tokens = drawn.clamp_max(logits.shape[2] - 1).where(sampled[:, None, None], tokens)
    return tokens[..., 0].tolist()


def _shared(rows: Sequence[Prompt]) -> int:
    return len(os.path.commonprefix(rows))  # noqa: RUF071 (these are not paths)
