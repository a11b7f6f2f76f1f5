"""Check a file or folder that the user names as an output, before the work starts.

    output = output_file(path, inputs=[data], sources=[data])  # raises InputError
    output.write(slow_work())

An output must meet three conditions:

1. It is not an input, and does not lie in a folder that is read as data.
2. It can be written.
3. It replaces nothing, except a file that fedrobust itself wrote from the same sources, and that
   nobody has changed since.

For the third, each write leaves a *receipt* in the user's cache. A receipt's name is a hash of the
paths of the output and its sources. Its content is the output's size and modification time.
"""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fedrobust import files
from fedrobust.errors import InputError


@dataclass(frozen=True)
class Output:
    """A file that ``output_file`` has checked, and that may be written."""

    path: Path
    receipt: Path | None
    """Where to keep the receipt. None if the file is never to be replaced without asking."""

    @contextmanager
    def writing(self, *, private: bool = False) -> Iterator[BinaryIO]:
        """Write the file atomically, as ``files.writing`` does, and then its receipt."""
        with files.writing(self.path, private=private) as file:
            yield file
        self.note_written()

    def write(self, content: bytes, *, private: bool = False) -> None:
        with self.writing(private=private) as file:
            file.write(content)

    def note_written(self) -> None:
        """Write the receipt. Call this after writing the file by other means."""
        if self.receipt is None:
            return
        with suppress(OSError):  # without a receipt, a second run is refused, which is safe
            self.receipt.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.receipt.write_text(_size_and_time(self.path))


def output_file(
    path: Path,
    *,
    inputs: Iterable[object] = (),
    sources: Collection[object] | None = None,
    overwrite: bool | None = None,
) -> Output:
    """Check a file that is about to be written.

    Args:
        path: The file.
        inputs: What the command reads as data. Anything but a path is ignored.
        sources: What the file is made from, if running the command again may replace the file.
        overwrite: The value of ``--overwrite``, or None if the command has no such flag.
    """
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise InputError(f"{path} is a folder. Name a file in it.")
    require_apart(path, inputs)
    require_writable(path)
    receipt = None if sources is None else _receipt_path(path, sources)
    if os.path.lexists(path) and not _matches_receipt(path, receipt):
        # A new file may lie in a source, such as a model's folder, but may replace no part of it.
        require_apart(path, sources or ())
        if not overwrite:
            fix = "Delete it" if overwrite is None else "Give --overwrite"
            raise InputError(f"{path} exists, and would be replaced. {fix}, or name another file.")
    return Output(path, receipt)


def require_new_folder(
    path: Path, *, inputs: Iterable[object] = (), may_hold: Collection[str] = ()
) -> None:
    """Check a folder that is about to be written. It must be missing or empty.

    ``may_hold`` names the exceptions: what an interrupted run of the same command leaves there.
    """
    require_apart(path, inputs)
    if os.path.lexists(path):
        is_empty_folder = path.is_dir() and all(entry.name in may_hold for entry in path.iterdir())
        if not is_empty_folder:
            raise InputError(f"{path} is not an empty folder. Name a new one.")
    require_writable(path / "file")


def require_apart(path: Path, inputs: Iterable[object]) -> None:
    """Refuse a path that is one of ``inputs``, or lies inside one. Only paths are compared."""
    for source in inputs:
        if isinstance(source, str | os.PathLike) and _is_or_lies_in(path, Path(source)):
            raise InputError(
                f"{path} would overwrite, or be read as part of, {source}. Name another."
            )


def require_writable(path: Path) -> None:
    """Refuse a path that cannot be written, and leave nothing behind.

    The file and its missing folders are made, under the same names, in a temporary folder inside
    the nearest folder that exists. That tests both the permissions and the names.
    """
    try:
        resolved = Path(os.path.realpath(path.parent), path.name)
        nearest_folder = next(folder for folder in resolved.parents if os.path.lexists(folder))
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=nearest_folder) as scratch:
            trial = Path(scratch, resolved.relative_to(nearest_folder))
            trial.parent.mkdir(parents=True, exist_ok=True)
            files.partial_name(trial).touch()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot write {path}: {cause}. Name another place.") from None


def _is_or_lies_in(path: Path, source: Path) -> bool:
    # Links and letter case can give one file two names, so the file system is asked first.
    resolved = Path(os.path.realpath(path))
    for ancestor in (resolved, *resolved.parents):
        with suppress(OSError, ValueError):
            if ancestor.samefile(source):
                return True
    return resolved == Path(os.path.realpath(source))  # for files that do not exist


def _receipt_path(path: Path, sources: Iterable[object]) -> Path:
    source_paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    real_paths = [os.path.realpath(name) for name in (path, *source_paths)]
    key = hashlib.sha256(repr(real_paths).encode()).hexdigest()
    return files.cache_folder() / "written" / key


def _matches_receipt(path: Path, receipt: Path | None) -> bool:
    if receipt is None:
        return False
    try:
        return receipt.read_text() == _size_and_time(path)
    except OSError:
        return False


def _size_and_time(path: Path) -> str:
    status = path.lstat()
    return f"{status.st_size} {status.st_mtime_ns}"
