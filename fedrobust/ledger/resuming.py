"""Resume a stored run with the settings that it began with.

``require_same_settings`` refuses to resume if a setting or an input file has changed.
``stored_scenario`` and ``recorded_plan`` read the settings back, and fill in what an earlier
release did not record.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError, quote
from fedrobust.ledger.records import Start

HASH_PREFIX = "sha256:"
"""The prefix of a stored value that is the hash of some content, such as a data file."""

# The keys that need special care when a stored run is read.
READING = "data.reading"
REVIEW = "defence.review"
SHARE_UPDATES = "members.share_updates"
SCREEN = "defence.screen"
MAX_LENGTH = "model.max_length"

_MAX_LISTED = 10
"""The largest number of changes, or of files, that an error lists."""

PLANNED_DEFAULTS = {
    "rounds": 8,
    MAX_LENGTH: 512,
    "lora.top_layers": 4,
    "train.steps": 3,
    "train.learning_rate": 1e-2,
    "train.beta1": 0.9,
    "defence.rule": "caf",
    "evaluation.every": 1,
}
"""The keys that a run's plan chooses if the user leaves them out.

Each value is the key's default in a stored run that has no plan.
"""


def stored_scenario(start: Start) -> dict[str, Any]:
    """Return a stored simulation's settings. If ``data.reading`` was not recorded, it was 1."""
    return start.scenario | {"data": {"reading": 1} | start.scenario.get("data", {})}


def recorded_plan(start: Start) -> dict[str, Any]:
    """Return the values that a stored run chose. It keeps these, whatever a new run would pick."""
    stored = {key: start.identity[key] for key in PLANNED_DEFAULTS if key in start.identity}
    if start.planned is None:  # with no plan, a key at its default counts as left out
        return {key: value for key, value in stored.items() if value == PLANNED_DEFAULTS[key]}
    planned = set(start.planned)
    if stored.get(MAX_LENGTH) == PLANNED_DEFAULTS[MAX_LENGTH]:  # early plans left it at its default
        planned.add(MAX_LENGTH)
    return {key: value for key, value in stored.items() if key in planned}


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
