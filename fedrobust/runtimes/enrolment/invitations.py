"""An invitation: one line of text that lets one organisation apply to a federation, once.

The host sends the line privately. Beside a secret, it holds hashes and keys that tell the
organisation whom to trust, so that nobody in between can pose as the host or swap the roster.
"""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import Field

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity.roster import Document, Key, Name, Roster
from fedrobust.identity.signing import digest
from fedrobust.runtimes.sockets import Address

PREFIX = "fedrobust-invitation:"

_MAX_CHARACTERS = 4096
_CHECKSUM_DIGITS = 8
_MAX_FILE_NAME_CHARACTERS = 255


class Invitation(Document):
    """What an invitation's line holds."""

    format: Literal[1] = 1
    name: Name
    """The invited organisation's."""
    address: Address
    """The host's."""
    expires: int = Field(ge=0, lt=1 << 36)
    """In Unix time."""
    secret: str
    authority: Key | None
    """The hash of the host's ``ca.crt``. None if a public authority vouches for the address."""
    coordinator: Key | None
    """The coordinator's public key. None in gossip."""
    founding: str
    """The id of the roster's first version or, before there is one, the nonce that it will have."""
    second_server: bool = Field(False, exclude_if=lambda value: not value)
    """Whether the organisation is to run the second server, and not to train."""

    @property
    def line(self) -> str:
        """The text to send: ``PREFIX``, the fields as base64 of JSON, a colon, and a checksum."""
        body = urlsafe_b64encode(self.model_dump_json().encode()).decode().rstrip("=")
        return f"{PREFIX}{body}:{_checksum(body)}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a line, even if a mail program has wrapped it, or put a full stop after it."""
        line = "".join(text[:_MAX_CHARACTERS].split()).removesuffix(".")
        body, _, checksum = line.removeprefix(PREFIX).partition(":")
        if not line.startswith(PREFIX) or not line.isascii() or checksum != _checksum(body):
            raise InputError(
                "The invitation has been altered or cut short. Copy the whole line again."
            )
        try:
            return cls.model_validate_json(urlsafe_b64decode(f"{body}=="))
        except ValueError:
            raise InputError(
                "The invitation has been altered, or is of a later format. Ask for another, or "
                "upgrade fedrobust."
            ) from None

    def require_pinned(self, roster: Roster) -> None:
        """Raise ``RefusedError`` unless ``roster`` is valid, and of the inviting federation."""
        roster.check()
        first = roster.versions[0] if roster.versions else roster.proposal
        if not first or self.founding not in (first.id, first.previous):
            raise RefusedError("it is not the one that the invitation names")
        if first.coordinator_key != self.coordinator:
            raise RefusedError("its coordinator is not the one that the invitation names")


def is_invitation(text: str) -> bool:
    """Whether a command's argument is meant as an invitation, however damaged, and not as a path.

    An invitation that has lost its prefix is still too long to be a file's name.
    """
    if text.strip().startswith(PREFIX):
        return True
    return any(len(part) > _MAX_FILE_NAME_CHARACTERS for part in text.split("/"))


def require_unexpired(expires: int) -> None:
    """Raise ``RefusedError`` if that Unix time has passed."""
    if time.time() > expires:
        expiry = datetime.fromtimestamp(expires, UTC)
        raise RefusedError(f"it expired at {expiry:%Y-%m-%d %H:%M} UTC")


def _checksum(body: str) -> str:
    return digest(body.encode())[:_CHECKSUM_DIGITS]
