"""What a member sends in place of its update: a masked copy, and a signed commitment to the mask.

The member scales its coordinates to the length ``INTEGER_LENGTH``, and rounds them. Every update
therefore looks equally long, and its true length is stated beside it. That keeps a weighted sum
from wrapping around, and lets the second server judge weights without seeing anything else.
"""

from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, ValidationError, field_validator

from fedrobust.aggregation.admission import MAX_NORM
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.errors import RefusedError
from fedrobust.hiding import masks
from fedrobust.identity.roster import Document
from fedrobust.identity.signing import Signer, is_signed
from fedrobust.lora.state_dicts import decode, encode

INTEGER_LENGTH = 1 << 17
"""With a 7B model's adapters, rounding then changes an update by about 1%."""
MAX_COORDINATES = 1 << 28

_PURPOSE = "mask"


class Turn(Document):
    """The round that an update is for. Updates are summed only with others of the same turn."""

    run: str = Field(max_length=64)
    round: int = Field(ge=1, lt=1 << 31)
    base: str = Field(max_length=64)
    """The hash of the adapter that the member trained from."""
    size: int = Field(ge=1, le=MAX_COORDINATES)
    """How many coordinates an update has."""


class Commitment(Document):
    """All that the second server learns of an update."""

    turn: Turn
    member: str = Field(max_length=256)
    key: Annotated[str, Field(max_length=98)]
    """The public half of the key that the member made for this mask."""
    length: float = Field(ge=0, le=MAX_NORM)
    """The update's true length."""
    signature: str = Field("", max_length=128)

    @field_validator("key")
    @classmethod
    def _is_on_the_curve(cls, key: str) -> str:
        masks.read_public_key(key)
        return key

    def signed(self, signer: Signer) -> Self:
        return self.model_copy(update={"signature": signer.sign(_PURPOSE, self._content())})

    def is_signed_by(self, keys: list[str]) -> bool:
        return any(is_signed(key, _PURPOSE, self._content(), self.signature) for key in keys)

    def mask(self, own_key: masks.PrivateKey, other_key: str) -> Array:
        """The mask. It depends on the whole commitment, so copying another's key gains nothing."""
        return masks.agreed_words(own_key, other_key, self._content(), self.turn.size)

    def _content(self) -> str:
        return self.model_dump_json(exclude={"signature"})


def hide(coordinates: Array, turn: Turn, member: str, signer: Signer, second_server: str) -> bytes:
    """A member's payload for these coordinates. ``second_server`` is that server's public key."""
    length = float(np.linalg.norm(coordinates))
    scaled = coordinates / (length or 1)
    scaled *= INTEGER_LENGTH
    integers = np.rint(scaled, out=scaled).astype("<i4")
    return mask_integers(integers, length, turn, member, signer, second_server)


def mask_integers(
    integers: Array, length: float, turn: Turn, member: str, signer: Signer, second_server: str
) -> bytes:
    """The last step of ``hide``. A hostile member may pass it any integers, and any length."""
    one_time_key = masks.new_key()
    key = masks.public_half(one_time_key)
    commitment = Commitment(turn=turn, member=member, key=key, length=length).signed(signer)
    share = integers.view(masks.WORD) + commitment.mask(one_time_key, second_server)
    statement = bytearray(commitment.model_dump_json().encode())
    return encode(
        {
            "commitment": torch.frombuffer(statement, dtype=torch.uint8),
            "share": torch.from_numpy(masks.signed(share)),
        }
    )


def read_share(payload: bytes) -> tuple[Commitment, Array]:
    """Split an untrusted payload into its commitment and its share, or raise ``RefusedError``."""
    tensors = decode(payload)
    dtypes = {key: tensor.dtype for key, tensor in tensors.items()}
    if dtypes != {"commitment": torch.uint8, "share": torch.int32}:
        raise RefusedError("it is not a hidden update")
    try:
        commitment = Commitment.model_validate_json(tensors["commitment"].numpy().tobytes())
    except ValidationError:
        raise RefusedError("its commitment is malformed") from None
    if tensors["share"].shape != (commitment.turn.size,):
        raise RefusedError("its share is not of the size that it has committed to")
    return commitment, tensors["share"].numpy().view(masks.WORD)
