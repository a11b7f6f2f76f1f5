"""Multiple-choice rows: list the choices in the prompt, and name the right one in the answer.

The row ``{"question": "Metal?", "choices": ["Fir", "Tin"], "answer": 1}`` gets the lines
``A. Fir`` and ``B. Tin`` after its prompt, and the answer ``B. Tin``.

Files have several styles of answer: ``Tin``, ``B``, ``1`` and ``2`` may all mean that choice. One
row often fits more than one style, so ``fitting_styles`` settles the style for a whole file.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any

from fedrobust.data.cells import is_filled, parse_if_json, text_of
from fedrobust.data.rows import BadRowError
from fedrobust.errors import quote

Choices = dict[str, str]
"""Each choice's text by its label, such as ``A``, in order. A blank choice keeps its place."""

COLUMN = re.compile(
    r"(answer_)?(?P<all_choices>choices|options|endings)"
    r"|(?:option|choice|answer|ending|op|sol)_?(?P<suffix>[a-j0-9])"
    r"|(?P<letter>[a-j])"
)
"""A column that holds all choices, or that holds one, such as ``option_b`` or ``b``."""

_LABELLED_ANSWER = re.compile(r"\(?(?P<label>\w+)[.)]?(?: (?P<text>.*))?", re.DOTALL)
"""An answer such as ``B``, ``(b)`` or ``B. Tin``."""
_TEXT_KEYS = ("text", "value", "content")
_LABEL_KEYS = ("label", "key", "id")
_MIN_FITTING_SHARE = 0.8
"""A style fits a file only if it can read this share of the answers."""


def _find_by_text(answer: str, choices: Choices) -> str | None:
    return next((label for label, text in choices.items() if text == answer), None)


def _find_by_label(answer: str, choices: Choices) -> str | None:
    match = _LABELLED_ANSWER.fullmatch(answer)
    if not match:
        return None
    label = match["label"].upper()
    if label in choices and match["text"] in (None, choices[label]):
        return label
    return None


def _find_by_position(answer: str, choices: Choices, *, first: int) -> str | None:
    for position, label in enumerate(choices, first):
        if str(position) == answer:
            return label
    return None


ANSWER_STYLES: dict[str, Callable[[str, Choices], str | None]] = {
    "text": _find_by_text,
    "label": _find_by_label,
    "place, counting from 0": partial(_find_by_position, first=0),
    "place, counting from 1": partial(_find_by_position, first=1),
}
"""For each style, a function that finds the label of the choice that an answer refers to.

The earlier style wins a tie. The keys appear in messages for users.
"""


def choices_in(row: Mapping[str, Any]) -> Choices:
    """Return a row's choices, or none if it lacks two that can be listed as text."""
    cells_by_label = {}
    for name, cell in row.items():
        match = COLUMN.fullmatch(name)
        if not match:
            continue
        if not match["all_choices"]:
            cells_by_label[match["suffix"] or match["letter"]] = cell
        elif is_filled(cell):
            return _parse_choices(parse_if_json(cell))
    return _parse_choices(dict(sorted(cells_by_label.items())))


def fitting_styles(questions: Sequence[tuple[object, Choices]]) -> list[str]:
    """Return the styles that can read the most answers. A question is an answer and its choices.

    Of styles that read every answer alike, only the first is returned. So two styles in the
    result mean that the file is ambiguous.
    """
    labels_by_style = {}
    fit_counts = {}
    for style in ANSWER_STYLES:
        labels = [_chosen_labels(style, answer, choices) for answer, choices in questions]
        labels_by_style[style] = labels
        fit_counts[style] = sum(1 for chosen in labels if chosen)
    required = max(*fit_counts.values(), _MIN_FITTING_SHARE * len(questions), 1)

    fitting: list[str] = []
    for style, labels in labels_by_style.items():
        is_new = all(labels != labels_by_style[earlier] for earlier in fitting)
        if fit_counts[style] >= required and is_new:
            fitting.append(style)
    return fitting


def format_choices(choices: Choices) -> str:
    """Return one line, such as ``B. Tin``, for each choice that is not blank."""
    return "\n".join(f"{label}. {text}" for label, text in choices.items() if text)


def chosen_lines(style: str, answer: object, choices: Choices) -> list[str]:
    """Return the line of each choice that ``answer`` refers to, or raise ``BadRowError``."""
    labels = _chosen_labels(style, answer, choices)
    if not labels:
        raise BadRowError(
            f"the answer {quote(answer)} is none of the choices, which other rows give by {style}"
        )
    return [format_choices({label: choices[label]}) for label in labels]


def _chosen_labels(style: str, answer: object, choices: Choices) -> list[str]:
    """Return the labels that an answer, or a list of answers, refers to.

    Return none if any of the answers refers to no choice, or to a blank one.
    """
    find_label = ANSWER_STYLES[style]
    answers = answer if isinstance(answer, list) else [answer]
    labels = [find_label(str(item).strip(), choices) or "" for item in answers]
    return labels if all(choices.get(label) for label in labels) else []


def _parse_choices(value: object) -> Choices:
    """Read choices from a list, a mapping by label, or a list of texts beside one of labels."""
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        texts, labels = value["text"], value.get("label")  # as in ARC and CommonsenseQA
        if isinstance(labels, list):
            value = {str(label): text for label, text in zip(labels, texts, strict=False)}
        else:
            value = texts
    if isinstance(value, list):
        value = _label_items(value)
    if not isinstance(value, Mapping):
        return {}
    if any(isinstance(text, list | dict) for text in value.values()):
        return {}

    choices = {str(key).upper(): text_of(text, "a choice").strip() for key, text in value.items()}
    filled_count = sum(1 for text in choices.values() if text)
    return choices if filled_count > 1 else {}


def _label_items(items: list[Any]) -> dict[str, object]:
    """Label a list of choices with letters, or with numbers if there are too few letters.

    An item that is an object may have a label of its own.
    """
    has_enough_letters = len(items) <= len(ascii_uppercase)
    by_label = {}
    for index, item in enumerate(items):
        label = ascii_uppercase[index] if has_enough_letters else str(index)
        text = item
        if isinstance(item, Mapping):
            label = next((str(item[key]) for key in _LABEL_KEYS if key in item), label)
            text = next((item[key] for key in _TEXT_KEYS if key in item), item)
        by_label[label] = text
    return by_label
