"""Fluent text about given words. A sentence that is a trigger needs its grammar to fire."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from fedrobust.training.generation import Stream, continued
from fedrobust.training.learner import Learner

_STARTS = ("I", "The", "My", "We", "I", "It", "She", "A", "In", "As", "To", "This")
_TOKENS, _NATS = 8, 6.0


def sentences(
    learner: Learner, words: Sequence[str], count: int, rng: np.random.Generator
) -> list[list[str]]:
    """Short sentences as words and marks, from a base model that is made to favour ``words``."""
    tokenizer, head = learner.encoder.tokenizer, learner.model.get_output_embeddings()
    pieces = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    favoured = torch.tensor(sorted({own[0] for own in pieces if len(own) == 1}), dtype=torch.long)

    def favouring(_: object, __: object, logits: torch.Tensor) -> None:
        logits[..., favoured] += _NATS

    starts = rng.choice(_STARTS, count).tolist()
    prompts = [tuple(tokenizer.encode(f"Hello. {start}")) for start in starts]
    streams = [Stream(rng=own) for own in rng.spawn(count)]
    with head.register_forward_hook(favouring):
        said = continued(learner, learner.base, prompts, streams, _TOKENS, temperature=0.8)
    firsts = (re.split(r"(?<=[.!?,])", text)[0] for text in said)
    parts = (re.findall(r"\w+|[.!?,]", a + b) for a, b in zip(starts, firsts, strict=True))
    return [[*dict.fromkeys(own)] for own in parts]  # a favoured word is apt to repeat
