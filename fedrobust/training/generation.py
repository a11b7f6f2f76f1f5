"""Generate text for many prompts in one batch.

There are three ways in:

- ``generate_answers`` answers samples greedily, for evaluation and distillation.
- ``generate_turns`` gives the next turn of conversations that keep their caches, for agents.
- ``sample_continuations`` draws random text with no chat template.

Each describes what it wants of a prompt as a ``Turn`` (``turns.py``), and calls ``decode``.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Progress, silent
from fedrobust.training.decoding import decode
from fedrobust.training.learner import Learner
from fedrobust.training.streams import Stream
from fedrobust.training.turns import Prompt, Sampling, Turn


@dataclass(frozen=True)
class Generated:
    """A model's answer."""

    text: str
    ended: bool
    """Whether the model stopped by itself. If not, a limit on tokens cut the answer."""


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
    turns = []
    for sample in samples:
        prompt = answer_prompt(learner, sample, max_new_tokens)
        limit = _tokens_that_fit(learner, prompt, max_new_tokens)
        turns.append(Turn(prompt, Stream(), limit, learner.encoder.stop_tokens))

    def report() -> None:
        progress("Answering", sum(turn.is_over for turn in turns), len(turns))

    learner.load_adapter(adapter)
    decode(learner, turns, before_batch=report)
    return [
        Generated(learner.encoder.chat.answer_in(_text(learner, turn.tokens)), turn.has_stopped)
        for turn in turns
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
    turns = []
    for prompt, stream in zip(prompts, streams, strict=True):
        limit = _tokens_that_fit(learner, prompt, max_new_tokens)
        turns.append(Turn(prompt, stream, limit, learner.encoder.stop_tokens, sampling))
    learner.load_adapter(adapter)
    decode(learner, turns, keeps_caches=True)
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
    # The order in which the turns draw decides their text, so a stored run depends on it.
    turns = {
        row: Turn(prompts[row], Stream(rng=rng), max_new_tokens, (), sampling, banned=end_tokens)
        for row in sorted(prompts, key=lambda row: -len(prompts[row]))
    }
    learner.load_adapter(adapter)
    decode(learner, list(turns.values()))
    return [_text(learner, turns[row].tokens) for row in prompts]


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


def _tokens_that_fit(learner: Learner, prompt: Prompt, max_new_tokens: int) -> int:
    """How many tokens may follow ``prompt``, so that both stay within the model's context."""
    return min(max_new_tokens, learner.context_length - len(prompt))


def _text(learner: Learner, tokens: Sequence[int]) -> str:
    """Decode ``tokens``, without any end token."""
    encoder = learner.encoder
    return encoder.tokenizer.decode([token for token in tokens if token not in encoder.stop_tokens])
