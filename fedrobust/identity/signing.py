"""Ed25519 signatures, and the signed ``Envelope`` that accompanies an update, a verdict or a vote.

Every signature is bound to a purpose, such as "roster" or "update", so that it cannot be reused for
another. Public keys and signatures are hexadecimal strings. ``frame`` turns an envelope and its
payload into bytes to send, and ``unframe`` checks and splits the bytes that arrive.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedrobust.errors import RefusedError

MAX_ENVELOPE_BYTES = 4096
"""The most bytes that the envelope at the start of a frame may take."""


@dataclass(frozen=True)
class Signer:
    """An Ed25519 secret key."""

    secret: bytes = field(repr=False)

    @staticmethod
    def new() -> "Signer":
        return Signer(secrets.token_bytes(32))

    @staticmethod
    def for_simulation(seed: int, name: str) -> "Signer":
        """Derive a key from a seed, to keep a simulation repeatable. Such a key is not secret."""
        return Signer(hashlib.sha256(json.dumps([seed, "key", name]).encode()).digest())

    @property
    def public(self) -> str:
        """The public key, in hexadecimal."""
        key = Ed25519PrivateKey.from_private_bytes(self.secret)
        return key.public_key().public_bytes_raw().hex()

    def sign(self, purpose: str, content: str) -> str:
        """Return a signature on ``content`` that is valid only for ``purpose``."""
        key = Ed25519PrivateKey.from_private_bytes(self.secret)
        return key.sign(_bytes_to_sign(purpose, content)).hex()


def is_signed(public: str, purpose: str, content: str, signature: str) -> bool:
    """Return whether the holder of the key ``public`` signed ``content`` for ``purpose``."""
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature), _bytes_to_sign(purpose, content))
    except (InvalidSignature, ValueError):
        return False
    return True


def digest(content: bytes) -> str:
    """Return the SHA-256 of ``content`` in hexadecimal. Payloads are named by this hash."""
    return hashlib.sha256(content).hexdigest()


def _bytes_to_sign(purpose: str, content: str) -> bytes:
    return f"fedrobust {purpose}\n{content}".encode()


class Envelope(BaseModel):
    """A member's signed statement, which ties a payload to a run, a turn and a starting model."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    format: Literal[1] = 1
    run: str
    """The run's id. Anything other than an update adds its phase, as in ``<id>/commit``."""
    organisation: str
    sequence: int
    """The round or the gossip step. For a vote or a proposal in gossip, the view."""
    base: str
    """For an update, the hash of the model that training started from."""
    payload: str
    """The hash of the payload."""
    signature: str = ""
    node: int = Field(0, ge=0, exclude_if=lambda node: not node)
    """In gossip, the index of the organisation's key to try. This hint is not itself signed."""

    @property
    def run_id(self) -> str:
        """The run's id, without any phase."""
        return self.run.partition("/")[0]

    @property
    def phase(self) -> str:
        """The phase of a vote, a proposal or a verdict. It is empty for an update."""
        return self.run.partition("/")[2]

    def is_signed_by(self, keys: Iterable[str]) -> bool:
        """Return whether the holder of any of these public keys signed this envelope."""
        return any(is_signed(key, "update", self._content(), self.signature) for key in keys)

    def signed(self, signer: Signer) -> "Envelope":
        """Return a copy with the signature of ``signer``."""
        return self.model_copy(update={"signature": signer.sign("update", self._content())})

    def _content(self) -> str:
        return json.dumps(self.model_dump(exclude={"signature", "node"}), sort_keys=True)


def frame(envelope: Envelope, payload: bytes) -> bytes:
    """Return the bytes to send: the envelope as one line of JSON, and then the payload."""
    return envelope.model_dump_json().encode() + b"\n" + payload


def unframe(data: bytes, keys: Iterable[str]) -> tuple[Envelope, bytes]:
    """Split untrusted bytes into an envelope and its payload.

    Raises ``RefusedError`` unless the holder of one of ``keys`` signed that very payload.
    """
    newline = data.find(b"\n", 0, MAX_ENVELOPE_BYTES)
    header = data[:newline] if newline >= 0 else b""
    try:
        envelope = Envelope.model_validate_json(header)
    except ValidationError:
        raise RefusedError("garbage: the bytes are not a signed update of format 1") from None
    if not envelope.is_signed_by(keys):
        raise RefusedError("the signature is not the sender's")
    payload = data[newline + 1 :]
    if digest(payload) != envelope.payload:
        raise RefusedError("the payload is not the one that was signed")
    return envelope, payload
