"""A simulated peer's ledger, which lives in memory until the run's own ledger takes it over."""

from collections.abc import Iterable

from fedrobust.ledger.records import Record
from fedrobust.ledger.store import Store
from fedrobust.membership.keys import Signer, digest


class Scratch(Store):
    """All peers share one, so an adapter that many hold is held once."""

    def __init__(self, backing: Store) -> None:
        super().__init__(backing.folder)
        self.objects: dict[str, bytes] = {}

    def append(self, previous: str, record: Record, objects: Iterable[bytes], key: Signer) -> str:
        for content in objects:
            self.objects.setdefault(digest(content), content)
        return ""

    def get(self, name: str) -> bytes:
        return self.objects.get(name) or super().get(name)

    def forget(self, names: Iterable[str]) -> None:
        """Drop what is now on disk."""
        for name in names:
            self.objects.pop(name, None)
