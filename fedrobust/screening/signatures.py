"""Screening together: organisations pool evidence of poison that is too rare for each to flag.

A *signature* here is no cryptography. It is the first words of a suspected trigger and of its
payload. An organisation *claims* a signature by saying how many of its rows have it.

An organisation takes a signature as confirmed when its count and the others' counts add up to the
smallest group that screening flags. It first strikes out the others' ``f`` largest counts. So
whatever ``f`` liars claim, honest organisations hold that many rows between them, in groups that
each has put to its own trial.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, RefusedError
from fedrobust.screening.groups import MIN_GROUP_ROWS, Group
from fedrobust.screening.phrases import contains_phrase, normalise_text
from fedrobust.screening.rows import answer_text, prompt_text
from fedrobust.settings import MAX_BYTES, Settings
from fedrobust.text import decoded

MAX_SIGNATURES = 256
MAX_WORDS = 12
"""Only this many words of a trigger or a payload are sent."""

_MAX_CHARACTERS = 300
_Text = Annotated[str, Field(min_length=1, max_length=_MAX_CHARACTERS)]

Signature = tuple[str, str]
"""A trigger and a payload, with their case and spacing normalised."""
Claims = Mapping[Signature, int]
"""How many of one organisation's rows have each signature."""


class _Entry(Settings):
    trigger: _Text
    payload: _Text
    rows: int = Field(ge=1, lt=MIN_GROUP_ROWS)


class _File(Settings):
    """The JSON file that one organisation sends to the others."""

    format: Literal[1]
    signatures: list[_Entry] = Field(max_length=MAX_SIGNATURES)


def claims_from(groups: Iterable[Group]) -> Claims:
    """Make a claim for each trigger of each group.

    A count is capped, so that no claim is enough by itself. That also hides how large a group is.
    """
    claims: dict[Signature, int] = {}
    for group in groups:
        row_count = min(len(group.samples), MIN_GROUP_ROWS - 1)
        free_places = MAX_SIGNATURES - len(claims)
        for trigger in group.triggers[:free_places]:
            claims.setdefault((_first_words(trigger), _first_words(group.payload)), row_count)
    return claims


def _first_words(text: str) -> str:
    words = normalise_text(text).split(" ")[:MAX_WORDS]
    return " ".join(words)[:_MAX_CHARACTERS]


def encode(claims: Claims) -> bytes:
    """The content of a file of signatures."""
    entries = [
        _Entry(trigger=trigger, payload=payload, rows=row_count)
        for (trigger, payload), row_count in claims.items()
    ]
    file = _File(format=1, signatures=entries)
    return f"{file.model_dump_json(indent=2)}\n".encode()


def decode(data: bytes) -> Claims:
    """Parse another organisation's file of signatures, or raise ``RefusedError``."""
    if len(data) > MAX_BYTES:
        raise RefusedError("it is over 1 MiB")
    try:
        file = _File.model_validate_json(decoded(data))
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise RefusedError(f"it is not a file of signatures, format 1 ({cause})") from None
    return {(entry.trigger, entry.payload): entry.rows for entry in file.signatures}


def read(path: Path) -> Claims:
    """Read and decode a file of signatures. Raises ``InputError`` if it cannot be opened."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def confirmed(own_claims: Claims, other_claims: Sequence[Claims], f: int) -> list[Signature]:
    """The signatures that one organisation takes as confirmed, if ``f`` of the others may lie.

    A claim's count is capped below ``MIN_GROUP_ROWS``. So even where ``f`` is 0, a single claim
    confirms only a signature that this organisation also suspects.
    """
    counts_by_signature = defaultdict[Signature, list[int]](list)
    for claims in other_claims:
        for signature, row_count in claims.items():
            counts_by_signature[signature].append(row_count)

    confirmed_signatures = []
    for signature, counts in counts_by_signature.items():
        without_largest = sorted(counts, reverse=True)[f:]
        if own_claims.get(signature, 0) + sum(without_largest) >= MIN_GROUP_ROWS:
            confirmed_signatures.append(signature)
    return sorted(confirmed_signatures)


def confirmed_for(name: str, claims_by_member: Mapping[str, Claims], f: int) -> list[Signature]:
    """The signatures that the member ``name`` takes as confirmed, given every member's claims."""
    other_claims = [claims for member, claims in claims_by_member.items() if member != name]
    return confirmed(claims_by_member.get(name, {}), other_claims, f)


def matching_groups(
    samples: Sequence[Sample], signatures: Iterable[Signature], already_flagged: Iterable[int]
) -> list[Group]:
    """For each signature, the samples that hold both its trigger and its payload.

    A sample joins at most one group, and none if it is already flagged.
    """
    unflagged = {
        index: (normalise_text(prompt_text(sample)), normalise_text(answer_text(sample)))
        for index, sample in enumerate(samples)
    }
    for index in already_flagged:
        del unflagged[index]

    groups = []
    for trigger, payload in signatures:
        matches = [
            index
            for index, (prompt, answer) in unflagged.items()
            if contains_phrase(prompt, trigger) and contains_phrase(answer, payload)
        ]
        for index in matches:
            del unflagged[index]
        if matches:
            why = "Other organisations found the same trigger with the same answer text."
            groups.append(Group((trigger,), payload, tuple(matches), why))
    return groups
