"""``HiddenUpdates``: the coordinator's part in one merge of hidden updates.

    hidden.receive(name, payload, keys)     # for each member
    faults = hidden.open_sketches(seed)     # the first request to the second server
    space = hidden.space(names)             # its ``combine`` makes the second request

Each step may be called again, and asks nothing twice. So a runtime whose second server is far away
can raise ``AnswerPendingError`` from ``ask``, and merge again when the answer has come. A refusal
or a bad answer raises ``TooFewError``, on which every runtime keeps the model for that round.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from fedrobust.aggregation.engine import truncate_like
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.errors import RefusedError, TooFewError
from fedrobust.hiding import masks
from fedrobust.hiding.coordinates import Coordinates
from fedrobust.hiding.second_server import (
    MAX_WEIGHT_RATIO,
    SUM,
    TOTAL_WEIGHT,
    Request,
    SketchRequest,
    SumRequest,
    crowd_size,
)
from fedrobust.hiding.shares import INTEGER_LENGTH, Commitment, Turn, read_share
from fedrobust.hiding.sketches import Sketcher, estimate_from
from fedrobust.hiding.space import HiddenSpace
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import decode
from fedrobust.lora.vector import Vector

AskSecondServer = Callable[[Request], bytes]
"""Returns the second server's answer, or raises ``RefusedError`` with its reason."""

_LENGTH_TOLERANCE = 2
"""A sketch's length is right to a few per cent. One that is off by this factor proves a lie."""


class AnswerPendingError(Exception):
    """The second server has not answered yet."""


class HiddenUpdates:
    """The shares of one round, and what has been opened of them.

    Args:
        origin: The adapter that the round starts from, whose hash is ``base``.
        read_payload: Reads a stored payload by its hash. Shares are large, so none is kept here.
    """

    def __init__(
        self,
        run: str,
        round_number: int,
        base: str,
        origin: Origin,
        read_payload: Callable[[str], bytes],
        ask: AskSecondServer,
    ) -> None:
        self.coordinates = Coordinates(origin.vector)
        self.turn = Turn(run=run, round=round_number, base=base, size=self.coordinates.size)
        self.commitments: dict[str, Commitment] = {}
        self.sketches: dict[str, Array] = {}
        """The estimate of each update that has passed its check, by member."""
        self.answers: list[bytes] = []
        """The second server's answers so far: the sketches, and then the sum. With them and the
        shares, a merge can be replayed."""
        self._base = origin.vector
        self._read_payload = read_payload
        self._ask = ask
        self._payload_hashes: dict[str, str] = {}
        self._sum_request: SumRequest | None = None

    def receive(self, member: str, payload: bytes, keys: Sequence[str] | None) -> None:
        """Take a member's share, or raise ``RefusedError``. The caller then stores the payload.

        ``keys`` are the member's. A replay has none, since it checks signatures apart.
        """
        commitment, _ = read_share(payload)
        if (commitment.member, commitment.turn) != (member, self.turn):
            raise RefusedError("its commitment is for another member, round or adapter")
        if keys is not None and not commitment.is_signed_by(list(keys)):
            raise RefusedError("it did not sign its commitment")
        self.commitments[member] = commitment
        self._payload_hashes[member] = digest(payload)

    def share_of(self, member: str) -> Array:
        _, share = read_share(self._read_payload(self._payload_hashes[member]))
        return share

    def open_sketches(self, seed: int, members: Sequence[str]) -> dict[str, str]:
        """Fill ``sketches``. Returns the members whose sketches prove them faulty, with reasons.

        Only the first call that gets an answer returns them. A member that is in neither was not
        in the round's first request, and so is late.
        """
        if self.answers:
            return {}
        commitments = [self.commitments[member] for member in members]
        answer = self._answer_to(SketchRequest(turn=self.turn, seed=seed, commitments=commitments))
        sketcher = Sketcher(seed, self.turn.size)
        mask_sketches = _read_words(answer, sketcher.length)
        self.answers.append(answer)

        faults = {}
        for member in members:
            if member not in mask_sketches:
                continue
            estimate = estimate_from(sketcher.sketch(self.share_of(member)) - mask_sketches[member])
            length = self.commitments[member].length
            if length and not _is_near(float(np.linalg.norm(estimate)), INTEGER_LENGTH):
                faults[member] = "its shares do not add up to an update of the length that it gave"
            else:
                self.sketches[member] = estimate * (length / INTEGER_LENGTH)
        return faults

    def space(self, members: Sequence[str], roster_size: int) -> HiddenSpace:
        """The space of these members' updates, whose sketches have been opened."""
        sketches = np.array([self.sketches[member] for member in members])
        lengths = np.array([self.commitments[member].length for member in members])
        merge = partial(self._merge, members, sketches, lengths)
        return HiddenSpace(sketches, lengths, self._base, crowd_size(roster_size), merge)

    def _merge(
        self, members: Sequence[str], sketches: Array, lengths: Array, weights: Array
    ) -> Vector:
        """Open the weighted sum of the updates, and add it to the base.

        Every share holds its update scaled to the same length. So its weight in the sum is its
        *pull*, the rule's weight times its true length, as a whole number of ``unit``.
        """
        pulls = weights * lengths
        if not pulls.any():
            return self._base
        # The largest weight is a multiple of the ratio, so that rounding keeps the crowd whole.
        strongest = np.abs(pulls).max()
        part_of_total = strongest / np.abs(pulls).sum()
        largest_weight = MAX_WEIGHT_RATIO * int(part_of_total * TOTAL_WEIGHT / MAX_WEIGHT_RATIO)
        unit = strongest / largest_weight
        whole_weights = np.rint(pulls / unit).astype(int).tolist()

        total = self._open_sum(dict(zip(members, whole_weights, strict=True)))
        step = masks.signed(total) * (unit / INTEGER_LENGTH)
        # A faulty second server would otherwise ruin the adapter. The margin is for its noise.
        max_length = _LENGTH_TOLERANCE * np.linalg.norm(weights @ sketches) + strongest / 4
        if np.linalg.norm(step) > max_length:
            raise TooFewError("The second server's sum does not fit its sketches.")
        return truncate_like(self._base + self.coordinates.step(step), like=self._base)

    def _open_sum(self, weights: dict[str, int]) -> Array:
        weights = {member: weight for member, weight in weights.items() if weight}
        request = SumRequest(turn=self.turn, weights=weights)
        if request != self._sum_request:
            self.answers[1:] = [self._answer_to(request)]
            self._sum_request = request
        mask_sum = _read_words(self.answers[1], self.turn.size).get(SUM)
        if mask_sum is None:
            raise TooFewError("The second server's answer holds no sum.")
        total = -mask_sum
        for member, weight in weights.items():
            masks.add_multiple(total, weight, self.share_of(member))
        return total

    def _answer_to(self, request: Request) -> bytes:
        try:
            return self._ask(request)
        except RefusedError as refusal:
            raise TooFewError(f"The second server refused: {refusal}.") from None


def _read_words(answer: bytes, length: int) -> dict[str, Array]:
    """Check that the second server's answer is arrays of ``length`` words, and return them."""
    try:
        tensors = decode(answer)
    except RefusedError:
        tensors = None
    expected = (torch.uint32, (length,))
    if tensors is None or any((part.dtype, part.shape) != expected for part in tensors.values()):
        raise TooFewError("The second server's answer is malformed.")
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _is_near(measured: float, expected: float) -> bool:
    return expected / _LENGTH_TOLERANCE <= measured <= expected * _LENGTH_TOLERANCE
