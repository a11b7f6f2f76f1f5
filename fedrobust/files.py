"""Writes that a crash or a full disk cannot leave half done."""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from fedrobust.errors import InputError, StorageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Write, sync, then rename: ``path`` holds either its old content or all of the new."""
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
        raise storage_error(path, error.strerror, full=error.errno in _NO_ROOM) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def cache_folder() -> Path:
    """The user's, which may be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedrobust"


def write_bytes(path: Path, content: bytes, *, private: bool = False) -> None:
    with writing(path, private=private) as file:
        file.write(content)


def write_all(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        write_bytes(folder / name, content)


def append(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise storage_error(path, error.strerror, full=error.errno in _NO_ROOM) from error


def write_json(path: Path, document: object) -> None:
    write_bytes(path, f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())


def storage_error(path: Path, cause: object, *, full: bool) -> StorageError:
    fix = "Free some disk space" if full else "Check the path, its permissions and the disk space"
    return StorageError(
        f"Cannot write {path}: {cause}. What was already stored is intact. "
        f"{fix}, then run the same command again."
    )


def lock_folder(folder: Path) -> BaseFileLock:
    """Create ``folder``, and hold it until the lock is released or the process dies."""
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
        raise storage_error(folder, error.strerror, full=error.errno in _NO_ROOM) from error
    return lock


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock file ``path``, and hold it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path).acquire()
    except OSError as error:
        raise storage_error(path.parent, error.strerror, full=error.errno in _NO_ROOM) from error
    with held:
        yield


def _sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
