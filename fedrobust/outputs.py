"""The rule for every file and folder that a user names as an output.

It is checked before the work starts. An output is never an input, and never lies in a folder that
is read as data. It must be possible to write it. And it replaces nothing, except a file that
fedrobust itself wrote from the same sources, if nobody has changed that since.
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
    """A file that has passed the rule."""

    path: Path
    receipt: Path | None
    """Where the file's size and time are noted once it is written, in the user's cache."""

    @contextmanager
    def writing(self, *, private: bool = False) -> Iterator[BinaryIO]:
        with files.writing(self.path, private=private) as file:
            yield file
        self.note_written()

    def note_written(self) -> None:
        if self.receipt:
            with suppress(OSError):  # without a receipt, a second run is refused, which is safe
                self.receipt.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.receipt.write_text(_stamp(self.path))

    def write(self, content: bytes, *, private: bool = False) -> None:
        with self.writing(private=private) as file:
            file.write(content)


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
        inputs: What the command reads. Anything but a path is passed over.
        sources: What the file is made from, if the command may be run again to make it anew.
        overwrite: The value of ``--overwrite``, if the command has that flag.
    """
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise InputError(f"{path} is a folder. Name a file in it.")
    require_apart(path, inputs)
    require_writable(path)
    receipt = None if sources is None else _receipt(path, sources)
    if os.path.lexists(path) and not _is_as_written(path, receipt):
        require_apart(path, sources or ())  # a new file may lie in a model's folder
        if not overwrite:
            fix = "Delete it" if overwrite is None else "Give --overwrite"
            raise InputError(f"{path} exists, and would be replaced. {fix}, or name another file.")
    return Output(path, receipt)


def require_new_folder(
    path: Path, *, inputs: Iterable[object] = (), may_hold: Collection[str] = ()
) -> None:
    """``may_hold`` names what an interrupted try of the same command leaves there."""
    require_apart(path, inputs)
    if os.path.lexists(path) and not (path.is_dir() and set(os.listdir(path)) <= set(may_hold)):  # noqa: PTH208
        raise InputError(f"{path} is not an empty folder. Name a new one.")
    require_writable(path / "file")


def require_apart(path: Path, inputs: Iterable[object]) -> None:
    for source in inputs:
        if isinstance(source, str | os.PathLike) and _lies_in(path, Path(source)):
            raise InputError(
                f"{path} would overwrite, or be read as part of, {source}. Name another."
            )


def require_writable(path: Path) -> None:
    """Try the same names in a scratch folder, which is then removed."""
    try:
        resolved = Path(os.path.realpath(path.parent), path.name)
        existing = next(folder for folder in resolved.parents if os.path.lexists(folder))
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=existing) as scratch:
            trial = Path(scratch, resolved.relative_to(existing))
            trial.parent.mkdir(parents=True, exist_ok=True)
            files.partial_name(trial).touch()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot write {path}: {cause}. Name another place.") from None


def _lies_in(path: Path, source: Path) -> bool:
    """By what the disk says, since links and letter case can give one file two names."""
    resolved = Path(os.path.realpath(path))
    for place in (resolved, *resolved.parents):
        with suppress(OSError, ValueError):
            if place.samefile(source):
                return True
    return resolved == Path(os.path.realpath(source))


def _receipt(path: Path, sources: Iterable[object]) -> Path:
    named = [part for part in (path, *sources) if isinstance(part, str | os.PathLike)]
    key = hashlib.sha256(repr([os.path.realpath(part) for part in named]).encode()).hexdigest()
    return files.cache_folder() / "written" / key


def _is_as_written(path: Path, receipt: Path | None) -> bool:
    try:
        return receipt is not None and receipt.read_text() == _stamp(path)
    except OSError:
        return False


def _stamp(path: Path) -> str:
    status = path.lstat()
    return f"{status.st_size} {status.st_mtime_ns}"
