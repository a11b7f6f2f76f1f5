"""Files that lie among data files, and must not be read as more rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_BACKUP = re.compile(r".+(~|\.(bak|backup|old|orig|save|tmp|swp|part|crdownload)\d*)", re.I)
_COPY_MARK = re.compile(
    r"\A(copy of|kopie von|copie de|copia de) "
    r"|[\s_.-]+(copy|copie|copia|cópia|kopie|kopia|kopi|копия|副本|コピー|복사본"
    r"|backup|bak|old|orig)[\s_-]*(\(\d+\)|\d+)?\Z"
    r"|\s*\((\d+|[^()]*(copy|conflict)[^()]*)\)\Z"
    r"| \d\Z",
    re.I,
)
"""What Windows, macOS, browsers, sync tools and people add to the name of a copy."""
_DATASETS_RECORDS = ("dataset_info.json", "state.json")


def without_copies(paths: Sequence[Path], notes: list[str]) -> list[Path]:
    """``paths`` without backups, and without copies whose original is among them."""
    stems = defaultdict[Path, set[str]](set)
    for path in paths:
        stems[path.parent].add(stem_of(path).casefold())
    kept = []
    for path in paths:
        original, marks = _COPY_MARK.subn("", stem_of(path).casefold())
        if _BACKUP.fullmatch(path.name) or (marks and original in stems[path.parent]):
            notes.append(f"{path}: passed over, as it is named like a copy. To read it, rename it.")
        else:
            kept.append(path)
    return kept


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
