"""Read one cell of a row as text or as a list, whichever way its file stores it.

A table has only text cells, so it holds a list or an object as JSON text. ``what`` names the cell
in an error message.
"""

from collections.abc import Mapping
from typing import Any

from fedrobust.data.json_values import checked, parse
from fedrobust.data.rows import BadRowError
from fedrobust.errors import quote


def text_of(value: object, what: str) -> str:
    """Return a single value as text. A missing value is the empty text."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is how tables spell an empty cell
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping | list | tuple | bytes):
        raise BadRowError(f"{what} is a {type(value).__name__}, where text is expected")
    return str(value)


def list_of(value: object, what: str) -> list[Any]:
    """Return a list, which may be given as JSON text. A missing value is the empty list."""
    if isinstance(value, str):
        try:
            value = checked(parse(value)) if value.strip() else None
        except BadRowError as problem:
            raise BadRowError(f"{what} must be a list, and {problem}") from None
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise BadRowError(f"{what} is {quote(value)}, where a list is expected")
    return list(value)


def is_filled(value: object) -> bool:
    """Whether a cell holds something. Null, blank text and an empty list or object do not count."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    if isinstance(value, list | dict):
        return bool(value)
    return value is not None


def looks_like_json(text: str) -> bool:
    """Whether ``text`` begins as a JSON object or list does."""
    return text.lstrip().startswith(("{", "["))


def parse_if_json(value: Any) -> Any:
    """Parse the JSON text of an object or a list. Return any other value as it is."""
    if not isinstance(value, str) or not looks_like_json(value):
        return value
    try:
        parsed = parse(value)
    except BadRowError:
        return value
    return checked(parsed)
