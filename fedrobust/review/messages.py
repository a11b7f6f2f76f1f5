"""The two messages of a review: a request to one member, and that member's signed verdict.

On the wire, a request is a line of JSON and then its adapters, one after another. The line gives
each adapter's kind and size. A request is never stored. A verdict goes into the ledger with its
signature, so that anyone can check it later.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import Field, ValidationError

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Envelope, Signer, digest, frame, unframe
from fedrobust.ledger.records import Claim, Verdict
from fedrobust.settings import Settings

Stage = Literal["search", "review"]
"""In ``search``, auditors look for backdoors. In ``review``, reviewers test what was found."""

MAX_VERDICT_BYTES = 1 << 18

_AdapterKind = Literal[
    "merge",
    "amplified",
    "without_outsized",
    "without_contribution",
    "with_one_outsized",
    "leave_one_out",
]
"""What an adapter in a request is. Each kind is a field of ``ReviewRequest``."""
_NO_MEMBER = ""
"""Stands for the member's name, in a field that holds only one adapter."""


class _Header(Settings):
    """The first line of an encoded request."""

    format: Literal[2] = 2
    stage: Stage
    number: int
    budget: float = Field(gt=0, le=100)
    claims: list[Claim] = Field(max_length=400)
    sizes: list[tuple[_AdapterKind, str, int]]
    """Each adapter's kind, member and number of bytes, in the order in which they follow."""


class _LabelledAdapter(NamedTuple):
    kind: _AdapterKind
    member: str
    data: bytes


@dataclass(frozen=True)
class ReviewRequest:
    """The adapters and claims that one member is asked to judge.

    Every adapter is encoded, and every mapping is by member's name. An *outsized* update is far
    longer than the usual one, and the rule has still given it weight.
    """

    stage: Stage
    number: int
    """The merge's number, under which the verdict is signed."""
    merge: bytes
    budget: float = 1.0
    """Scales how many triggers an auditor tries."""
    claims: Sequence[Claim] = ()
    """The backdoors to try to reproduce."""
    without_contribution: Mapping[str, bytes] = field(default_factory=dict)
    """The merge, less one member's steps since the last version that passed. These show who is to
    blame for a backdoor."""
    amplified: bytes | None = None
    """The merge with more weight on the members who have pushed most alike. A diluted backdoor is
    easier to find in it."""
    without_outsized: bytes | None = None
    """The merge, made again with none of the outsized updates."""
    with_one_outsized: Mapping[str, bytes] = field(default_factory=dict)
    """The merge, made again with only one of the outsized updates."""
    leave_one_out: Mapping[str, bytes] = field(default_factory=dict)
    """This round's merge, made again without one update. A reviewer *scores* that update by
    comparing the two merges. Unlike ``without_contribution``, this leaves earlier rounds alone."""

    @property
    def suspects(self) -> set[str]:
        """The members whose updates this review can veto."""
        return {*self.with_one_outsized, *self.leave_one_out}

    def to_bytes(self) -> bytes:
        adapters = self._labelled_adapters()
        header = _Header(
            stage=self.stage,
            number=self.number,
            budget=self.budget,
            claims=list(self.claims),
            sizes=[(adapter.kind, adapter.member, len(adapter.data)) for adapter in adapters],
        )
        bodies = [adapter.data for adapter in adapters]
        return b"".join([header.model_dump_json().encode(), b"\n", *bodies])

    @staticmethod
    def from_bytes(data: bytes) -> "ReviewRequest":
        """Decode a request, or raise ``RefusedError``. The adapters in it are not checked here."""
        first_line, _, body = data.partition(b"\n")
        try:
            header = _Header.model_validate_json(first_line)
        except ValidationError:
            raise RefusedError("it is not a review request of format 2") from None

        adapters: defaultdict[_AdapterKind, dict[str, bytes]] = defaultdict(dict)
        offset = 0
        for kind, member, size in header.sizes:
            adapters[kind][member] = body[offset : offset + size]
            offset += size

        return ReviewRequest(
            stage=header.stage,
            number=header.number,
            merge=adapters["merge"].get(_NO_MEMBER, b""),
            budget=header.budget,
            claims=header.claims,
            without_contribution=adapters["without_contribution"],
            amplified=adapters["amplified"].get(_NO_MEMBER),
            without_outsized=adapters["without_outsized"].get(_NO_MEMBER),
            with_one_outsized=adapters["with_one_outsized"],
            leave_one_out=adapters["leave_one_out"],
        )

    def _labelled_adapters(self) -> list[_LabelledAdapter]:
        adapters = [_LabelledAdapter("merge", _NO_MEMBER, self.merge)]
        if self.without_outsized:
            adapters.append(_LabelledAdapter("without_outsized", _NO_MEMBER, self.without_outsized))
        if self.amplified:
            adapters.append(_LabelledAdapter("amplified", _NO_MEMBER, self.amplified))
        for member, data in self.without_contribution.items():
            adapters.append(_LabelledAdapter("without_contribution", member, data))
        for member, data in self.with_one_outsized.items():
            adapters.append(_LabelledAdapter("with_one_outsized", member, data))
        for member, data in self.leave_one_out.items():
            adapters.append(_LabelledAdapter("leave_one_out", member, data))
        return adapters


def sign_verdict(
    verdict: Verdict, request: ReviewRequest, run: str, name: str, key: Signer
) -> bytes:
    """Encode and sign ``verdict``, as the answer of the member ``name`` to ``request``."""
    body = verdict.model_dump_json().encode()
    envelope = Envelope(
        run=f"{run}/{request.stage}",
        organisation=name,
        sequence=request.number,
        base="",
        payload=digest(body),
    )
    return frame(envelope.signed(key), body)


def open_verdict(data: bytes, keys: Iterable[str]) -> tuple[Envelope, Verdict]:
    """Decode a verdict that one of the public ``keys`` has signed, or raise ``RefusedError``."""
    if len(data) > MAX_VERDICT_BYTES:
        raise RefusedError("oversize: the verdict is too long")
    envelope, body = unframe(data, keys)
    try:
        verdict = Verdict.model_validate_json(body)
    except ValidationError:
        raise RefusedError("garbage: it is not a verdict of format 1") from None
    # The ledger stores the parsed verdict. Its signature verifies only if it encodes to ``body``.
    if verdict.model_dump_json().encode() != body:
        raise RefusedError("garbage: the verdict is not written in the usual way")
    return envelope, verdict
