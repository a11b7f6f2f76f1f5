"""What an organisation's key has signed, noted beside it, so that it signs no rival version.

Any two quorums share an honest member. If that member signs one roster for each version, only one
can come into force.
"""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedrobust.errors import InputError
from fedrobust.identity import documents
from fedrobust.identity.keyring import ORGANISATION_KEY
from fedrobust.identity.roster import Document, Roster, Version


class _Notes(Document):
    """Ids of versions, each by the id of the version that it follows."""

    format: Literal[1] = 1
    signed: dict[str, str] = Field(default_factory=dict)
    in_force: dict[str, str] = Field(default_factory=dict)


class SignedRosters:
    """``key_path`` is an organisation's key, or its folder."""

    def __init__(self, key_path: Path) -> None:
        key = key_path / ORGANISATION_KEY if key_path.is_dir() else key_path
        self._path = key.with_name(f"{key.name}.signed")
        self._notes = _Notes()
        if self._path.exists():
            self._notes = documents.read(_Notes, self._path, "a list of signed rosters")

    def has_rival(self, proposal: Version) -> bool:
        """Whether the key has signed a different proposal for the same version.

        Raises:
            InputError: The key has seen a different one come into force.
        """
        if proposal.number == 1:  # two first versions are two federations
            return False
        in_force = self._notes.in_force.get(proposal.previous, proposal.id)
        if in_force != proposal.id:
            raise InputError(
                f"Another version {proposal.number} is already in force, with id {in_force[:32]}. "
                "Nothing was signed. Get that roster, and propose this change again on it."
            )
        return self._notes.signed.get(proposal.previous, proposal.id) != proposal.id

    def note(self, roster: Roster) -> None:
        """Call this with a roster that has just been signed, before it is written or sent."""
        signed = roster.proposal or roster.latest
        notes = _Notes(
            signed=self._notes.signed | {signed.previous: signed.id},
            in_force=self._notes.in_force | {v.previous: v.id for v in roster.versions},
        )
        documents.write(self._path, notes)
        self._notes = notes
