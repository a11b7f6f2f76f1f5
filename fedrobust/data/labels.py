"""Find and read the column that marks each row's answer as good or bad, as KTO's data has.

The difficulty is that a column named ``label`` often holds a class instead, such as a sentiment.
Taking a class for a verdict would drop good rows, and missing a verdict would train on bad
answers. So ``find_label_column`` looks at many rows of a file before it decides.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fedrobust.data.rows import BadRowError
from fedrobust.errors import quote

Rows = Sequence[Mapping[str, Any]]

COLUMNS = ("label", "kto_tag", "desirable", "is_desirable", "is_good", "thumbs_up")
"""The usual names of a column of verdicts. Of these, only ``label`` is also used for classes."""
_VAGUE_COLUMNS = ("feedback", "rating", "labels", "vote", "thumbs", "verdict", "quality")
"""These count only if they mostly hold words for good and bad."""
ALL_COLUMNS = (*COLUMNS, *_VAGUE_COLUMNS)


def _verdicts(pairs: str) -> dict[str, bool]:
    """Turn text such as ``"yes/no up/down"`` into whether each word means good."""
    verdicts = {}
    for pair in pairs.split():
        good, bad = pair.split("/")
        verdicts[good] = True
        verdicts[bad] = False
    return verdicts


SPREADSHEET_BOOLEANS = _verdicts("""
    true/false wahr/falsch vrai/faux verdadero/falso verdadeiro/falso vero/falso waar/onwaar
    prawda/fałsz sant/falskt sand/falsk sann/usann tosi/epätosi pravda/nepravda igaz/hamis
    doğru/yanlış истина/ложь
""")
"""How spreadsheets in each language save true and false."""

_BASIC_WORDS = _verdicts("true/false good/bad desirable/undesirable chosen/rejected")
_OTHER_WORDS = _verdicts("""
    y/n t/f yes/no ja/nein ja/nee ja/nej oui/non sí/no si/no sim/não да/нет
    up/down thumbs_up/thumbs_down 👍/👎 like/dislike liked/disliked upvote/downvote
    correct/incorrect pass/fail accepted/rejected accept/reject helpful/unhelpful
""")
_VERDICT_WORDS = _BASIC_WORDS | SPREADSHEET_BOOLEANS | _OTHER_WORDS
_VERDICT_NUMBERS = _verdicts("1/0 1.0/0.0")
_CLASS_WORDS = ("yes", "no", "true", "false", "positive", "negative")
"""Answers that show a row to be a classification task."""


def find_label_column(
    rows: Rows, prompt_column: str, answer_column: str | None, rules_version: int
) -> str | None:
    """Return the column that marks the answers of a file's first rows as good or bad, if any.

    Raises:
        BadRowError: A column has two values, and nothing shows what they mean.
    """
    for column in COLUMNS:
        labelled = _rows_with(rows, column)
        if column == answer_column or not labelled:
            continue
        if column == "label" and _restates_answer(labelled, column, prompt_column, answer_column):
            continue
        if _holds_verdicts(labelled, column, answer_column, rules_version):
            return column

    if rules_version < 3:
        return None
    for column in _VAGUE_COLUMNS:
        labelled = _rows_with(rows, column)
        if column == answer_column or not _mostly_verdict_words(labelled, column):
            continue
        if not _restates_answer(labelled, column, prompt_column, answer_column):
            return column
    return None


def may_be_sorted(rows: Rows) -> bool:
    """Whether a label column has had at most one value so far, so that more rows must be seen."""
    for column in ALL_COLUMNS:
        if column in rows[0]:
            values = {_normalised(row.get(column)) for row in rows} - {""}
            if len(values) < 2:
                return True
    return False


def is_good(row: Mapping[str, Any], column: str) -> bool | None:
    """Whether ``column`` marks the row's answer as good. None if that cell is empty."""
    label = _normalised(row.get(column))
    if not label:
        return None
    if label in _VERDICT_WORDS:
        return _VERDICT_WORDS[label]
    if label in _VERDICT_NUMBERS:
        return _VERDICT_NUMBERS[label]
    raise BadRowError(
        f"the column {column!r} calls answers good or bad, and here it is "
        f"{quote(row[column])}. Write true or false, or rename the column"
    )


def looks_bad(cell: object) -> bool:
    """Whether a label that was taken for a class might have marked a bad answer."""
    label = _normalised(cell)
    return label in ("0", "-1", "negative") or _VERDICT_WORDS.get(label) is False


def _holds_verdicts(rows: Rows, column: str, answer_column: str | None, rules_version: int) -> bool:
    """Whether the values in one of ``COLUMNS`` are verdicts, and not classes."""
    may_be_class = column == "label"
    readable = _VERDICT_WORDS if rules_version >= 3 else _BASIC_WORDS
    # In "label", 1 and 0 are verdicts only beside "completion", as TRL has them.
    if not may_be_class or answer_column == "completion":
        readable = readable | _VERDICT_NUMBERS
    values = sorted({_normalised(row[column]) for row in rows})
    if all(value in readable for value in values):
        return True

    if rules_version < 3:
        return False
    if len(values) == 2:
        raise BadRowError(
            f"the column {column!r} holds {quote(values[0])} and {quote(values[1])}, which may "
            "mark good and bad answers. If it does, write true and false there. If it holds "
            "classes, rename it, such as to 'class'"
        )
    # If this is true, is_good later refuses each row whose label cannot be read.
    return not may_be_class or _mostly_verdict_words(rows, column)


def _mostly_verdict_words(rows: Rows, column: str) -> bool:
    """Whether most of the labels are words for good or bad, and at least one is for bad."""
    verdicts = [_VERDICT_WORDS.get(_normalised(row[column])) for row in rows]
    unreadable_count = verdicts.count(None)
    return False in verdicts and 2 * unreadable_count < len(verdicts)


def _restates_answer(
    rows: Rows, column: str, prompt_column: str, answer_column: str | None
) -> bool:
    """Whether the label only says again what the answer says, which makes it a class."""
    if answer_column is None:
        return False
    if not _one_label_for_each_text(_texts_with_labels(rows, prompt_column, column)):
        return False  # a prompt with two labels has a good and a bad answer
    if answer_column == "label_text":
        return True

    answers = _texts_with_labels(rows, answer_column, column)
    if len(rows) > 2 and len(answers) <= 2 and _one_label_for_each_text(answers):
        return True  # the rows share at most two answers, and the label follows from the answer
    return all(answer == label or answer in _CLASS_WORDS for answer, label in answers)


def _texts_with_labels(rows: Rows, text_column: str, label_column: str) -> set[tuple[str, str]]:
    return {(_normalised(row.get(text_column)), _normalised(row[label_column])) for row in rows}


def _one_label_for_each_text(texts_with_labels: set[tuple[str, str]]) -> bool:
    texts = {text for text, _ in texts_with_labels}
    return len(texts) == len(texts_with_labels)


def _rows_with(rows: Rows, column: str) -> Rows:
    return [row for row in rows if _normalised(row.get(column))]


def _normalised(cell: object) -> str:
    return "" if cell is None else str(cell).strip().lower()
