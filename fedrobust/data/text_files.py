"""Open a text file whatever its compression, encoding and line endings."""

import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from fedrobust.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Reading, check_expansion
from fedrobust.errors import InputError
from fedrobust.text import encoding_of

_BLOCK_SIZE = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_SIGN_OF_BINARY = re.compile(r"[\x01-\x08\x0e-\x1a]|\A\0")
"""A control character, or a NUL at the very start."""
_UNMARKED_UTF16 = re.compile(r"([^\0]\0){8}")
"""How UTF-16 with no byte-order mark begins, when it is decoded one byte at a time."""


@dataclass(frozen=True)
class TextFile:
    """A text file with a known encoding. It can be read from the start any number of times."""

    path: Path
    encoding: str

    @staticmethod
    def detect(path: Path, reading: Reading) -> "TextFile":
        """Detect a file's encoding, and refuse a file that is not text. A guess gets a note."""
        file = TextFile(path, encoding_of(_binary_lines(path)))
        with file.open() as text:
            start = text.read(_BLOCK_SIZE)
        # A NUL alone does not make a file binary: fixed-width exports leave NULs in text.
        if "\0" in start[:256] and _SIGN_OF_BINARY.search(start[:256]):
            raise InputError(
                f"{path} is not a text, Parquet or xlsx file. Save it as CSV or JSON Lines."
            )
        if _UNMARKED_UTF16.match(start):
            raise InputError(
                f"{path} seems to be UTF-16 with no byte-order mark. Save it as UTF-8."
            )
        if not file.encoding.startswith("utf"):
            reading.notes.append(
                f"{path} is not UTF-8, and was read as {file.encoding}. If its letters come out "
                "wrong, save it as UTF-8."
            )
        return file

    def open(self) -> TextIO:
        """Open the file as text.

        Bytes that cannot be decoded become lone surrogates. The reader later refuses the row that
        holds them, and not the whole file.
        """
        return io.TextIOWrapper(_open_binary(self.path), self.encoding, errors="surrogateescape")

    def lines(self) -> Iterator[str]:
        """Yield each line. A line that is over the limit is refused before it is all in memory."""
        with self.open() as file:
            number = 0
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_ROW_CHARACTERS:
                    raise InputError(f"{self.path}, line {number}: {TOO_LONG}. Split or remove it.")
                yield line


def _open_binary(path: Path) -> BinaryIO:
    """Open a file's bytes, through gzip if it is compressed."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_MAGIC
    if is_gzipped:
        return cast(BinaryIO, gzip.open(path))
    return path.open("rb")


def _binary_lines(path: Path) -> Iterator[bytes]:
    """Yield undecoded lines, and refuse a compressed file that expands past the limit."""
    bytes_read = 0
    with _open_binary(path) as file:
        while line := file.readline(_BLOCK_SIZE):
            bytes_read += len(line)
            check_expansion(path, bytes_read)
            yield line
