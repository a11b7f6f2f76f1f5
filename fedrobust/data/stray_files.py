"""Files that lie among data files, and must not be read as more rows."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_BACKUP = re.compile(r".+(~|\.(bak|backup|old|orig|save|tmp|swp|part|crdownload)\d*)", re.I)
_COPY_MARK = re.compile(
    r"\A(copy of|kopie von|copie de|copia de) "
    r"|([\s_.-]+(copy|copie|copia|cópia|kopie|kopia|kopi|копия|副本|コピー|복사본"
    r"|backup|bak|old|orig)(\s*\(\d+\)|[\s_-]?\d+)?)+\Z"
    r"|\s*\([^()]*(copy|conflict)[^()]*\)\Z",
    re.I,
)
"""What Windows, macOS, browsers, sync tools and people add to the name of a copy."""
_NUMBER = re.compile(r"\s*\(\d+\)\Z| \d\Z")
"""They also number copies. But so do people number parts, so the content must show which it is."""
_BACKUP_FOLDERS = ("backup", "backups", "bak", "old")
_DATASETS_RECORDS = ("dataset_info.json", "state.json")


def without_copies(paths: Sequence[Path], notes: list[str]) -> list[Path]:
    """``paths`` without backups, and without copies whose original is among them."""
    by_stem = {(path.parent, stem_of(path).casefold()): path for path in paths}
    kept = []
    for path in paths:
        if _BACKUP.fullmatch(path.name) or _is_copy(path, by_stem):
            notes.append(f"{path}: passed over, as it is named like a copy. To read it, rename it.")
        else:
            kept.append(path)
    return kept


def _is_copy(path: Path, by_stem: Mapping[tuple[Path, str], Path]) -> bool:
    folder, stem = path.parent, stem_of(path).casefold()
    if folder.name.casefold() in _BACKUP_FOLDERS and (folder.parent, stem) in by_stem:
        return True
    unmarked, unnumbered = _COPY_MARK.sub("", stem), _NUMBER.sub("", stem)
    if unmarked != stem and (folder, unmarked) in by_stem:
        return True
    original = by_stem.get((folder, unnumbered)) if unnumbered != stem else None
    return original is not None and original.is_file() and _opening(original) == _opening(path)


def _opening(path: Path) -> list[bytes]:
    """A header and the first row, or as much of a file that has no lines."""
    try:
        with path.open("rb") as file:
            start = file.read(1 << 16)
    except OSError:  # the reader reports it
        return []
    is_table = path.suffix.lower() in (".csv", ".tsv", ".jsonl")
    return start.splitlines()[:2] if is_table else [start]


def is_datasets_record(path: Path) -> bool:
    """Whether ``datasets`` wrote this beside the rows, in ``save_to_disk`` or ``map``."""
    if path.name == "dataset_dict.json":
        return True
    is_cache = path.name.startswith("cache-") and path.suffix == ".arrow"
    if not (is_cache or path.name in _DATASETS_RECORDS):
        return False
    return all((path.parent / name).exists() for name in _DATASETS_RECORDS)


def stem_of(path: Path) -> str:
    """A folder's name, or a file's without its suffix and any ``.gz``."""
    if path.is_dir():
        return path.name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
