"""Write files atomically, so that a crash or a full disk leaves none half written, and lock them.

    files.write_json(folder / "summary.json", summary)
    with files.writing(path) as file:  # for content that comes in parts
        file.write(part)

A write that fails raises ``StorageError``, whose message tells the user what to do.
"""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from fedrobust.errors import InputError, StorageError

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file, which is synced and renamed to ``path`` if the block succeeds.

    So ``path`` holds either its old content or all of the new. Only the owner can read a
    ``private`` file.
    """
    partial = partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if private:
                partial.chmod(0o600)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise _from_os_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def partial_name(path: Path) -> Path:
    """Return the temporary name under which ``path`` is written."""
    return path.with_name(f".{path.name}.partial")


def cache_folder() -> Path:
    """Return fedrobust's folder in the user's cache. It may be deleted at any time."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "fedrobust"


def write_bytes(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replace a file's content atomically."""
    with writing(path, private=private) as file:
        file.write(content)


def write_all(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write files by name. Each file is written atomically, but the set as a whole is not."""
    for name, content in contents.items():
        write_bytes(folder / name, content)


def append(path: Path, content: bytes) -> None:
    """Add to the end of a file. Unlike the other writes here, this is not atomic."""
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise _from_os_error(path, error) from error


def write_json(path: Path, document: object) -> None:
    """Write indented JSON atomically. NaN and infinity are refused, since JSON has neither."""
    text = json.dumps(document, indent=2, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def storage_error(path: Path, cause: object, *, full: bool) -> StorageError:
    """Make the error for a failed write. ``full`` says that the disk is known to be full."""
    fix = "Free some disk space" if full else "Check the path, its permissions and the disk space"
    return StorageError(
        f"Cannot write {path}: {cause}. What was already stored is intact. "
        f"{fix}, then run the same command again."
    )


def lock_folder(folder: Path) -> BaseFileLock:
    """Create ``folder`` and lock it, or fail at once if another run has locked it.

    The lock lasts until the caller releases it, or the process ends.
    """
    lock = FileLock(folder / ".lock", blocking=False, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or name another folder."
        ) from None
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{folder} is a file, or lies under one. Name a folder.") from None
    except OSError as error:
        raise _from_os_error(folder, error) from error
    return lock


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock file ``path``, and hold the lock until the block ends."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path).acquire()
    except OSError as error:
        raise _from_os_error(path.parent, error) from error
    with lock:
        yield


def _from_os_error(path: Path, error: OSError) -> StorageError:
    return storage_error(path, error.strerror, full=error.errno in _DISK_FULL_ERRORS)


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that a rename in it survives a crash."""
    if os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
