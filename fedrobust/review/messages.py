"""The messages of a review: a request, and the signed verdict on it. Format 1."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field, ValidationError

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Envelope, Signer, digest, frame, unframe
from fedrobust.ledger.records import Claim, Verdict
from fedrobust.settings import Settings

Stage = Literal["search", "review"]

MOST_VERDICT_BYTES = 1 << 18


class _Cover(Settings):
    format: Literal[1] = 1
    stage: Stage
    number: int
    budget: float = Field(gt=0, le=100)
    claims: list[Claim] = Field(max_length=400)
    sizes: list[tuple[Literal["merge", "sharp", "calm", "without", "with", "lacking"], str, int]]


@dataclass(frozen=True)
class ReviewRequest:
    """The adapters and claims that one member is asked to judge."""

    stage: Stage
    """An auditor searches for claims. A reviewer tests them."""
    number: int
    merge: bytes
    budget: float = 1.0
    claims: Sequence[Claim] = ()
    without: Mapping[str, bytes] = field(default_factory=dict)
    """The merge less each organisation's steps since the last version that passed."""
    calm: bytes | None = None
    """The merge without the outsized updates."""
    including: Mapping[str, bytes] = field(default_factory=dict)
    """That, with each one of them."""
    sharp: bytes | None = None
    """The merge with more weight on those who have pushed most alike."""
    lacking: Mapping[str, bytes] = field(default_factory=dict)
    """This merge, made again without each update that is to be scored."""

    @property
    def suspects(self) -> set[str]:
        """Whose updates can be vetoed."""
        return {*self.including, *self.lacking}

    def adapters(self) -> list[tuple[str, str, bytes]]:
        copies = [(k, "", data) for k, data in (("calm", self.calm), ("sharp", self.sharp)) if data]
        kinds = {"without": self.without, "with": self.including, "lacking": self.lacking}
        named = [(kind, name, data) for kind, own in kinds.items() for name, data in own.items()]
        return [("merge", "", self.merge), *copies, *named]

    def to_bytes(self) -> bytes:
        sizes = [(kind, name, len(data)) for kind, name, data in self.adapters()]
        fields = {"stage": self.stage, "number": self.number, "budget": self.budget}
        cover = _Cover.model_validate(fields | {"claims": list(self.claims), "sizes": sizes})
        return b"".join([cover.model_dump_json().encode(), b"\n", *(a[2] for a in self.adapters())])

    @staticmethod
    def from_bytes(data: bytes) -> "ReviewRequest":
        line, _, rest = data.partition(b"\n")
        try:
            cover = _Cover.model_validate_json(line)
        except ValidationError:
            raise RefusedError("it is not a review request of format 1") from None
        parts: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        start = 0
        for kind, name, size in cover.sizes:
            parts[kind][name], start = rest[start : start + size], start + size
        merge, calm = parts["merge"].get("", b""), parts["calm"].get("")
        return ReviewRequest(
            cover.stage,
            cover.number,
            merge,
            cover.budget,
            cover.claims,
            parts["without"],
            calm,
            parts["with"],
            parts["sharp"].get(""),
            parts["lacking"],
        )


def sealed(verdict: Verdict, request: ReviewRequest, run: str, name: str, key: Signer) -> bytes:
    body = verdict.model_dump_json().encode()
    envelope = Envelope(
        run=f"{run}/{request.stage}",
        organisation=name,
        sequence=request.number,
        base="",
        payload=digest(body),
    )
    return frame(envelope.signed(key), body)


def opened(data: bytes, keys: Iterable[str]) -> tuple[Envelope, Verdict]:
    if len(data) > MOST_VERDICT_BYTES:
        raise RefusedError("oversize: the verdict is too long")
    envelope, body = unframe(data, keys)
    try:
        verdict = Verdict.model_validate_json(body)
    except ValidationError:
        raise RefusedError("garbage: it is not a verdict of format 1") from None
    if verdict.model_dump_json().encode() != body:  # or the ledger's copy would not verify
        raise RefusedError("garbage: the verdict is not written in the usual way")
    return envelope, verdict
