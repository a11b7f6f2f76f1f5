"""Refuse to resume a stored run if a setting or an input file has changed."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError, quote

HASH_PREFIX = "sha256:"
"""The prefix of a stored value that is the hash of some content, such as a data file."""

_MAX_LISTED = 10
"""The largest number of changes, or of files, that an error lists."""


def hashed(text: str) -> str:
    """Return the value that stands for ``text`` among a run's stored settings."""
    return HASH_PREFIX + hashlib.sha256(text.encode()).hexdigest()


def require_same_settings(
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    defaults: Mapping[str, Any],
    folder: Path,
    files: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Raise ``InputError`` unless the ``wanted`` settings are the ``stored`` ones.

    Args:
        stored: The settings that the run began with, by dotted key.
        wanted: The settings with which it is to resume.
        defaults: The value that a key must have if it is newer than the run, and so not stored.
        folder: The run's folder, for the error.
        files: For a key that stores a hash of content, the files to name in the error.
    """
    expected = {key: defaults[key] for key in wanted if key in defaults} | dict(stored)
    changed = [key for key in expected if expected[key] != wanted.get(key)]
    if not changed:
        return

    # Give the most specific cause: a changed setting, else changed files, else any changed hash.
    files = files or {}
    changed_settings = [key for key in changed if not str(expected[key]).startswith(HASH_PREFIX)]
    changed_files = [key for key in changed if key in files]
    if changed_settings:
        causes = [
            f"{key} was {quote(expected[key])} and is now {quote(wanted.get(key))}"
            for key in changed_settings
        ]
    elif changed_files:
        causes = [_describe_changed_content(key, files[key]) for key in changed_files]
    else:
        causes = [_describe_changed_content(key, ()) for key in changed]
    raise InputError(
        f"{folder} holds a run of another scenario: {'; '.join(causes[:_MAX_LISTED])}. Nothing "
        "was changed. Put the scenario back to resume, or name another folder."
    )


def _describe_changed_content(key: str, files: Sequence[str]) -> str:
    cause = f"the content of {key} has changed"
    return f"{cause}, in {', '.join(files[:_MAX_LISTED])}" if files else cause
