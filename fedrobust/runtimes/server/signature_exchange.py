"""The coordinator's side of screening together, under ``defence.signatures``.

Here a *signature* is no cryptographic one. It is the (trigger, payload) pair of a suspected
backdoor. Before training, each member sends those that its screening found. The coordinator then
tells each member which of them enough others have found too.
"""

from pathlib import Path

from fedrobust import files
from fedrobust.errors import RefusedError
from fedrobust.screening import signatures

_MAX_CHARACTERS = 6000
"""The limit on one member's confirmed signatures, which must fit in a task's header."""
_JSON_CHARACTERS_PER_PAIR = 8


class SignatureExchange:
    """Collects members' signatures in the run's folder, so that a restart loses none.

    Each member's are a file in ``signatures.partial/``. That folder is renamed to ``signatures/``
    when the exchange closes.
    """

    def __init__(self, run_folder: Path, *, enabled: bool) -> None:
        self._closed_folder = run_folder / "signatures"
        self._open_folder = run_folder / "signatures.partial"
        self.is_open = enabled and not self._closed_folder.exists()
        folder = self._open_folder if self.is_open else self._closed_folder
        self.claims = {path.stem: signatures.read(path) for path in folder.glob("*.json")}
        """What each member has sent, by its name."""
        self._confirmed_cache: dict[tuple[str, int], list[tuple[str, str]]] = {}

    def receive(self, name: str, data: bytes) -> str | None:
        """Store a member's signatures. Return why they were refused, if they were.

        A member whose signatures are refused counts as having found none.
        """
        refusal = None
        try:
            self.claims[name] = signatures.decode(data)
        except RefusedError as error:
            self.claims[name] = {}
            refusal = str(error)
        files.write_bytes(self._open_folder / f"{name}.json", signatures.encode(self.claims[name]))
        return refusal

    def close(self) -> None:
        self._open_folder.replace(self._closed_folder)
        self.is_open = False

    def confirmed_for(self, name: str, f: int) -> list[tuple[str, str]]:
        """Return the signatures to tell a member, if up to ``f`` members may have lied.

        There are none until the exchange has closed.
        """
        if self.is_open:
            return []
        if (name, f) not in self._confirmed_cache:
            pairs = signatures.confirmed_for(name, self.claims, f)
            while _json_length(pairs) > _MAX_CHARACTERS:
                pairs.pop()
            self._confirmed_cache[name, f] = pairs
        return self._confirmed_cache[name, f]


def _json_length(pairs: list[tuple[str, str]]) -> int:
    return sum(len(trigger + payload) + _JSON_CHARACTERS_PER_PAIR for trigger, payload in pairs)
