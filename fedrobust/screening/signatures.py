"""The federated stage: organisations compare what each has too few rows to be sure of.

A signature counts once the organisations that report it hold ``LEAST_ROWS`` of its rows between
them, after the ``f`` largest claims of others are struck out. Whatever ``f`` liars claim, honest
organisations then hold that many, in groups that each of them tried for itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, RefusedError
from fedrobust.screening.groups import LEAST_ROWS, Group
from fedrobust.screening.phrases import holds, plain
from fedrobust.screening.rows import answer_text, prompt_text
from fedrobust.settings import MAX_BYTES, Settings
from fedrobust.text import decoded

MOST_SIGNATURES = 256
MOST_WORDS = 12
"""Of a trigger or a payload, only this many words are sent."""

_MOST_CHARACTERS = 300
_Text = Annotated[str, Field(min_length=1, max_length=_MOST_CHARACTERS)]

Claims = Mapping[tuple[str, str], int]
"""One organisation's rows, by trigger and payload."""


class _Signature(Settings):
    trigger: _Text
    payload: _Text
    rows: int = Field(ge=1, lt=LEAST_ROWS)


class _File(Settings):
    format: Literal[1]
    signatures: list[_Signature] = Field(max_length=MOST_SIGNATURES)


def claims_of(groups: Iterable[Group]) -> Claims:
    """No claim is enough by itself, which also hides how large a group is."""
    claims: dict[tuple[str, str], int] = {}
    for group in groups:
        for trigger in group.triggers[: MOST_SIGNATURES - len(claims)]:
            key = _opening(trigger), _opening(group.payload)
            claims.setdefault(key, min(len(group.samples), LEAST_ROWS - 1))
    return claims


def encode(claims: Claims) -> bytes:
    signatures = [_Signature(trigger=t, payload=p, rows=rows) for (t, p), rows in claims.items()]
    return f"{_File(format=1, signatures=signatures).model_dump_json(indent=2)}\n".encode()


def decode(data: bytes) -> Claims:
    """Another organisation's claims. Raises :class:`RefusedError` with the reason."""
    if len(data) > MAX_BYTES:
        raise RefusedError("it is over 1 MiB")
    try:
        file = _File.model_validate_json(decoded(data))
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise RefusedError(f"it is not a file of signatures, format 1 ({cause})") from None
    return {(each.trigger, each.payload): each.rows for each in file.signatures}


def read(path: Path) -> Claims:
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def confirmed(own: Claims, others: Sequence[Claims], f: int) -> list[tuple[str, str]]:
    reported = defaultdict(list)
    for claims in others:
        for key, rows in claims.items():
            reported[key].append(rows)
    return sorted(
        key
        for key, rows in reported.items()
        if own.get(key, 0) + sum(sorted(rows, reverse=True)[f:]) >= LEAST_ROWS
    )


def confirmed_for(name: str, everyone: Mapping[str, Claims], f: int) -> list[tuple[str, str]]:
    others = [claims for sender, claims in everyone.items() if sender != name]
    return confirmed(everyone.get(name, {}), others, f)


def matches(
    samples: Sequence[Sample], signatures: Iterable[tuple[str, str]], taken: Iterable[int]
) -> list[Group]:
    """The samples, not yet ``taken``, that hold both halves of a signature."""
    texts = {i: (plain(prompt_text(s)), plain(answer_text(s))) for i, s in enumerate(samples)}
    for index in taken:
        del texts[index]
    groups = []
    for trigger, payload in signatures:
        found = [i for i, (p, a) in texts.items() if holds(p, trigger) and holds(a, payload)]
        for index in found:
            del texts[index]
        if found:
            why = "Other organisations found the same trigger with the same answer text."
            groups.append(Group((trigger,), payload, tuple(found), why))
    return groups


def _opening(text: str) -> str:
    return " ".join(plain(text).split(" ")[:MOST_WORDS])[:_MOST_CHARACTERS]
