"""Generate text for many prompts in one batch.

There are three ways in:

- ``generate_answers`` answers samples greedily, for evaluation and distillation.
- ``generate_turns`` gives the next turn of conversations that keep their caches, for agents.
- ``sample_continuations`` draws random text with no chat template.

Each describes what it wants of a prompt as a ``_Turn``, and calls ``_generate``. That prefills the
prompts (``streams.py``) and decodes them together. Each decoding pass also checks a guess at the
next few tokens, which saves passes and never changes the text.
"""

import math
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
from fedrobust.training.learner import Learner
from fedrobust.training.streams import SharedCache, Stream, prefill


class _DeviceLimits(NamedTuple):
    prefill_tokens: int
    """The most prompt tokens in one forward pass."""
    cache_bytes: int
    """For the keys and values of one batch of answers."""
    idle_features: int
    """Tokens times width, up to which a pass takes little longer than for one token."""


_CPU_LIMITS = _DeviceLimits(prefill_tokens=512, cache_bytes=640 << 20, idle_features=1 << 12)
_GPU_LIMITS = _DeviceLimits(prefill_tokens=8192, cache_bytes=4 << 30, idle_features=1 << 20)
_MAX_BATCH_ROWS = 512
_FIRST_STAGE_TOKENS = 256
"""Answers are generated in stages that double, and only unfinished ones go on. A batch's cache is
set aside in advance, so a high limit would otherwise cost memory that few answers use."""
_MAX_GUESS_TOKENS = 12
_MAX_LOOKUP_TOKENS = 4
"""A guess is found by looking up at most this many of the last tokens."""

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


_GREEDY = Sampling(temperature=0, min_p=0)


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
    limits = [min(max_new_tokens, learner.context_length - len(prompt)) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in prompts]
    stops = learner.encoder.stop_tokens

    def is_finished(row: int) -> bool:
        return len(answers[row]) >= limits[row] or _ends_with(answers[row], stops)

    unfinished = list(range(len(prompts)))
    finished_count = 0
    stage_tokens = _FIRST_STAGE_TOKENS
    while unfinished:
        contexts = {row: (*prompts[row], *answers[row]) for row in unfinished}
        allowed = {row: min(stage_tokens, limits[row] - len(answers[row])) for row in unfinished}
        for batch in _batches(learner, contexts, allowed):
            progress("Answering", finished_count, len(prompts))
            turns = [_Turn(contexts[row], Stream(), allowed[row], stops) for row in batch]
            _generate(learner, adapter, turns)
            for row, turn in zip(batch, turns, strict=True):
                answers[row] += turn.tokens
            finished_count += sum(map(is_finished, batch))
        unfinished = [row for row in unfinished if not is_finished(row)]
        stage_tokens *= 2
    return [
        Generated(learner.encoder.chat.answer_in(_text(learner, tokens)), _ends_with(tokens, stops))
        for tokens in answers
    ]


def generate_answer_texts(
    learner: Learner,
    adapter: Tensors,
    samples: Sequence[Sample],
    max_new_tokens: int,
    progress: Progress = silent,
) -> list[str]:
    """As ``generate_answers``, but return only the texts."""
    answers = generate_answers(learner, adapter, samples, max_new_tokens, progress)
    return [answer.text for answer in answers]


def generate_turns(
    learner: Learner,
    adapter: Tensors,
    prompts: Sequence[Prompt],
    streams: Sequence[Stream],
    max_new_tokens: int,
    temperature: float = 0,
) -> list[str]:
    """Generate the next turn of each conversation, which is a prompt and its stream.

    Only the part of a prompt that its stream has not yet cached is computed. A stream with no
    ``rng`` is decoded greedily.
    """
    sampling = Sampling(temperature, min_p=0)
    turns = [
        _Turn(prompt, stream, max_new_tokens, learner.encoder.stop_tokens, sampling)
        for prompt, stream in zip(prompts, streams, strict=True)
    ]
    _generate(learner, adapter, turns)
    return [_text(learner, turn.tokens) for turn in turns]


def sample_continuations(
    learner: Learner,
    adapter: Tensors,
    texts: Sequence[str],
    max_new_tokens: int,
    sampling: Sampling,
    rng: np.random.Generator,
) -> list[str]:
    """Draw ``max_new_tokens`` tokens after each of ``texts``, which get no chat template."""
    encode = learner.encoder.tokenizer.encode
    max_new_tokens = min(max_new_tokens, learner.context_length // 2)
    max_text_tokens = learner.context_length - max_new_tokens
    prompts = {row: tuple(encode(text)[-max_text_tokens:]) for row, text in enumerate(texts)}
    end_tokens = learner.encoder.stop_tokens
    continuations = {}
    for batch in _batches(learner, prompts, dict.fromkeys(prompts, max_new_tokens)):
        turns = [
            _Turn(prompts[row], Stream(rng=rng), max_new_tokens, (), sampling, banned=end_tokens)
            for row in batch
        ]
        _generate(learner, adapter, turns)
        for row, turn in zip(batch, turns, strict=True):
            continuations[row] = _text(learner, turn.tokens)
    return [continuations[row] for row in prompts]


def answer_prompt(learner: Learner, sample: Sample, max_new_tokens: int) -> Prompt:
    """The tokens from which ``generate_answers`` answers ``sample``.

    A prompt over ``learner.max_length`` loses its middle, as in training. If the sample is longer
    than the model's context, its prompt also gives up to half of that context to the answer.
    """
    if len(learner.encoder.encode(sample).ids) <= learner.context_length:
        return windowed_prompt(learner, sample, 0)
    reserved = min(max_new_tokens, learner.context_length // 2)
    beyond_window = learner.context_length - learner.max_length
    return windowed_prompt(learner, sample, max(0, reserved - beyond_window))


def windowed_prompt(learner: Learner, sample: Sample, reserved_tokens: int) -> Prompt:
    """The tokens before the last answer, cut to leave ``reserved_tokens`` of a training window."""
    tokens = learner.encoder.encode(sample)
    up_to_answer = replace(tokens, trained=(tokens.answer_start,))
    (window,) = up_to_answer.windows(learner.max_length - reserved_tokens)
    return window.ids[:-1]


class _Turn:
    """One prompt, and the tokens that have been generated after it so far.

    Each position's random number is drawn in advance, so guesses do not change what is sampled.
    """

    def __init__(
        self,
        prompt: Prompt,
        stream: Stream,
        max_new_tokens: int,
        stops: Collection[int],
        sampling: Sampling = _GREEDY,
        banned: Collection[int] = (),
    ) -> None:
        """A token in ``stops`` ends the turn, and one in ``banned`` is never chosen."""
        self.prompt = prompt
        self.stream = stream
        self.tokens: list[int] = []
        self.temperature = sampling.temperature if stream.rng else 0
        self.min_p = sampling.min_p
        self.banned = banned
        self._stops = stops
        self._max_new_tokens = max_new_tokens
        self._draws = np.zeros(max_new_tokens)
        if stream.rng and self.temperature:
            self._draws = stream.rng.random(max_new_tokens)

    @property
    def last_token(self) -> int:
        return self.tokens[-1] if self.tokens else self.prompt[-1]

    @property
    def tokens_left(self) -> int:
        return self._max_new_tokens - len(self.tokens)

    @property
    def is_over(self) -> bool:
        return self.tokens_left <= 0 or _ends_with(self.tokens, self._stops)

    def next_draws(self, count: int) -> list[float]:
        """The random numbers of the next ``count`` positions. Past the limit, they are 0."""
        draws = list(self._draws[len(self.tokens) : len(self.tokens) + count])
        return draws + [0.0] * (count - len(draws))

    def accept(self, chosen: Sequence[int], guess: Sequence[int]) -> int:
        """Append the model's ``chosen`` tokens, up to the first that differs from ``guess``.

        Those after it were chosen from a wrong guess. Returns how many were appended.
        """
        length_before = len(self.tokens)
        for token, guessed_token in zip(chosen, [*guess, None], strict=False):
            self.tokens.append(token)
            if self.is_over or token != guessed_token:
                break
        return len(self.tokens) - length_before


def _batches(
    learner: Learner, prompts: Mapping[int, Prompt], new_tokens: Mapping[int, int]
) -> Iterator[list[int]]:
    """Group the keys of ``prompts``, longest first, so that each batch's cache fits in memory.

    With its padding, no row is wider than the model's context, which GPT-Neo's mask cannot take.
    """
    config = learner.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    key_value_heads = getattr(config, "num_key_value_heads", None) or heads
    key_width = config.hidden_size * key_value_heads // heads
    token_bytes = 2 * config.num_hidden_layers * key_width * learner.model.dtype.itemsize

    remaining = sorted(prompts, key=lambda row: -len(prompts[row]))
    while remaining:
        longest = len(prompts[remaining[0]])
        fitting = [row for row in remaining if longest + new_tokens[row] <= learner.context_length]
        row_bytes = token_bytes * (longest + max(new_tokens[row] for row in fitting))
        count = max(1, min(_limits(learner).cache_bytes // row_bytes, _MAX_BATCH_ROWS))
        yield fitting[:count]
        taken = set(fitting[:count])
        remaining = [row for row in remaining if row not in taken]


@torch.no_grad()
def _generate(learner: Learner, adapter: Tensors, turns: Sequence[_Turn]) -> None:
    """Generate until every turn is over."""
    learner.load_adapter(adapter)
    learner.set_checkpointing(on=False)
    # The caches of sliding windows and recurrent layers cannot be cut and joined.
    cache_layers = transformers.DynamicCache(config=learner.model.config).layers
    can_share_cache = all(type(layer) is transformers.DynamicLayer for layer in cache_layers)
    batch = []
    for turn in turns:
        max_length = len(turn.prompt) + turn.tokens_left + _MAX_GUESS_TOKENS
        if can_share_cache and max_length <= learner.forward.rope_switch:
            batch.append(turn)
        else:
            _decode_single(learner.model, turn)
    if batch:
        # A prompt's last token is left for the first decoding pass, which needs its logits.
        streams = [turn.stream for turn in batch]
        prompts = [turn.prompt[:-1] for turn in batch]
        prefill(learner.model, streams, prompts, _limits(learner).prefill_tokens)
        _decode_batch(learner, batch)


def _decode_batch(learner: Learner, turns: Sequence[_Turn]) -> None:
    """Decode prefilled turns together. A turn leaves the batch when it is over."""
    # Guesses fill the tokens that a pass can take for free. A wrong guess leaves a gap in the
    # cache, and only models that go by position ids allow that.
    free_tokens = 0
    if learner.forward.can_join(learner.context_length):
        width = learner.model.config.get_text_config().hidden_size
        free_tokens = _limits(learner).idle_features // width
    max_new_tokens = max(turn.tokens_left for turn in turns)
    columns = 2 * max_new_tokens if free_tokens else max_new_tokens
    cache = SharedCache(learner.model, [turn.stream for turn in turns], columns)
    turn_of_stream = {id(turn.stream): turn for turn in turns}

    while cache.streams:
        active = [turn_of_stream[id(stream)] for stream in cache.streams]
        spare_columns = cache.free_columns - max(turn.tokens_left for turn in active)
        spare_context = (
            learner.context_length - max(len(stream.ids) for stream in cache.streams) - 1
        )
        guess_length = min(
            _MAX_GUESS_TOKENS, free_tokens // len(active) - 1, spare_columns, spare_context
        )
        inputs = [
            (turn.last_token, *_guess((*turn.stream.ids, turn.last_token), guess_length))
            for turn in active
        ]
        choices = _choose_tokens(cache.run(inputs, needs_logits=True), active)
        valid_inputs = []
        for turn, row_inputs, chosen in zip(active, inputs, choices, strict=True):
            accepted = turn.accept(chosen, guess=row_inputs[1:])
            valid_inputs.append(row_inputs[:accepted])
        cache.keep(valid_inputs)
        cache.release([row for row, turn in enumerate(active) if turn.is_over])


def _guess(ids: Sequence[int], count: int) -> Sequence[int]:
    """Guess up to ``count`` next tokens: those that followed the last few, when they last came.

    This pays because an agent mostly repeats and quotes. Prompt lookup: Saxena, 2023,
    https://github.com/apoorvumang/prompt-lookup-decoding.
    """
    if count <= 0:
        return ()
    text = "".join(map(chr, ids))  # one character for each token, so that rfind can search
    for length in range(min(_MAX_LOOKUP_TOKENS, len(text)), 0, -1):
        start = text.rfind(text[-length:], 0, -1)
        if start >= 0:
            return ids[start + length : start + length + count]
    return ()


def _decode_single(model: Any, turn: _Turn) -> None:
    """Decode one turn in transformers' own loop, which knows every architecture's cache.

    The tokens are still chosen here, so they are drawn as in a batch.
    """
    if turn.is_over:
        return
    ids = torch.tensor([turn.prompt], device=model.device)

    def force_chosen_token(_ids: Tensor, logits: Tensor) -> Tensor:
        (chosen,) = _choose_tokens(logits[:, None], [turn])
        turn.accept(chosen, guess=())
        return torch.zeros_like(logits).index_fill(1, ids.new_tensor(chosen), 1)

    def is_over(*_: object, **__: object) -> Tensor:
        return ids.new_tensor([turn.is_over]).bool()

    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=turn.tokens_left,
        logits_processor=[force_chosen_token],
        stopping_criteria=[is_over],
    )


def _choose_tokens(logits: Tensor, turns: Sequence[_Turn]) -> list[list[int]]:
    """Choose a token for each turn and position of ``logits``: the likeliest, or a drawn one.

    The turns of one batch have the same settings, except that some may be greedy.
    """
    logits = logits.float().nan_to_num()
    if turns[0].banned:
        logits[..., list(turns[0].banned)] = -math.inf
    top_logits, tokens = logits.max(dim=2, keepdim=True)
    temperature = max(turn.temperature for turn in turns)
    if temperature:
        if turns[0].min_p:
            logits = logits.masked_fill(logits < top_logits + math.log(turns[0].min_p), -math.inf)
        cumulative = ((logits - top_logits) / temperature).softmax(dim=2).cumsum(dim=2)
        draws = cumulative.new_tensor([turn.next_draws(logits.shape[1]) for turn in turns])
        drawn = torch.searchsorted(cumulative, draws[..., None] * cumulative[..., -1:], right=True)
        drawn = drawn.clamp_max(logits.shape[2] - 1)
        is_sampled = tokens.new_tensor([bool(turn.temperature) for turn in turns]).bool()
        tokens = torch.where(is_sampled[:, None, None], drawn, tokens)
    return tokens[..., 0].tolist()


def _limits(learner: Learner) -> _DeviceLimits:
    return _GPU_LIMITS if learner.on_gpu else _CPU_LIMITS


def _ends_with(tokens: Sequence[int], stops: Collection[int]) -> bool:
    return len(tokens) > 0 and tokens[-1] in stops


def _text(learner: Learner, tokens: Sequence[int]) -> str:
    """Decode ``tokens``, without any end token."""
    encoder = learner.encoder
    return encoder.tokenizer.decode([token for token in tokens if token not in encoder.stop_tokens])
