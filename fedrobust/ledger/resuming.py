"""The check that a run resumes only under the settings that it began with."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError, quote
from fedrobust.ledger.records import Start

HASHED = "sha256:"
READING = "data.reading"
REVIEW = "defence.review"
SHARES = "members.share_updates"
SCREEN = "defence.screen"
MAX_LENGTH = "model.max_length"

_CAUSES_SHOWN = 10

PLANNED = {
    "rounds": 8,
    MAX_LENGTH: 512,
    "lora.top_layers": 4,
    "train.steps": 3,
    "train.learning_rate": 1e-2,
    "train.beta1": 0.9,
    "defence.rule": "caf",
    "evaluation.every": 1,
}
"""The keys that a run chooses if they are left out, with what they were before runs had plans."""


def stored_scenario(start: Start) -> dict[str, Any]:
    """A simulation's settings. One that names no rules for reading its rows had the first."""
    return start.scenario | {"data": {"reading": 1} | start.scenario.get("data", {})}


def recorded_plan(start: Start) -> dict[str, Any]:
    """What a stored run chose, which it keeps whatever would be chosen now."""
    stored = {key: start.identity[key] for key in PLANNED if key in start.identity}
    if start.planned is None:
        return {key: value for key, value in stored.items() if value == PLANNED[key]}
    planned = set(start.planned)
    if stored.get(MAX_LENGTH) == PLANNED[MAX_LENGTH]:  # early plans left it at its default
        planned.add(MAX_LENGTH)
    return {key: value for key, value in stored.items() if key in planned}


def hashed(text: str) -> str:
    return HASHED + hashlib.sha256(text.encode()).hexdigest()


def require_same(
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    defaults: Mapping[str, Any],
    folder: Path,
    files: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """A key that is newer than the run must have its default. ``files`` are those behind a key."""
    stored = {key: defaults[key] for key in wanted if key in defaults} | dict(stored)
    changed = [key for key in stored if stored[key] != wanted.get(key)]
    if not changed:
        return
    settings = [key for key in changed if not str(stored[key]).startswith(HASHED)]
    files = files or {}
    if settings:
        causes = [f"{k} was {quote(stored[k])} and is now {quote(wanted.get(k))}" for k in settings]
    elif any(key in files for key in changed):
        causes = [changed_content(key, files[key]) for key in changed if key in files]
    else:
        causes = [changed_content(key, ()) for key in changed]
    raise InputError(
        f"{folder} holds a run of another scenario: {'; '.join(causes[:_CAUSES_SHOWN])}. Nothing "
        "was changed. Put the scenario back to resume, or name another folder."
    )


def changed_content(key: str, files: Sequence[str]) -> str:
    cause = f"the content of {key} has changed"
    return f"{cause}, in {', '.join(files[:_CAUSES_SHOWN])}" if files else cause
