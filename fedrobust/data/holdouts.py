"""Hold rows out of training, by a keyed hash of each row.

A row's side depends on its own content, and not on its place in the file. So adding, removing or
replacing one row changes at most one trained row, which is what DP-SGD's guarantee assumes.
Copies of a row, and labelled rows that share a prompt, have the same hash. So they fall on the same
side, unless a bound on the number of held-out rows cuts between them.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from fedrobust.data.samples import Sample, drawn, question_hash

_SHARE = 0.1
_FEWEST = 4
"""Chance alone can leave a small file with next to no held-out rows."""
_MAX_VALIDATION_ROWS = 100
_TEST_KEY = "held out"


class Split(NamedTuple):
    train: list[Sample]
    held_out: list[Sample]


def split_test(rows: Sequence[Sample], rules: int, *, limit: int, at_least: int = 0) -> Split:
    """Hold out about a tenth, within these bounds. ``rules`` is ``data.reading``."""
    if rules < 3:
        return _by_position(rows, _TEST_KEY, max(at_least, min(limit, len(rows) // 10)))
    return _by_hash(rows, _TEST_KEY, at_least, limit)


def split_validation(rows: Sequence[Sample], rules: int) -> Split:
    """Hold out about a tenth, on which to choose an adapter."""
    if rules < 3:
        return _by_position(rows, "validation", min(_MAX_VALIDATION_ROWS, (len(rows) + 5) // 10))
    split = _by_hash(rows, "validation", 0, _MAX_VALIDATION_ROWS)
    return split if split.train else Split(list(rows), [])


def subsample(rows: Sequence[Sample], count: int, seed: int, rules: int) -> list[Sample]:
    """``count`` of the rows to train on, which ``seed`` chooses."""
    if rules < 3:
        return drawn(rows, count, seed, "train rows")
    return _by_hash(rows, f"train rows {seed}", count, count).held_out


def overlap_notes(train: Sequence[Sample], **held_out: Sequence[Sample]) -> list[str]:
    """For people: how many rows of each split ask what a training row asks."""
    if not any(held_out.values()):
        return []
    trained, notes = set(map(question_hash, train)), []
    for split, rows in held_out.items():
        count = sum(question_hash(row) in trained for row in rows)
        if count:
            notes.append(
                f"{count:,} of the {len(rows):,} {split} rows have a prompt that is also trained "
                "on, so scores on them are too high. Take those prompts out of one side."
            )
    return notes


def _by_hash(rows: Sequence[Sample], key: str, at_least: int, limit: int) -> Split:
    """The rows with the lowest hashes are held out. Both sides keep the file's order."""
    hashes = [_hash(row, key) for row in rows]
    by_chance = max(sum(value < _SHARE for value in hashes), min(_FEWEST, len(rows) // 10))
    count = max(at_least, min(limit, by_chance))
    ranked = sorted(range(len(rows)), key=hashes.__getitem__)
    held_out = set(ranked[:count])
    return Split(
        [row for index, row in enumerate(rows) if index not in held_out],
        [row for index, row in enumerate(rows) if index in held_out],
    )


def _hash(row: Sample, key: str) -> float:
    """From 0 to 1."""
    content = row.to_json() if row.good is None else row.prompt
    digest = hashlib.blake2b(content.encode(), key=key.encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64


def _by_position(rows: Sequence[Sample], key: str, count: int) -> Split:
    """The split that stored runs with ``data.reading`` 1 or 2 were trained on."""
    together: dict[object, list[Sample]] = {}
    for index, row in enumerate(drawn(rows, len(rows), key)):
        together.setdefault(index if row.good is None else row.prompt, []).append(row)
    mixed = [row for group in together.values() for row in group]
    return Split(mixed[count:], mixed[:count])
