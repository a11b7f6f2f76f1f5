"""The files behind a coordinator's large transfers, in the run's folder.

``outgoing/`` holds the bodies of tasks, by hash, unless the ledger's store has them already.
``incoming/`` holds the reply that each organisation is uploading.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from fedrobust import files
from fedrobust.ledger.store import Store
from fedrobust.runtimes.transfers import Inbox, Reference


class Objects:
    """The dispatcher puts a task's body here, and ``streaming.py`` sends it from here."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._outgoing = store.folder / "outgoing"
        self._incoming = store.folder / "incoming"

    def offer(self, content: bytes) -> Reference:
        """Make ``content`` available for download, and return its reference."""
        reference = Reference.to(content)
        path = self.path_of(reference)
        if not path.exists():
            files.write_bytes(path, content)
        return reference

    def path_of(self, reference: Reference) -> Path:
        """Return the file from which offered content is sent."""
        in_ledger = self._store.path_of(reference.name)
        return in_ledger if in_ledger.exists() else self._outgoing / reference.name

    def keep_only(self, references: Collection[Reference]) -> None:
        """Delete everything else from ``outgoing/``."""
        names = {reference.name for reference in references}
        for path in self._outgoing.glob("*"):
            if path.name not in names:
                path.unlink()

    def inbox(self, organisation: str) -> Inbox:
        return Inbox(self._incoming / organisation)

    def clear(self) -> None:
        """Delete both folders, when the run is over."""
        for folder in (self._outgoing, self._incoming):
            shutil.rmtree(folder, ignore_errors=True)
