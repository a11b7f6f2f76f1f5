"""Parse JSON without losing anything: numbers keep their spelling, and a repeated key is an error.

    value = checked(parse(text))  # either step may raise BadRowError

These are two steps so that a bad item of a large array costs one row, and not the whole array.
"""

import json
import math
from typing import Any

from fedrobust.data.rows import MAX_DEPTH, TOO_DEEP, BadRowError
from fedrobust.errors import quote


class SpelledFloat(float):
    """A float that remembers how it was written. As text, ``1.50`` stays ``1.50``."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class ObjectWithRepeatedKey(dict[str, Any]):
    """A JSON object that gives two different values for ``key``. :func:`checked` refuses it."""

    key: str


def _parse_float(spelling: str) -> SpelledFloat | str:
    """A number that is too large for a float stays text."""
    number = SpelledFloat(spelling)
    number.spelling = spelling
    return number if math.isfinite(number) else spelling


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                marked = ObjectWithRepeatedKey(fields)
                marked.key = key
                return marked
    return fields


DECODER = json.JSONDecoder(
    object_pairs_hook=_make_object,
    parse_float=_parse_float,
    parse_constant=lambda _: None,  # NaN and Infinity become null
    strict=False,  # a string may hold raw control characters, such as tabs
)


def parse(text: str) -> Any:
    """Parse one JSON value. Pass the result to :func:`checked` before using it."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRowError(f"it is not valid JSON ({error.msg}: column {error.colno})") from None
    except ValueError:
        raise BadRowError("it holds a number with thousands of digits, not in quotes") from None


def checked(value: Any) -> Any:
    """Return ``value``, or raise ``BadRowError`` if it repeats a key or is nested too deeply."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if isinstance(item, ObjectWithRepeatedKey):
                raise BadRowError(f"the key {quote(item.key)} appears twice, with different values")
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise BadRowError(TOO_DEEP)
