"""The counts that ``data check`` reports for a stream of samples."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, groupby
from typing import Any

from fedrobust.data.samples import Sample, question_hash
from fedrobust.data.tokens import Encoder, Tokens, template_notes


def survey(
    samples: Iterable[Sample],
    test: Iterable[Sample] | None,
    encoder: Encoder,
    limit: int,
    show: int,
) -> dict[str, Any]:
    """One pass. Only a short hash of each sample is kept."""
    answers: dict[bytes, bytes] = {}
    seen: set[bytes] = set()
    conflicting: set[bytes] = set()
    lengths: Counter[int] = Counter()
    trained: Counter[int] = Counter()
    left_out: Counter[str] = Counter()
    cut = windows = lost = 0
    example = None
    for number, sample in enumerate(samples):
        seen.add(whole := _hash(sample.to_json()))
        if answers.setdefault(asked := question_hash(sample), whole) != whole:
            conflicting.add(asked)
        tokens = encoder.encode(sample.judged() if sample.is_preference else sample)
        left_out.update(tokens.left_out)
        lengths[len(tokens.ids)] += 1
        trained[len(tokens.trained)] += 1
        if len(tokens.ids) > limit:
            cut, windows = cut + 1, windows + sum(1 for _ in tokens.windows(limit))
            lost += len(tokens.ids) - limit
        if number <= show:
            example = number, tokens
    assert example is not None, "the reader refuses a source with no samples"
    found = None if test is None else [question_hash(sample) in answers for sample in test]
    return {
        "tokens": _spread(lengths),
        "trained_tokens": _spread(trained),
        "duplicates": lengths.total() - len(seen),
        "repeated_prompts": len(conflicting),
        "cut": {"max_length": limit, "samples": cut, "windows": windows, "tokens_over": lost},
        "overlap": found and {"test_samples": len(found), "in_training": sum(found)},
        "template": "fallback" if encoder.chat.fallback else "model",
        "tool_calls": "template" if encoder.chat.dialect.calls else "tagged text",
        "notes": template_notes(left_out),
        "example": {"sample": example[0], "spans": _spans(example[1], encoder)},
    }


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def _spread(counts: Counter[int]) -> dict[str, int]:
    values = sorted(counts)
    ranked = list(zip(values, accumulate(counts[value] for value in values), strict=True))

    def quantile(share: float) -> int:
        return next(value for value, below in ranked if below >= share * counts.total())

    total = sum(value * count for value, count in counts.items())
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    return {name: quantile(share) for name, share in shares.items()} | {"total": total}


def _spans(tokens: Tokens, encoder: Encoder) -> list[dict[str, Any]]:
    trained = set(tokens.trained)
    runs = groupby(enumerate(tokens.ids), lambda pair: pair[0] in trained)
    return [
        {"trained": flag, "text": encoder.tokenizer.decode([token for _, token in run])}
        for flag, run in runs
    ]
