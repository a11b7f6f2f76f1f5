"""A cache on disk of the model's results for each sample.

With it, an interrupted screen goes on where it stopped, and an edited file costs only its new rows.
``probe.py`` chooses the keys and the values.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedrobust.errors import StorageError

FILE = "screening-1.sqlite"
"""The number is the format's version. Another format gets another file."""


class Cache:
    """A store of bytes by hash. Any number of processes may share it, and it may be deleted."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        with self._explaining_errors():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=60)
            self._database.execute("CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, value)")

    def get(self, key: bytes) -> bytes | None:
        """The value that is stored under ``key``, or None."""
        with self._explaining_errors():
            row = self._database.execute("SELECT value FROM kept WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def put(self, values: Mapping[bytes, bytes]) -> None:
        """Store ``values`` by their keys, in one transaction."""
        with self._explaining_errors(), self._database:
            self._database.executemany("REPLACE INTO kept VALUES (?, ?)", values.items())

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn a failure of the disk or of SQLite into a ``StorageError`` that names the fix."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StorageError(
                f"Cannot use the cache {self._path}: {error}. Free some disk space, delete that "
                "file, or name another folder with --cache or XDG_CACHE_HOME."
            ) from error
