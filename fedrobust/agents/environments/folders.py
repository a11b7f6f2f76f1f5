"""Read a user's folder into memory, leaving out what an agent must not be shown."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fedrobust.errors import InputError

_MAX_FILES = 20_000
_MAX_FILE_BYTES = 2 << 20

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages", "build", "dist"}
_SECRET_SUFFIXES = (".key", ".pem", ".p12", ".pfx")


def read_folder(folder: str, max_bytes: int, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """Return each file's content, by its path relative to ``folder``.

    Links, hidden files, private keys, very large files, build folders and virtual environments are
    left out. So is a file for whose lower-case name ``wanted`` is false.
    """
    root = Path(folder).expanduser()
    if not os.path.isdir(root):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise InputError(f"{folder} is not a folder. Check the path.")
    contents = {}
    total_bytes = 0
    for path in _eligible_files(root, wanted):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Move it away.") from None
        if b"PRIVATE KEY-----" in content:
            continue
        contents[path.relative_to(root).as_posix()] = content
        total_bytes += len(content)
        if total_bytes > max_bytes or len(contents) > _MAX_FILES:
            raise InputError(
                f"{folder} holds over {max_bytes >> 20} MiB or {_MAX_FILES:,} files, which is "
                "the limit. Name a smaller folder."
            )
    return contents


def digest_of(contents: Mapping[str, bytes]) -> str:
    """One hash of all the paths and their contents."""
    hashes = {path: hashlib.sha256(content).hexdigest() for path, content in contents.items()}
    return hashlib.sha256(ascii(hashes).encode()).hexdigest()


def _eligible_files(root: Path, wanted: Callable[[str], bool]) -> Iterator[Path]:
    """Yield, in a fixed order, the files that their name, kind and size do not rule out."""
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in sorted(folders) if not _is_skipped(Path(parent, name))]
        for name in sorted(names):
            if name.startswith((".", "~$")) or name.endswith(_SECRET_SUFFIXES):
                continue
            path = Path(parent, name)
            if path.is_symlink() or not path.is_file() or not wanted(name.lower()):
                continue
            if path.stat().st_size <= _MAX_FILE_BYTES:
                yield path


def _is_skipped(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS:
        return True
    return (folder / "pyvenv.cfg").exists()  # a virtual environment
