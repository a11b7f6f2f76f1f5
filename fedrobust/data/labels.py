"""Labels that call a row's answer good or bad, and how to tell them from classes."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedrobust.data.rows import BadRowError
from fedrobust.errors import quote

Rows = Sequence[Mapping[str, Any]]

COLUMNS = ("label", "kto_tag", "desirable", "is_desirable", "is_good", "thumbs_up")
"""Only the first of these is also used for classes."""
POSSIBLE_COLUMNS = ("feedback", "rating", "labels", "vote", "thumbs", "verdict", "quality")
"""These are labels only where they hold words for good and bad."""


def _truths(pairs: str) -> dict[str, bool]:
    truths: dict[str, bool] = {}
    for pair in pairs.split():
        good, bad = pair.split("/")
        truths |= {good: True, bad: False}
    return truths


SPREADSHEET_TRUTHS = _truths("""
    true/false wahr/falsch vrai/faux verdadero/falso verdadeiro/falso vero/falso waar/onwaar
    prawda/fałsz sant/falskt sand/falsk sann/usann tosi/epätosi pravda/nepravda igaz/hamis
    doğru/yanlış истина/ложь
""")
"""How spreadsheets in other languages save true and false."""

_ENGLISH = _truths("true/false good/bad desirable/undesirable chosen/rejected")
_OTHERS = _truths("""
    y/n t/f yes/no ja/nein ja/nee ja/nej oui/non sí/no si/no sim/não да/нет
    up/down thumbs_up/thumbs_down 👍/👎 like/dislike liked/disliked upvote/downvote
    correct/incorrect pass/fail accepted/rejected accept/reject helpful/unhelpful
""")
_WORDS = _ENGLISH | SPREADSHEET_TRUTHS | _OTHERS
_NUMBERS = _truths("1/0 1.0/0.0")
_CLASSES = ("yes", "no", "true", "false", "positive", "negative")


def label_column(rows: Rows, prompt: str, answer: str | None, rules: int) -> str | None:
    """The column that calls the answers of a file's first ``rows`` good or bad, if one does.

    A ``label`` is often a class instead. It is one if it merely restates the answer, or has over
    two values of which most cannot be read. 1 and 0 are read only beside ``completion``, as TRL
    has them.

    Raises:
        BadRowError: A label has two values, and nothing shows what they mean.
    """
    for column in COLUMNS:
        labelled = [row for row in rows if _text(row.get(column))]
        if column == answer or not labelled:
            continue
        may_be_class = column == "label"
        if (
            may_be_class
            and answer is not None
            and _restates_answer(labelled, column, prompt, answer)
        ):
            continue
        known = _WORDS if rules > 2 else _ENGLISH
        if not may_be_class or answer == "completion":
            known = known | _NUMBERS
        values = sorted({_text(row[column]) for row in labelled})
        if all(value in known for value in values):
            return column
        if rules > 2 and len(values) == 2:
            raise BadRowError(
                f"the column {column!r} holds {quote(values[0])} and {quote(values[1])}, which may "
                "mark good and bad answers. If it does, write true and false there. If it holds "
                "classes, rename it, such as to 'class'"
            )
        if rules > 2 and (not may_be_class or _mostly_judges(labelled, column)):
            return column  # each row whose label cannot be read is then refused
    for column in POSSIBLE_COLUMNS if rules > 2 else ():
        labelled = [row for row in rows if _text(row.get(column))]
        if column == answer or not _mostly_judges(labelled, column):
            continue
        if answer is None or not _restates_answer(labelled, column, prompt, answer):
            return column
    return None


def may_be_sorted(rows: Rows) -> bool:
    """Whether a label has had at most one value so far, so that later rows must be seen too."""
    columns = [column for column in (*COLUMNS, *POSSIBLE_COLUMNS) if column in rows[0]]
    return any(len({_text(row.get(column)) for row in rows} - {""}) < 2 for column in columns)


def is_good(row: Mapping[str, Any], column: str) -> bool | None:
    """None if the row has no label."""
    text = _text(row.get(column))
    if not text:
        return None
    good = _WORDS.get(text, _NUMBERS.get(text))
    if good is None:
        raise BadRowError(
            f"the column {column!r} calls answers good or bad, and here it is "
            f"{quote(row[column])}. Write true or false, or rename the column"
        )
    return good


def looks_bad(cell: object) -> bool:
    """Whether a label that is not read might have marked a bad answer."""
    return _text(cell) in ("0", "-1", "negative") or _WORDS.get(_text(cell)) is False


def _mostly_judges(rows: Rows, column: str) -> bool:
    """Whether most of these labels are words for good or bad, and some are for bad."""
    judged = [_WORDS.get(_text(row[column])) for row in rows]
    return False in judged and 2 * judged.count(None) < len(judged)


def _restates_answer(rows: Rows, column: str, prompt: str, answer: str) -> bool:
    prompts = {(_text(row.get(prompt)), _text(row[column])) for row in rows}
    answers = {(_text(row.get(answer)), _text(row[column])) for row in rows}
    if len(dict(prompts)) < len(prompts):  # one prompt has both labels
        return False
    follows_answer = len(dict(answers)) == len(answers) <= 2 < len(rows)
    names_class = all(text in (label, *_CLASSES) for text, label in answers)
    return follows_answer or names_class or answer == "label_text"


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip().lower()
