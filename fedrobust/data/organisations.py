"""An organisation's splits: find their files in a folder or a mapping."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedrobust.data.reader import Source
from fedrobust.data.splits import SPLITS, named_as_splits, splits_named
from fedrobust.data.stray_files import is_datasets_record, stem_of, without_copies
from fedrobust.errors import InputError, quote, suggest

MOST_ORGANISATIONS = 10_000
LONGEST_NAME = 80

Organisations = str | os.PathLike[str] | Mapping[str, Any]
"""A folder, or by name: a path, a dataset, or a mapping of ``train`` and other splits to those."""

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\..*)?|.*\.(md|pdf|docx?)|thumbs\.db|desktop\.ini|__macosx", re.I
)


@dataclass(frozen=True)
class Sources:
    """Where one organisation's rows are."""

    splits: dict[str, list[Source]]
    """Each split's files or datasets. ``train`` is always there."""
    notes: list[str] = field(default_factory=list)


def find_organisations(where: Organisations, rules: int, notes: list[str]) -> dict[str, Sources]:
    """By name, in alphabetical order. No row is read yet. ``rules`` is ``data.reading``."""
    named = where if isinstance(where, Mapping) else _entries(Path(where), rules, notes)
    if not 0 < len(named) <= MOST_ORGANISATIONS:
        place = "" if isinstance(where, Mapping) else f": {where}"
        raise InputError(
            f"data.organisations{place} has {len(named):,} organisations. Give it a file or a "
            f"folder for each of 1 to {MOST_ORGANISATIONS:,}."
        )
    seen: dict[str, str] = {}
    for name in named:
        is_text = isinstance(name, str) and name.strip() and name.isprintable()
        if not is_text or len(name.encode()) > LONGEST_NAME:
            raise InputError(
                f"{quote(name)} cannot name an organisation. Use printable text of at most "
                f"{LONGEST_NAME} bytes."
            )
        if (other := seen.setdefault(name.casefold(), name)) != name:  # as some disks see names
            raise InputError(f"The organisations {other!r} and {name!r} read alike. Rename one.")
    return {name: _sources(name, named[name], rules) for name in sorted(named)}


def _entries(folder: Path, rules: int, notes: list[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in _visible(folder, rules, notes):
        name = stem_of(path)
        if name.casefold() in SPLITS:
            raise InputError(
                f"{path} is one split of one organisation. Set data.organisations to the folder "
                "above, which has a file or a sub-folder for each, or else set data.train."
            )
        if (other := found.setdefault(name, path)) != path:
            raise InputError(f"{other} and {path} are both {quote(name)}. Remove or rename one.")
    return found


def _sources(name: str, given: Any, rules: int) -> Sources:
    if isinstance(given, Mapping):
        for key in (key for key in given if key not in SPLITS):
            hint = suggest(str(key), SPLITS)
            raise InputError(f"The organisation {name!r} has a split {quote(key)}. {hint}")
        found = Sources({key: [source] for key, source in given.items()})
    elif isinstance(given, str | os.PathLike) and os.path.isdir(given):  # noqa: PTH112
        found = _in_folder(Path(given), rules)
    else:
        found = Sources({"train": [given]})
    if "train" not in found.splits:
        raise InputError(
            f"The organisation {name!r} has no training rows"
            + (". Add a train split." if isinstance(given, Mapping) else f". Add {given}/train.*")
        )
    return found


def _in_folder(folder: Path, rules: int) -> Sources:
    """Files that name no split are the training rows, unless some other file is named so."""
    notes: list[str] = []
    paths = _visible(folder, rules, notes)
    names = [path.name for path in paths]
    telling = named_as_splits(names) if rules > 2 else set(names)
    splits: dict[str, list[Source]] = {}
    for path in paths:
        named = splits_named(path.name, rules) if path.name in telling else []
        if len(named) > 1:
            raise InputError(f"{path} could be {' or '.join(named)} rows. Rename it.")
        splits.setdefault(named[0] if named else "", []).append(path)
    others = splits.pop("", [])
    if others and "train" not in splits:
        return Sources(splits | {"train": others}, notes)
    notes += [f"{path}: passed over, as it names no split." for path in others]
    return Sources(splits, notes)


def _visible(folder: Path, rules: int, notes: list[str]) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot list {folder}: {getattr(error, 'strerror', error)}. data.organisations must "
            "be a folder with a file or a sub-folder for each organisation."
        ) from None
    shown = [
        path
        for path in paths
        if not path.name.startswith((".", "~$"))
        and not _NOT_DATA.fullmatch(path.name)
        and not is_datasets_record(path)
    ]
    return without_copies(shown, notes) if rules > 2 else shown
