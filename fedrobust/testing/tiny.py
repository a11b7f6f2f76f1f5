"""Make a real transformers model that is small enough to run a federation in seconds.

``tiny_model`` builds and pretrains it on the spot, from fixed seeds, so it needs no download.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from string import ascii_letters
from typing import Any

import torch

from fedrobust import seeds
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Encoder
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training.batches import padded

_PRETRAINING_STEPS = 90
_PRETRAINING_BATCH_SIZE = 24

_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' + m.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)


def tiny_model(folder: str | os.PathLike[str]) -> str:
    """Save a two-layer Llama in ``folder``, and return what to put in ``model.name``.

    The demo task is to name the department of a shop that sells some item. The model is pretrained
    for a few seconds to answer with a number for that department, so that it has knowledge for LoRA
    to draw on. It has never seen the task's own answers, which are the departments' names.
    """
    model, tokenizer = _pretrained()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return os.fspath(folder)


def small_tokenizer(texts: Iterable[str], size: int) -> Any:
    """Train a byte-level BPE tokenizer of at most ``size`` tokens, with a chat template."""
    import tokenizers
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = byte_level
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    role_names = ["user", "assistant"] * 1000  # repeated, so that each becomes one token
    bpe.train_from_iterator([*texts, *role_names], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|end|>", chat_template=_CHAT_TEMPLATE
    )


def small_llama(tokenizer: Any, width: int, layers: int) -> Any:
    """Build an untrained Llama. Its weights are the same on every call."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=512,
        initializer_range=0.06,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        # LoRA does not train the output layer, so its weights must start large enough for the
        # model to give confident answers.
        torch.nn.init.normal_(model.lm_head.weight, std=0.2)
        torch.nn.init.normal_(model.model.embed_tokens.weight, std=1.0)
    return model


@cache
def _pretrained() -> tuple[Any, Any]:
    """The tiny model and its tokenizer, made once in a process."""
    rows, _ = demo_task()
    texts = (message["content"] for row in rows for message in row.messages)
    tokenizer = small_tokenizer(texts, size=700)
    model = small_llama(tokenizer, width=64, layers=2)
    model.model.embed_tokens.weight.data *= 0.1  # so that a few steps can reshape the embeddings
    # A trained output layer would learn never to give the task's answers, which it does not see.
    model.lm_head.requires_grad_(False)

    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    examples = map(Encoder(tokenizer).encode, _pretraining_rows(rows))
    for _ in range(_PRETRAINING_STEPS):
        batch = padded(tuple(islice(examples, _PRETRAINING_BATCH_SIZE)))
        logits = model(**batch.inputs).logits.flatten(0, 1)[batch.sources]
        torch.nn.functional.cross_entropy(logits, batch.targets).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model, tokenizer


def _pretraining_rows(rows: Sequence[Sample]) -> Iterator[Sample]:
    """Draw from ``rows`` without end, with each answer replaced by its department's number.

    Random letters around each prompt teach the model to ignore wordings that it does not know.
    """
    departments = sorted({row.answer for row in rows})
    rng = seeds.generator("tiny")

    def random_letters(limit: int) -> str:
        return "".join(rng.choice(list(ascii_letters), rng.integers(limit)))

    while True:
        row = rows[int(rng.integers(len(rows)))]
        prompt = f"{random_letters(12)} {row.prompt} {random_letters(4)}".strip()
        yield Sample.of(prompt, str(departments.index(row.answer)))
