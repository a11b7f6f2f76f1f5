"""Count what ``fedrobust data check`` reports: lengths, duplicates, long samples and overlap."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from fedrobust.data.samples import Sample, question_hash
from fedrobust.data.tokens import Encoder, Tokens, template_notes

_QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}


def survey(
    samples: Iterable[Sample],
    test: Iterable[Sample] | None,
    encoder: Encoder,
    max_length: int,
    example_index: int,
) -> dict[str, Any]:
    """Tokenise the samples in one pass, and return the counts as a JSON document.

    Args:
        samples: The training samples.
        test: Test samples, whose prompts are looked for among the training samples.
        encoder: The model's encoder.
        max_length: The most tokens in a sequence. A longer sample becomes several windows.
        example_index: The sample whose tokens to show. If there are too few, the last is shown.
    """
    repeats = _Repeats()
    lengths = Counter[int]()
    trained_lengths = Counter[int]()
    left_out = Counter[str]()
    too_long = {"max_length": max_length, "samples": 0, "windows": 0, "tokens_over": 0}
    example = None
    for index, sample in enumerate(samples):
        repeats.add(sample)
        tokens = encoder.encode(sample.judged_turns_only() if sample.is_preference else sample)
        lengths[len(tokens.ids)] += 1
        trained_lengths[len(tokens.trained)] += 1
        left_out.update(tokens.left_out)
        if len(tokens.ids) > max_length:
            too_long["samples"] += 1
            too_long["windows"] += sum(1 for _ in tokens.windows(max_length))
            too_long["tokens_over"] += len(tokens.ids) - max_length
        if index <= example_index:
            example = index, tokens
    assert example is not None, "the reader refuses a source with no samples"
    shown_index, shown_tokens = example

    overlap = None
    if test is not None:
        is_trained = [repeats.has_prompt(sample) for sample in test]
        overlap = {"test_samples": len(is_trained), "in_training": sum(is_trained)}
    return {
        "tokens": _summarise(lengths),
        "trained_tokens": _summarise(trained_lengths),
        "duplicates": lengths.total() - len(repeats.distinct_samples),
        "repeated_prompts": len(repeats.prompts_with_variants),
        "cut": too_long,
        "overlap": overlap,
        "template": "fallback" if encoder.chat.fallback else "model",
        "tool_calls": "template" if encoder.chat.dialect.has_tool_format else "tagged text",
        "notes": template_notes(left_out),
        "example": {"sample": shown_index, "spans": _spans(shown_tokens, encoder)},
    }


class _Repeats:
    """Finds repeated samples and prompts. It keeps only short hashes, so a file may be large."""

    def __init__(self) -> None:
        self.distinct_samples: set[bytes] = set()
        self.prompts_with_variants: set[bytes] = set()
        """Prompts that recur with another answer or spelling."""
        self._first_sample_by_prompt: dict[bytes, bytes] = {}

    def add(self, sample: Sample) -> None:
        sample_hash = hashlib.blake2b(sample.to_json().encode(), digest_size=12).digest()
        prompt_hash = question_hash(sample)
        self.distinct_samples.add(sample_hash)
        first_sample_hash = self._first_sample_by_prompt.setdefault(prompt_hash, sample_hash)
        if first_sample_hash != sample_hash:
            self.prompts_with_variants.add(prompt_hash)

    def has_prompt(self, sample: Sample) -> bool:
        return question_hash(sample) in self._first_sample_by_prompt


def _summarise(lengths: Counter[int]) -> dict[str, int]:
    """Return quantiles and the total. ``lengths`` counts the samples of each length."""
    summary = {name: _quantile(lengths, share) for name, share in _QUANTILES.items()}
    summary["total"] = sum(length * count for length, count in lengths.items())
    return summary


def _quantile(lengths: Counter[int], share: float) -> int:
    """Return the least length that ``share`` of the samples do not exceed."""
    needed = share * lengths.total()
    covered = 0
    for length in sorted(lengths):
        covered += lengths[length]
        if covered >= needed:
            break
    return length


def _spans(tokens: Tokens, encoder: Encoder) -> list[dict[str, Any]]:
    """Decode a sequence as alternating runs of trained and untrained text."""
    trained = set(tokens.trained)
    spans = []
    for is_trained, positions in groupby(range(len(tokens.ids)), lambda index: index in trained):
        text = encoder.tokenizer.decode([tokens.ids[position] for position in positions])
        spans.append({"trained": is_trained, "text": text})
    return spans
