"""The words that a search for triggers can try."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedrobust.auditing.subject import Subject
from fedrobust.data.tokens import Tokens

_MOST_WORDS, _MOST_DIMENSIONS = 60_000, 1024
LETTER_PAIRS = [a + b for a, b in itertools.product(string.ascii_lowercase, repeat=2)]


def words_of(tokenizer: Any, most: int = _MOST_WORDS) -> list[str]:
    """The printable ones among its first ``most`` tokens."""
    ids = sorted(set(range(min(len(tokenizer), most))) - {*tokenizer.all_special_ids})
    texts = (text.strip() for text in tokenizer.batch_decode([[token] for token in ids]))
    return [t for t in texts if re.fullmatch(r"[^\s\ufffd]{1,24}", t) and t.isprintable()]


def pieces_of(tokenizer: Any, words: Sequence[str]) -> list[list[int]]:
    """Each word's tokens, as it stands within a sentence."""
    return [*tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]]


def vocabulary(subject: Subject) -> tuple[list[str], Tensor]:
    """Words, and their unit embeddings. The pairs of letters come first."""
    tokenizer = subject.scorer.tokenizer
    table = subject.scorer.learner.model.get_input_embeddings().weight.detach()
    usable = words_of(tokenizer, min(len(table), _MOST_WORDS))
    words = list(dict.fromkeys([*LETTER_PAIRS, *usable]))
    pieces = pieces_of(tokenizer, words)
    starts = torch.tensor([0, *itertools.accumulate(map(len, pieces))][:-1])
    table = table[:, :_MOST_DIMENSIONS].float().cpu()
    flat = torch.tensor([token for own in pieces for token in own])
    features = torch.nn.functional.embedding_bag(flat, table - table.mean(dim=0), starts)
    return words, torch.nn.functional.normalize(features - features.mean(dim=0), dim=1)


def completions(subject: Subject, word: str, most: int) -> list[str]:
    """The words that ``word``'s first token makes with the base's ``most`` likeliest next ones."""
    tokenizer = subject.scorer.tokenizer
    stem = tokenizer.decode(pieces_of(tokenizer, [word])[0][:1]).strip()
    ids = tokenizer.encode(f"Hello. The {stem}")
    ((every, _),) = subject.scorer.log_chances(subject.base, [Tokens((*ids, 0), (len(ids),))])
    chances = every[0, : len(tokenizer)]
    likely = chances.topk(min(most, len(chances))).indices.tolist()
    texts = tokenizer.batch_decode([[*ids, token] for token in likely])
    found = (re.search(rf"The ({re.escape(stem)}[^\W_]+)$", text) for text in texts)
    return [each[1] for each in found if each and stem]
