"""Resumable transfers of large content, as the server, nodes and gossip peers all make them.

A message carries only a ``Reference``: the content's hash and size. The receiver collects the
bytes in an ``Inbox`` on disk, so a transfer resumes after a cut or a restart, and it checks the
hash when all have arrived.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from fedrobust import files
from fedrobust.errors import RefusedError
from fedrobust.identity.signing import digest

# The names of the stages in a progress report.
DOWNLOADING = "Downloading"
UPLOADING = "Uploading"

INLINE_BYTES = 1 << 16
"""Content of up to this size travels in its message, and needs no reference."""

STALL_SECONDS = 60
"""A transfer that moves no byte for this long is given up, and resumed later."""

_REFERENCE_PATTERN = re.compile(rb"sha256-(?P<hash>[0-9a-f]{64})-(?P<size>[1-9][0-9]{0,14})")


@dataclass(frozen=True)
class Reference:
    """What a message carries in place of large content. As text, it is ``sha256-HASH-SIZE``."""

    name: str
    """The content's SHA-256, in hexadecimal."""
    size: int

    def __str__(self) -> str:
        return f"sha256-{self.name}-{self.size}"

    @classmethod
    def to(cls, content: bytes) -> Self:
        """Return the reference to ``content``."""
        return cls(digest(content), len(content))

    @classmethod
    def parse(cls, text: bytes) -> Self | None:
        """Return the reference that ``text`` spells, or None if it is anything else."""
        match = _REFERENCE_PATTERN.fullmatch(text)
        if match is None:
            return None
        return cls(match["hash"].decode(), int(match["size"]))


@dataclass
class Transfer:
    """How far a transfer has come, in bytes, for ``fedrobust status``."""

    direction: Literal["download", "upload"]
    done: int
    size: int


@dataclass(frozen=True)
class Inbox:
    """A folder for the content that is arriving from one sender, with a file for each reference.

    Files are not synced to disk, since ``read`` checks the hash.
    """

    folder: Path
    max_files: int = 1
    """Only this many of the latest files are kept, so that a sender cannot fill the disk."""

    def bytes_received(self, reference: Reference) -> int:
        """Return how many bytes of the content have arrived."""
        try:
            return self._path(reference).stat().st_size
        except FileNotFoundError:
            return 0

    def append(self, reference: Reference, data: bytes) -> None:
        """Add the content's next bytes."""
        received = self.bytes_received(reference)
        if received + len(data) > reference.size:
            raise RefusedError("oversize: there is more data than was announced")
        if received == 0:
            self._make_room()
        files.append(self._path(reference), data)

    def read(self, reference: Reference) -> bytes:
        """Return the whole content, or raise ``RefusedError``.

        A file with the wrong hash is deleted, so that the next try starts afresh.
        """
        if self.bytes_received(reference) < reference.size:
            raise RefusedError("its data has not all arrived")
        content = self._path(reference).read_bytes()
        if digest(content) != reference.name:
            self.discard(reference)
            raise RefusedError("its data does not have the hash that was announced")
        return content

    def discard(self, reference: Reference) -> None:
        self._path(reference).unlink(missing_ok=True)

    def _path(self, reference: Reference) -> Path:
        return self.folder / str(reference)

    def _make_room(self) -> None:
        """Delete the oldest files, until one more fits."""
        with suppress(OSError):  # the write that follows fails too, and names the cause
            self.folder.mkdir(parents=True, exist_ok=True)
            newest_first = sorted(self.folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
            for path in newest_first[self.max_files - 1 :]:
                path.unlink()
