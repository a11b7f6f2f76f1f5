"""The files of a ledger: an append-only SQLite table of records, and a folder of objects.

Records form a hash chain. Each has a *head*, the hash of the previous head and of the record, and
the ledger's keeper signs every head. An object is a file in ``objects/`` that is named by its hash.
This module only stores and fetches. ``history.py`` checks the chain and the signatures.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from fedrobust import files
from fedrobust.errors import InputError, quote
from fedrobust.identity.signing import Signer, digest
from fedrobust.ledger.records import FORMAT, Record

DATABASE = "ledger.sqlite"

_SCHEMA = (
    "CREATE TABLE records (number INTEGER PRIMARY KEY, body TEXT NOT NULL,"
    " head TEXT NOT NULL, signature TEXT NOT NULL) STRICT",
    "CREATE TRIGGER no_update BEFORE UPDATE ON records"
    " BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END",
    "CREATE TRIGGER no_delete BEFORE DELETE ON records"
    " BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END",
    f"PRAGMA user_version = {FORMAT}",
)


class DamagedError(InputError):
    """A stored record or object is missing, or has changed since it was written."""


class Entry(NamedTuple):
    """One row of the table: a record as JSON, its head, and the signature on that head."""

    body: str
    head: str
    signature: str


def next_head(previous: str, body: str) -> str:
    """Return the head of a record. For the first record, ``previous`` is empty."""
    return digest(f"{previous}\n{body}".encode())


class Store:
    """The records and objects in one run folder.

    Objects are synced to disk before the record that names them, so after a crash no record names
    a missing object.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._database = folder / DATABASE

    def entries(self) -> list[Entry]:
        """Return every stored row, unchecked. There are none until a run's first commit."""
        if not self._database.is_file():
            return []
        try:
            # Even a reader needs write access, to roll back the journal of a killed writer.
            with self._connect("rw") as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise InputError(
                        f"{self.folder} has ledger format {version}, and this fedrobust reads up "
                        f"to {FORMAT}. Upgrade fedrobust."
                    )
                if not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
                    return []
                query = "SELECT body, head, signature FROM records ORDER BY number"
                return [Entry(*map(str, row)) for row in database.execute(query)]
        except sqlite3.Error as error:
            raise DamagedError(
                f"{self._database} cannot be read: {error}. Restore it from a copy."
            ) from None

    def append(self, previous: str, record: Record, objects: Iterable[bytes], key: Signer) -> str:
        """Store a record and its objects after the head ``previous``, and return the new head."""
        for content in objects:
            self.put(digest(content), content)
        body = record.model_dump_json()
        head = next_head(previous, body)
        try:
            with self._connect("rwc") as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")
                if not previous:  # the first record
                    for statement in _SCHEMA:
                        database.execute(statement)
                insert = "INSERT INTO records (body, head, signature) VALUES (?, ?, ?)"
                database.execute(insert, (body, head, key.sign("ledger head", head)))
                database.execute("COMMIT")
        except sqlite3.Error as error:
            disk_is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
            raise files.storage_error(self._database, error, full=disk_is_full) from error
        return head

    def put(self, name: str, content: bytes) -> None:
        """Store an object under its hash, ``name``.

        Call this ahead of ``append`` to avoid holding the object in memory until its record exists.
        """
        if not self.has(name):
            files.write_bytes(self.path_of(name), content)

    def has(self, name: str) -> bool:
        return self.path_of(name).exists()

    def get(self, name: str) -> bytes:
        """Read an object, and check it against its hash."""
        path = self.path_of(name)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise DamagedError(f"{path}: {error.strerror}. Restore it from a copy.") from None
        if digest(content) != name:
            raise DamagedError(f"{path} has changed since it was stored. Restore it from a copy.")
        return content

    def path_of(self, name: str) -> Path:
        """Return an object's path. A name that is not a hash is refused."""
        if not re.fullmatch("[0-9a-f]{64}", name):
            raise DamagedError(f"{self._database} names an object {quote(name)}, which is no hash.")
        return self.folder / "objects" / f"{name}.safetensors"

    @contextmanager
    def _connect(self, mode: str) -> Iterator[sqlite3.Connection]:
        """Open the database. SQLite's mode ``rw`` needs it to exist, and ``rwc`` creates it."""
        address = f"{self._database.absolute().as_uri()}?mode={mode}"
        connection = sqlite3.connect(address, uri=True, isolation_level=None, timeout=30)
        with closing(connection):
            yield connection
