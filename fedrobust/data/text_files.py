"""Open a text file whatever its compression, encoding and line endings."""

import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from fedrobust.data.rows import MAX_ROW, TOO_LONG, Reading, check_expansion
from fedrobust.errors import InputError
from fedrobust.text import encoding_of

_BLOCK = 1 << 20
_BINARY = re.compile(r"[\x01-\x08\x0e-\x1a]|\A\0")
"""A NUL alone proves nothing: fixed-width exports leave them in text."""

_UNMARKED_UTF16 = re.compile(r"([^\0]\0){8}")


@dataclass(frozen=True)
class TextFile:
    """A file that can be read from the start any number of times."""

    path: Path
    encoding: str

    @staticmethod
    def at(path: Path, reading: Reading) -> "TextFile":
        file = TextFile(path, encoding_of(_lines(path)))
        with file.open() as text:
            start = text.read(_BLOCK)
        if "\0" in start[:256] and _BINARY.search(start[:256]):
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
        """Undecodable bytes become lone surrogates, for which their row alone is refused."""
        return io.TextIOWrapper(_binary(self.path), self.encoding, errors="surrogateescape")

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
                if len(line) > MAX_ROW:
                    raise InputError(f"{self.path}, line {number}: {TOO_LONG}. Split or remove it.")
                yield line


def _binary(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if zipped else path.open("rb")


def _lines(path: Path) -> Iterator[bytes]:
    size = 0
    with _binary(path) as file:
        while line := file.readline(_BLOCK):
            size += len(line)
            check_expansion(path, size)
            yield line
