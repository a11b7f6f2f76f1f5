"""Recognise files that lie among data files but must not be read: backups, copies and metadata."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

HIDDEN_PREFIXES = (".", "~$")
"""How the names of hidden files, and of Office's lock files, begin."""

_BACKUP_NAME = re.compile(r".+(~|\.(bak|backup|old|orig|save|tmp|swp|part|crdownload)\d*)", re.I)
_BACKUP_FOLDERS = ("backup", "backups", "bak", "old")
_COPY_MARK = re.compile(
    r"\A(copy of|kopie von|copie de|copia de) "
    r"|([\s_.-]+(copy|copie|copia|cópia|kopie|kopia|kopi|копия|副本|コピー|복사본"
    r"|backup|bak|old|orig)(\s*\(\d+\)|[\s_-]?\d+)?)+\Z"
    r"|\s*\([^()]*(copy|conflict)[^()]*\)\Z",
    re.I,
)
"""What Windows, macOS, browsers, sync tools and people add to the name of a copy."""
_COPY_NUMBER = re.compile(r"\s*\(\d+\)\Z| \d\Z")
"""The number in a name such as ``train (1)`` or ``train 2``."""
_DATASETS_METADATA = ("dataset_info.json", "state.json")


def without_copies(paths: Sequence[Path], notes: list[str]) -> list[Path]:
    """Leave out backups, and copies whose original is among ``paths``. Each gets a note."""
    by_folder_and_stem = {(path.parent, stem_of(path).casefold()): path for path in paths}
    kept = []
    for path in paths:
        if _BACKUP_NAME.fullmatch(path.name) or _is_copy(path, by_folder_and_stem):
            notes.append(f"{path}: passed over, as it is named like a copy. To read it, rename it.")
        else:
            kept.append(path)
    return kept


def is_datasets_metadata(path: Path) -> bool:
    """Whether the ``datasets`` library wrote this file beside the rows that it saved.

    ``save_to_disk`` writes JSON files that describe the rows, and ``map`` writes caches.
    """
    if path.name == "dataset_dict.json":
        return True
    is_cache = path.name.startswith("cache-") and path.suffix == ".arrow"
    if not is_cache and path.name not in _DATASETS_METADATA:
        return False
    return all((path.parent / name).exists() for name in _DATASETS_METADATA)


def stem_of(path: Path) -> str:
    """Return a folder's name, or a file's name without its suffix and any ``.gz``."""
    if path.is_dir():
        return path.name
    if path.suffix.lower() == ".gz":
        return Path(path.stem).stem
    return path.stem


def _is_copy(path: Path, by_folder_and_stem: Mapping[tuple[Path, str], Path]) -> bool:
    """Whether ``path`` is a copy of another of the paths."""
    folder = path.parent
    stem = stem_of(path).casefold()
    if folder.name.casefold() in _BACKUP_FOLDERS and (folder.parent, stem) in by_folder_and_stem:
        return True

    unmarked = _COPY_MARK.sub("", stem)
    if unmarked != stem and (folder, unmarked) in by_folder_and_stem:
        return True

    # Programs number copies, but people also number the parts of a data set. So a numbered file
    # is a copy only if it begins as the original does.
    unnumbered = _COPY_NUMBER.sub("", stem)
    if unnumbered == stem:
        return False
    original = by_folder_and_stem.get((folder, unnumbered))
    if original is None or not original.is_file():
        return False
    return _first_lines(original) == _first_lines(path)


def _first_lines(path: Path) -> list[bytes]:
    """Return the header and the first row, or the first block if the format has no lines."""
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16)
    except OSError:  # the reader reports it
        return []
    has_lines = path.suffix.lower() in (".csv", ".tsv", ".jsonl")
    return start.splitlines()[:2] if has_lines else [start]
