"""Read and write cards, rosters, keys and other ``Document`` models as JSON files."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from fedrobust import files
from fedrobust.errors import InputError, RefusedError
from fedrobust.identity.roster import Document, Roster
from fedrobust.settings import read_text

MAX_BYTES = 64 << 20

DocumentT = TypeVar("DocumentT", bound=Document)


def read(kind: type[DocumentT], path: Path, description: str) -> DocumentT:
    """Read and validate a JSON file. ``description``, such as "a roster", names it in errors.

    An editor or a mail program may have changed the file's layout or encoding. That does no harm,
    since signatures cover the content and not the bytes.
    """
    try:
        return kind.model_validate_json(read_text(path, description, MAX_BYTES))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))[:80]
        cause = f"{field}: {problem['msg']}" if field else problem["msg"]
        raise InputError(
            f"{path} is not {description} of format 1 ({cause}). Check the path, or get a new copy."
        ) from None


def write(path: Path, document: Document, *, private: bool = False) -> None:
    """Write a document as JSON. Only its owner can read a ``private`` file."""
    text = json.dumps(document.model_dump(), indent=2)
    files.write_bytes(path, f"{text}\n".encode(), private=private)


def read_roster(path: Path, *, in_force: bool = True) -> Roster:
    """Read a roster, and check the signatures of every version.

    With ``in_force=False``, a roster that so far holds only a proposal is accepted too.
    """
    roster = read(Roster, path, "a roster")
    try:
        roster.check()
    except RefusedError as refusal:
        raise InputError(f"{path} is not a valid roster: {refusal}. Get a new copy.") from None
    if not roster.versions and (in_force or not roster.proposal):
        raise InputError(f"{path} is not in force yet. Pass it round for `fedrobust roster sign`.")
    return roster
