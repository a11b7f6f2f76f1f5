"""``SecondServer``: works out masks for the coordinator, and refuses what would expose a member.

For each round it gives one set of sketches, and one sum. It stores each request before it answers,
so a restart of either server gets the same answers again, and never any others.

It sees no update, no sketch of one and no model, and it runs no rule. Running the rule too would
protect nobody, since the coordinator could lie about its own part of the sketches. It judges only
the weights, against what members have signed.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import Field
from scipy.special import ndtri

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.errors import RefusedError, quote
from fedrobust.hiding import masks
from fedrobust.hiding.shares import Commitment, Turn
from fedrobust.hiding.sketches import Sketcher
from fedrobust.identity import documents
from fedrobust.identity.roster import Document
from fedrobust.identity.signing import digest

MIN_MEMBERS = 3
MAX_MEMBERS = 1000
"""With more, whole numbers that add up to ``TOTAL_WEIGHT`` would be too coarse for weights."""
TOTAL_WEIGHT = 1 << 13
"""About what the weights of a sum add up to. Times ``INTEGER_LENGTH``, it still fits in a word."""
MAX_WEIGHT_RATIO = 2
"""A member helps to hide the others if its weight is at least the largest, divided by this."""

SUM = "sum"
"""The key of the one array in the answer to a ``SumRequest``."""


def crowd_size(n: int) -> int:
    """How many of ``n`` members must weigh about the same in a sum.

    Up to ``f`` of them may show their updates to the coordinator. That must leave two that do not.
    """
    f = (n - 1) // 3
    return max(MIN_MEMBERS, f + 2)


class SketchRequest(Document):
    """Asks for a sketch of each member's mask. The answer has an array for each, by name."""

    kind: Literal["sketch"] = "sketch"
    turn: Turn
    seed: int = Field(ge=0, lt=1 << 63)
    commitments: list[Commitment] = Field(max_length=MAX_MEMBERS)


class SumRequest(Document):
    """Asks for a weighted sum of the masks that have been sketched."""

    kind: Literal["sum"] = "sum"
    turn: Turn
    weights: dict[str, int]


Request = SketchRequest | SumRequest


class SecondServer:
    """Keeps its record of requests in ``folder``. It opens no socket and reads no clock."""

    def __init__(self, key: masks.PrivateKey, folder: Path) -> None:
        self._key = key
        self._folder = folder

    def answer(self, request: Request, keys: Mapping[str, list[str]]) -> bytes:
        """Return arrays as safetensors, or raise ``RefusedError``. ``keys`` are the roster's."""
        if isinstance(request, SketchRequest):
            return safetensors.numpy.save(self._sketches(request, keys))
        return safetensors.numpy.save({SUM: self._sum(request, len(keys))})

    def mask_of(self, commitment: Commitment) -> Array:
        return commitment.mask(self._key, commitment.key)

    def _sketches(self, request: SketchRequest, keys: Mapping[str, list[str]]) -> dict[str, Array]:
        """Sketch the masks in the round's first request. So nobody joins once the seed is out."""
        path = self._record(request.turn, "sketch")
        if path.exists():
            first = documents.read(SketchRequest, path, "a record of a request")
            if (first.turn, first.seed) != (request.turn, request.seed):
                raise RefusedError("this round has been sketched already, in another way")
            request = first
        else:
            _require_genuine(request, keys)
            documents.write(path, request)
        sketcher = Sketcher(request.seed, request.turn.size)
        return {
            commitment.member: sketcher.sketch(self.mask_of(commitment))
            for commitment in request.commitments
        }

    def _sum(self, request: SumRequest, member_count: int) -> Array:
        sketch_path = self._record(request.turn, "sketch")
        if not sketch_path.exists():
            raise RefusedError("this round has not been sketched")
        sketched = documents.read(SketchRequest, sketch_path, "a record of a request")
        if request.turn != sketched.turn:
            raise RefusedError("this round was sketched for another adapter")
        commitments = {commitment.member: commitment for commitment in sketched.commitments}

        path = self._record(request.turn, "sum")
        if not path.exists():
            _require_crowd(request.weights, commitments, crowd_size(member_count))
            documents.write(path, request)
        elif documents.read(SumRequest, path, "a record of a request") != request:
            raise RefusedError("a sum with other weights has been opened in this round")

        total = self._noise(request)
        for member, weight in request.weights.items():
            masks.add_multiple(total, weight, self.mask_of(commitments[member]))
        return total

    def _noise(self, request: SumRequest) -> Array:
        """Gaussian noise, as large as one unit of rounding in the heaviest update.

        Without it, weights such as 1001, 1000 and 1000 would give the first update away, as the
        sum's remainder modulo 1000. The noise is the same whenever the request is repeated.
        """
        own_public_key = masks.public_half(self._key)  # agreeing with itself gives it a secret seed
        purpose = f"noise {request.turn.model_dump_json()}"
        words = masks.agreed_words(self._key, own_public_key, purpose, request.turn.size)
        deviation = max(abs(weight) for weight in request.weights.values())
        noise = deviation * ndtri((words + 0.5) / 2**32)
        return np.rint(noise).astype("<i4").view(masks.WORD)

    def _record(self, turn: Turn, kind: str) -> Path:
        run = digest(turn.run.encode())[:32]  # the coordinator chose the run's id
        return self._folder / run / f"{turn.round}-{kind}.json"


def _require_genuine(request: SketchRequest, keys: Mapping[str, list[str]]) -> None:
    """Refuse a crowd that is too small, is made up, or has trained from different adapters."""
    members = {commitment.member for commitment in request.commitments}
    if len(members) < max(len(request.commitments), crowd_size(len(keys))):
        raise RefusedError(f"it needs {crowd_size(len(keys))} or more members, each named once")
    for commitment in request.commitments:
        name = quote(commitment.member)
        if commitment.turn != request.turn:
            raise RefusedError(f"the update of {name} is for another round or adapter")
        if not commitment.is_signed_by(keys.get(commitment.member, [])):
            raise RefusedError(f"{name} is not in the roster, or did not sign its commitment")


def _require_crowd(
    weights: Mapping[str, int], commitments: Mapping[str, Commitment], needed: int
) -> None:
    """Refuse weights under which a few updates would stand out. An empty update hides nobody."""
    if not weights.keys() <= commitments.keys():
        raise RefusedError("it weighs a member that was not sketched")
    largest = max(map(abs, weights.values()), default=0)
    if not 0 < largest <= TOTAL_WEIGHT:
        raise RefusedError(f"the largest weight must be from 1 to {TOTAL_WEIGHT}")
    crowd = [
        member
        for member, weight in weights.items()
        if commitments[member].length > 0 and MAX_WEIGHT_RATIO * abs(weight) >= largest
    ]
    if len(crowd) < needed:
        raise RefusedError(
            f"only {len(crowd)} member(s) would weigh much in the sum, and {needed} must"
        )
