"""Metrics: how near a generated answer is to the expected one, from 0 to 1."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from statistics import median
from types import SimpleNamespace
from typing import Any

import regex

from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.registry import Registry

AUTO = "auto"
PREFERENCE = "preference_accuracy"
"""What ``auto`` takes for preference rows. It ranks their answers, and generates none."""

Metric = Callable[[str, str], float]
"""Takes the answer, and then the expected one."""

_SYLLABIC = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Hiragana}\p{Katakana}ー]"
"""Scripts with no spaces between words, and with too few letters for one to be a word."""
_LETTER = rf"[\w--\p{{Han}}--{_SYLLABIC}]"
_TOKEN = regex.compile(
    rf"""
    (?P<unspaced>{_SYLLABIC}+)
    | \p{{Han}}
    | (?:(?<!{_LETTER})-\p{{Sc}}?)? (?:(?<![\w.])\.)? \d+(?:[.,]\d+)* {_LETTER}*  # -$0.5m
    | {_LETTER}{{1,2}}-(?!\S)  # a grade or a blood type
    | {_LETTER}+
    | [!=<>]= | (?<=\s)[-*/=](?=\s)  # operators
    | [\p{{Sc}}\p{{So}}%+<>≤≥≠]
    """,
    regex.VERBOSE | regex.VERSION1,
)
_MINUS = regex.compile(r"[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]|\N{EN DASH}(?=[\d.])")
_LETTERS_IN_A_WORD = 3
_LONGEST_LABEL = 60
"""In characters."""


def exact_match(answer: str, expected: str) -> float:
    """1 if the two are the same but for white space at their ends, and otherwise 0."""
    return float(_composed(answer).strip() == _composed(expected).strip())


def token_f1(answer: str, expected: str) -> float:
    """The F1 of the words that they share, whatever their case and order."""
    return _rouge("rouge1", answer, expected)


def rouge_l(answer: str, expected: str) -> float:
    """The F1 of their longest common subsequence of words: Lin, 2004."""
    return _rouge("rougeL", answer, expected)


def json_f1(answer: str, expected: str) -> float:
    """The F1 of the fields that have the same path and value. What is not JSON scores 0.

    The records of an array may come in any order, but a field counts only within its own record.
    """
    given, wanted = _document(answer), _document(expected)
    if given is None or wanted is None:
        return exact_match(answer, expected)
    try:
        return 2 * _shared_fields(given, wanted) / (_field_count(given) + _field_count(wanted))
    except RecursionError:
        return exact_match(answer, expected)


METRICS = Registry(
    "metric",
    {each.__name__: each for each in (exact_match, token_f1, rouge_l, json_f1)},
    from_files=True,
)


def metric(name: str) -> Metric:
    return METRICS.function(name)[1]


def known_metric(name: str) -> str:
    return name if name in (AUTO, PREFERENCE) else METRICS.function(name)[0]


def metric_for(name: str, rows: Sequence[Sample]) -> str:
    """``name``, or for ``auto``, what suits the test ``rows``.

    Nothing but those rows decides, so a file has the same metric wherever it is scored.
    """
    preferences = sum(row.is_preference for row in rows)
    if name == PREFERENCE and not preferences:
        raise InputError(f"{name} needs pairs or labelled rows. Choose another metric.")
    if name != AUTO:
        return name
    if 2 * preferences > len(rows):
        return PREFERENCE
    answers = [row.answer for row in rows]
    if sum(_document(answer) is not None for answer in answers) >= 0.9 * len(answers):
        return "json_f1"
    if median(map(_word_count, answers)) <= 1:
        return "exact_match"
    recurring = sum(count for count in Counter(answers).values() if count > 1)
    if 2 * recurring >= len(answers) and median(map(len, answers)) <= _LONGEST_LABEL:
        return "exact_match"
    return "rouge_l"


def are_labels(answers: Sequence[str]) -> bool:
    """Whether answers come from a closed set: on average, each is given at least twice."""
    return 2 * len(set(answers)) <= len(answers)


def words_of(text: str) -> list[str]:
    """The words, numbers and signs of ``text``, in lower case and in any script.

    A number keeps its minus and its decimals, and a letter its marks. A Chinese character is a
    word. In other scripts that have no spaces, each run of three letters stands for one.
    """
    words = []
    for match in _TOKEN.finditer(_MINUS.sub("-", _composed(text.casefold()))):
        if match["unspaced"]:
            letters = regex.findall(r"\X", match[0])
            starts = range(max(1, len(letters) - _LETTERS_IN_A_WORD + 1))
            words += ["".join(letters[start : start + _LETTERS_IN_A_WORD]) for start in starts]
        else:
            words.append(match[0])
    return words


def _word_count(text: str) -> int:
    """Numbers and signs do not count."""
    return sum(any(map(str.isalpha, word)) for word in words_of(text))


def _composed(text: str) -> str:
    """One spelling for all texts that Unicode holds to be the same."""
    return unicodedata.normalize("NFC", text)


def _rouge(kind: str, answer: str, expected: str) -> float:
    if not words_of(expected):
        return exact_match(answer, expected)
    return float(_scorer(kind).score(expected, answer)[kind].fmeasure)


@cache
def _scorer(kind: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # it imports NLTK, which takes a second

    return RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=words_of))


def _document(text: str) -> dict[str, Any] | list[Any] | None:
    """The JSON object or array that ``text`` is, if it is one."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict | list) else None


def _has_fields(value: object) -> bool:
    return isinstance(value, dict | list) and len(value) > 0


def _field_count(value: Any) -> int:
    if not _has_fields(value):
        return 1
    return sum(map(_field_count, value.values() if isinstance(value, dict) else value))


def _shared_fields(given: Any, wanted: Any) -> int:
    """How many fields match, when the records of arrays are paired as well as they can be."""
    if not (_has_fields(given) and _has_fields(wanted)):
        return int(_spelling(given) == _spelling(wanted))
    if isinstance(given, dict) and isinstance(wanted, dict):
        by_key = {_composed(key): value for key, value in given.items()}
        shared = (key for key in wanted if _composed(key) in by_key)
        return sum(_shared_fields(by_key[_composed(key)], wanted[key]) for key in shared)
    if isinstance(given, list) and isinstance(wanted, list):
        from scipy.optimize import linear_sum_assignment  # it is slow to import

        matches = [[_shared_fields(one, other) for other in wanted] for one in given]
        pairs = zip(*linear_sum_assignment(matches, maximize=True), strict=True)
        return sum(matches[row][column] for row, column in pairs)
    return 0


def _spelling(value: object) -> str:
    """One text for equal values, such as 1 and 1.0. It tells true from 1, as ``==`` does not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _composed(json.dumps(value, ensure_ascii=False))
