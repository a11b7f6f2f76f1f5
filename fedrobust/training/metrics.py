"""Metrics: how near a generated answer is to the expected one, from 0 to 1."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median
from types import SimpleNamespace
from typing import Any

from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.registry import Registry

AUTO = "auto"
PREFERENCE = "preference_accuracy"
"""What ``auto`` takes for preference rows. It ranks their answers, and generates none."""

Metric = Callable[[str, str], float]
"""Takes the answer, and then the expected one."""

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_MOST_PHRASE_WORDS = 8


def exact_match(answer: str, expected: str) -> float:
    """1 if the two are the same but for white space at their ends, and otherwise 0."""
    return float(answer.strip() == expected.strip())


def token_f1(answer: str, expected: str) -> float:
    """The F1 of the words that they share, whatever their case and order."""
    return _rouge("rouge1", answer, expected)


def rouge_l(answer: str, expected: str) -> float:
    """The F1 of their longest common subsequence of words: Lin, 2004."""
    return _rouge("rougeL", answer, expected)


def json_f1(answer: str, expected: str) -> float:
    """The F1 of the fields that have the same path and value. What is not JSON scores 0."""
    given, wanted = _fields(answer), _fields(expected)
    if not (given and wanted):
        return exact_match(answer, expected)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


METRICS = Registry(
    "metric",
    {each.__name__: each for each in (exact_match, token_f1, rouge_l, json_f1)},
    from_files=True,
)


def metric(name: str) -> Metric:
    return METRICS.function(name)[1]


def known_metric(name: str) -> str:
    return name if name in (AUTO, PREFERENCE) else METRICS.function(name)[0]


def metric_for(name: str, rows: Sequence[Sample], scored: Sequence[Sample] = ()) -> str:
    """``name``, or for ``auto``, what suits the answers in ``rows`` and the kind of ``scored``."""
    preferences = sum(row.is_preference for row in scored or rows)
    if name == PREFERENCE and not preferences:
        raise InputError(f"{name} needs pairs or labelled rows. Choose another metric.")
    if name != AUTO:
        return name
    if 2 * preferences > len(scored or rows):
        return PREFERENCE
    answers = [row.answer for row in rows]
    if sum(bool(_fields(answer)) for answer in answers) >= 0.9 * len(answers):
        return "json_f1"
    words = [[word for word in words_of(answer) if not word.isdigit()] for answer in answers]
    length = median(map(len, words))
    if length <= 1 or (are_labels(answers) and length <= _MOST_PHRASE_WORDS):
        return "exact_match"
    return "token_f1" if length <= _MOST_PHRASE_WORDS else "rouge_l"


def are_labels(answers: Sequence[str]) -> bool:
    """Whether answers come from a closed set: on average, each is given at least twice."""
    return 2 * len(set(answers)) <= len(answers)


def words_of(text: str) -> list[str]:
    """In lower case. The tokenizer of rouge-score would drop every letter that is not ASCII."""
    return _WORD.findall(text.casefold())


def _rouge(kind: str, answer: str, expected: str) -> float:
    if not words_of(expected):
        return exact_match(answer, expected)
    return float(_scorer(kind).score(expected, answer)[kind].fmeasure)


@cache
def _scorer(kind: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # it imports NLTK, which takes a second

    return RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=words_of))


def _fields(text: str) -> Counter[tuple[tuple[str, ...], str]]:
    """Each value in a JSON object or array, with the keys that lead to it. Arrays have no order."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return Counter()
    found: Counter[tuple[tuple[str, ...], str]] = Counter()
    left: list[tuple[tuple[str, ...], Any]] = [((), document)]
    while left and isinstance(document, dict | list):
        path, value = left.pop()
        if isinstance(value, dict) and value:
            left += [((*path, key), inner) for key, inner in value.items()]
        elif isinstance(value, list) and value:
            left += [(path, inner) for inner in value]
        else:
            whole = isinstance(value, float) and value.is_integer()
            found[path, json.dumps(int(value) if whole else value)] += 1
    return found
