"""Remember which roster versions a key has signed, so that it never signs two rival versions.

Any two quorums share an honest member. If that member signs only one proposal for each version
number, only one can come into force. The list is kept beside the key, in ``<key file>.signed``.
"""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedrobust.errors import InputError
from fedrobust.identity import documents
from fedrobust.identity.keyring import ORGANISATION_KEY
from fedrobust.identity.roster import Document, Roster, Version


class _SignedFile(Document):
    """The ``.signed`` file. Both maps go from a version's id to the id of its successor."""

    format: Literal[1] = 1
    signed: dict[str, str] = Field(default_factory=dict)
    """The successors that this key has signed."""
    in_force: dict[str, str] = Field(default_factory=dict)
    """The successors that this key has seen come into force."""


class SignedRosters:
    """The versions that one key has signed. ``key_path`` is the key's file, or its folder."""

    def __init__(self, key_path: Path) -> None:
        key_file = key_path / ORGANISATION_KEY if key_path.is_dir() else key_path
        self._path = key_file.with_name(f"{key_file.name}.signed")
        self._content = _SignedFile()
        if self._path.exists():
            self._content = documents.read(_SignedFile, self._path, "a list of signed rosters")

    def has_rival(self, proposal: Version) -> bool:
        """Return whether the key has signed a different proposal for the same version.

        Raises:
            InputError: The key has seen a different proposal for this version come into force.
        """
        if proposal.number == 1:  # two first versions are two federations, and not rivals
            return False
        id_in_force = self._content.in_force.get(proposal.previous)
        if id_in_force is not None and id_in_force != proposal.id:
            raise InputError(
                f"Another version {proposal.number} is already in force, with id "
                f"{id_in_force[:32]}. Nothing was signed. Get that roster, and propose this change "
                "again on it."
            )
        signed_id = self._content.signed.get(proposal.previous)
        return signed_id is not None and signed_id != proposal.id

    def record_signature(self, roster: Roster) -> None:
        """Record that the key has just signed ``roster``. Call this before it is saved or sent."""
        signed_version = roster.proposal or roster.latest
        in_force = {version.previous: version.id for version in roster.versions}
        content = _SignedFile(
            signed=self._content.signed | {signed_version.previous: signed_version.id},
            in_force=self._content.in_force | in_force,
        )
        documents.write(self._path, content)
        self._content = content
