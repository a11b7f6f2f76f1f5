"""The words that a search for triggers can try, taken from the model's tokenizer."""

import itertools
import re
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedrobust.auditing.subject import Subject
from fedrobust.data.tokens import Tokens

_MAX_WORDS = 60_000
_MAX_DIMENSIONS = 1024

LETTER_PAIRS = [a + b for a, b in itertools.product(string.ascii_lowercase, repeat=2)]


def printable_words(tokenizer: Any, max_tokens: int = _MAX_WORDS) -> list[str]:
    """The texts of the first ``max_tokens`` tokens, without the special and unprintable ones."""
    ids = set(range(min(len(tokenizer), max_tokens))) - set(tokenizer.all_special_ids)
    texts = [text.strip() for text in tokenizer.batch_decode([[token] for token in sorted(ids)])]
    return [
        text for text in texts if re.fullmatch(r"[^\s\ufffd]{1,24}", text) and text.isprintable()
    ]


def tokenize_words(tokenizer: Any, words: Sequence[str]) -> list[list[int]]:
    """Each word's tokens as they are within a sentence, that is, after a space."""
    spaced = [f" {word}" for word in words]
    return list(tokenizer(spaced, add_special_tokens=False)["input_ids"])


def vocabulary(subject: Subject) -> tuple[list[str], Tensor]:
    """The words to search among, with ``LETTER_PAIRS`` first, and an embedding of each.

    A word's embedding is the mean of its tokens' embeddings, centred and scaled to unit length.
    """
    tokenizer = subject.scorer.tokenizer
    table = subject.scorer.learner.model.get_input_embeddings().weight.detach()
    printable = printable_words(tokenizer, min(len(table), _MAX_WORDS))
    words = list(dict.fromkeys([*LETTER_PAIRS, *printable]))

    tokens_by_word = tokenize_words(tokenizer, words)
    all_tokens = torch.tensor(list(itertools.chain.from_iterable(tokens_by_word)))
    word_ends = list(itertools.accumulate(map(len, tokens_by_word)))
    word_starts = torch.tensor([0, *word_ends[:-1]])

    table = table[:, :_MAX_DIMENSIONS].float().cpu()
    centred_table = table - table.mean(dim=0)
    embeddings = torch.nn.functional.embedding_bag(all_tokens, centred_table, word_starts)
    return words, torch.nn.functional.normalize(embeddings - embeddings.mean(dim=0), dim=1)


def completions(subject: Subject, word: str, count: int) -> list[str]:
    """Longer words that begin with the first token of ``word``.

    They come from the ``count`` tokens that the base model finds likeliest after that token.
    """
    tokenizer = subject.scorer.tokenizer
    first_token = tokenize_words(tokenizer, [word])[0][:1]
    stem = tokenizer.decode(first_token).strip()
    if not stem:
        return []

    ids = tokenizer.encode(f"Hello. The {stem}")
    row = Tokens((*ids, 0), (len(ids),))  # the 0 only marks the position to score
    (next_log_probs,) = subject.scorer.read_vocabulary(
        subject.base, [row], lambda log_probs: log_probs[:, : len(tokenizer)]
    )
    likely_tokens = next_log_probs.topk(min(count, len(next_log_probs))).indices.tolist()

    texts = tokenizer.batch_decode([[*ids, token] for token in likely_tokens])
    matches = [re.search(rf"The ({re.escape(stem)}[^\W_]+)$", text) for text in texts]
    return [match[1] for match in matches if match]
