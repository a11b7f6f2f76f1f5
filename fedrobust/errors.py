"""The errors that users see, and helpers for wording them.

An error's message names the thing that is wrong, and says how to fix it. The command line prints
the message with no traceback. It exits with 2 for an ``InputError``, and with 1 for the others.
"""

import difflib
from collections.abc import Iterable


class FedrobustError(Exception):
    """The base of all errors whose message is meant for the user."""


class InputError(FedrobustError, ValueError):
    """A file, key or argument is wrong."""


class TooFewError(InputError):
    """An aggregation rule has too few updates (``n``) for the attackers it must allow (``f``)."""


class StorageError(FedrobustError):
    """A write failed. What was stored before is intact."""


class RefusedError(FedrobustError):
    """Something from another member failed a check. The message is the reason."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known word nearest to ``word``, or else lists them all."""
    choices = sorted(known)
    if not choices:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def quote(value: object, limit: int = 80) -> str:
    """Quote an untrusted value for a message: escape control characters, and cut a long middle."""
    text = repr(value)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message. Libraries often add pages of advice."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
