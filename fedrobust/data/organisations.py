"""Find each organisation's data, for the setting ``data.organisations``. No row is read here.

The setting is a folder with one entry for each organisation, or a mapping with the same content:

    organisations/
        acme.csv          a file holds training rows
        globex/           a folder holds a file, or several, for each split
            train.jsonl
            test.jsonl
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedrobust.data.reader import Source
from fedrobust.data.splits import SPLITS, names_of_splits, splits_mentioned
from fedrobust.data.stray_files import (
    HIDDEN_PREFIXES,
    is_datasets_metadata,
    stem_of,
    without_copies,
)
from fedrobust.errors import InputError, quote, suggest

MAX_ORGANISATIONS = 10_000
MAX_NAME_BYTES = 80

Organisations = str | os.PathLike[str] | Mapping[str, Any]
"""A folder, or a mapping from each organisation's name to its data.

That data is a path, a dataset, or a mapping from ``train`` and other splits to paths or datasets.
"""

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\..*)?|.*\.(md|pdf|docx?)|thumbs\.db|desktop\.ini|__macosx", re.I
)


@dataclass(frozen=True)
class Sources:
    """Where one organisation's rows are."""

    splits: dict[str, list[Source]]
    """Each split's files or datasets. ``train`` is always there."""
    notes: list[str] = field(default_factory=list)
    """For the user: the files in the organisation's folder that were passed over."""


def find_organisations(
    where: Organisations, rules_version: int, notes: list[str]
) -> dict[str, Sources]:
    """Return each organisation's sources by its name, in alphabetical order.

    ``notes`` gains the entries of the folder that were passed over.
    """
    if isinstance(where, Mapping):
        data_by_name = where
        setting = "data.organisations"
    else:
        data_by_name = _paths_by_name(Path(where), rules_version, notes)
        setting = f"data.organisations: {where}"
    if not 0 < len(data_by_name) <= MAX_ORGANISATIONS:
        raise InputError(
            f"{setting} has {len(data_by_name):,} organisations. Give it a file or a folder for "
            f"each of 1 to {MAX_ORGANISATIONS:,}."
        )
    _require_valid_names(data_by_name)
    return {
        name: _sources_of(name, data_by_name[name], rules_version) for name in sorted(data_by_name)
    }


def _require_valid_names(names: Iterable[str]) -> None:
    by_folded_name: dict[str, str] = {}
    for name in names:
        is_printable = isinstance(name, str) and name.strip() and name.isprintable()
        if not is_printable or len(name.encode()) > MAX_NAME_BYTES:
            raise InputError(
                f"{quote(name)} cannot name an organisation. Use printable text of at most "
                f"{MAX_NAME_BYTES} bytes."
            )
        folded = name.casefold()  # some file systems ignore letter case
        if folded in by_folded_name:
            other = by_folded_name[folded]
            raise InputError(f"The organisations {other!r} and {name!r} read alike. Rename one.")
        by_folded_name[folded] = name


def _paths_by_name(folder: Path, rules_version: int, notes: list[str]) -> dict[str, Path]:
    """Name an organisation after each file or sub-folder."""
    paths: dict[str, Path] = {}
    for path in _data_entries(folder, rules_version, notes):
        name = stem_of(path)
        if name.casefold() in SPLITS:
            raise InputError(
                f"{path} is one split of one organisation. Set data.organisations to the folder "
                "above, which has a file or a sub-folder for each, or else set data.train."
            )
        if name in paths:
            raise InputError(
                f"{paths[name]} and {path} are both {quote(name)}. Remove or rename one."
            )
        paths[name] = path
    return paths


def _sources_of(name: str, data: Any, rules_version: int) -> Sources:
    """Sort one organisation's data by split."""
    if isinstance(data, Mapping):
        for split in data:
            if split not in SPLITS:
                hint = suggest(str(split), SPLITS)
                raise InputError(f"The organisation {name!r} has a split {quote(split)}. {hint}")
        if "train" not in data:
            raise InputError(f"The organisation {name!r} has no training rows. Add a train split.")
        return Sources({split: [source] for split, source in data.items()})

    if isinstance(data, str | os.PathLike) and os.path.isdir(data):  # noqa: PTH112
        sources = _sources_in_folder(Path(data), rules_version)
        if "train" not in sources.splits:
            raise InputError(f"The organisation {name!r} has no training rows. Add {data}/train.*")
        return sources

    return Sources({"train": [data]})


def _sources_in_folder(folder: Path, rules_version: int) -> Sources:
    """Sort the entries of one organisation's folder by the split in their names.

    Entries that name no split are the training rows, unless another entry is named for training.
    """
    notes: list[str] = []
    paths = _data_entries(folder, rules_version, notes)
    names = [path.name for path in paths]
    split_names = names_of_splits(names) if rules_version >= 3 else set(names)

    by_split: dict[str, list[Source]] = {}
    without_split: list[Source] = []
    for path in paths:
        splits = splits_mentioned(path.name, rules_version) if path.name in split_names else []
        if len(splits) > 1:
            raise InputError(f"{path} could be {' or '.join(splits)} rows. Rename it.")
        if splits:
            by_split.setdefault(splits[0], []).append(path)
        else:
            without_split.append(path)

    if "train" in by_split:
        notes += [f"{path}: passed over, as it names no split." for path in without_split]
    elif without_split:
        by_split["train"] = without_split
    return Sources(by_split, notes)


def _data_entries(folder: Path, rules_version: int, notes: list[str]) -> list[Path]:
    """List a folder's files and sub-folders, without hidden files, documents and copies."""
    try:
        paths = sorted(folder.iterdir())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot list {folder}: {getattr(error, 'strerror', error)}. data.organisations must "
            "be a folder with a file or a sub-folder for each organisation."
        ) from None
    entries = [
        path
        for path in paths
        if not path.name.startswith(HIDDEN_PREFIXES)
        and not _NOT_DATA.fullmatch(path.name)
        and not is_datasets_metadata(path)
    ]
    if rules_version >= 3:
        return without_copies(entries, notes)
    return entries
