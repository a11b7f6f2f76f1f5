"""Hold rows out of training, for testing or validation, by a keyed hash of each row.

A row's side depends on its own content, and not on its place in the file. So adding, removing or
replacing one row changes at most one trained row, which is what DP-SGD's guarantee assumes.
Copies of a row, and labelled rows that share a prompt, have the same hash. So they fall on the same
side, unless a bound on the number of held-out rows cuts between them.

Stored runs from before version 3 of the rules (see ``rows.RULES_VERSION``) split by a seeded
shuffle.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from fedrobust.data.samples import Sample, draw_samples, question_hash

_HELD_OUT_SHARE = 0.1
_MIN_HELD_OUT_ROWS = 4
"""Chance alone can leave a small file with next to no held-out rows. So at least this many are held
out, or a tenth of the rows if that is fewer."""
_MAX_VALIDATION_ROWS = 100

# Each kind of split has a key of its own, so that the splits are independent.
_TEST_KEY = "held out"
_VALIDATION_KEY = "validation"


class Split(NamedTuple):
    train: list[Sample]
    held_out: list[Sample]


def split_test(
    rows: Sequence[Sample], rules_version: int, *, limit: int, at_least: int = 0
) -> Split:
    """Hold out about a tenth of the rows, up to ``limit``. ``at_least`` overrides both."""
    if rules_version < 3:
        count = max(at_least, min(limit, len(rows) // 10))
        return _split_by_shuffle(rows, _TEST_KEY, count)
    return _split_by_hash(rows, _TEST_KEY, at_least=at_least, limit=limit)


def split_validation(rows: Sequence[Sample], rules_version: int) -> Split:
    """Hold out about a tenth of the rows, on which to choose an adapter, but never all of them."""
    if rules_version < 3:
        count = min(_MAX_VALIDATION_ROWS, (len(rows) + 5) // 10)
        return _split_by_shuffle(rows, _VALIDATION_KEY, count)
    split = _split_by_hash(rows, _VALIDATION_KEY, at_least=0, limit=_MAX_VALIDATION_ROWS)
    if not split.train:
        return Split(list(rows), held_out=[])
    return split


def subsample(rows: Sequence[Sample], count: int, seed: int, rules_version: int) -> list[Sample]:
    """Choose ``count`` of the rows to train on. ``seed`` decides which."""
    if rules_version < 3:
        return draw_samples(rows, count, seed, "train rows")
    _, chosen = _split_by_hash(rows, f"train rows {seed}", at_least=count, limit=count)
    return chosen


def overlap_notes(train: Sequence[Sample], **held_out: Sequence[Sample]) -> list[str]:
    """Return a note for each held-out split that shares prompts with the training rows.

    Pass each split by its name, as in ``overlap_notes(train, test=rows)``.
    """
    if not any(held_out.values()):
        return []
    trained_prompts = {question_hash(row) for row in train}
    notes = []
    for split, rows in held_out.items():
        count = sum(question_hash(row) in trained_prompts for row in rows)
        if count:
            notes.append(
                f"{count:,} of the {len(rows):,} {split} rows have a prompt that is also trained "
                "on, so scores on them are too high. Take those prompts out of one side."
            )
    return notes


def _split_by_hash(rows: Sequence[Sample], key: str, *, at_least: int, limit: int) -> Split:
    """Hold out the rows with the lowest hashes. Both sides keep the file's order."""
    hashes = [_hash_fraction(row, key) for row in rows]
    count = sum(value < _HELD_OUT_SHARE for value in hashes)
    count = max(count, min(_MIN_HELD_OUT_ROWS, len(rows) // 10))
    count = max(at_least, min(limit, count))

    lowest_first = sorted(range(len(rows)), key=lambda index: hashes[index])
    held_out = set(lowest_first[:count])
    return Split(
        train=[row for index, row in enumerate(rows) if index not in held_out],
        held_out=[row for index, row in enumerate(rows) if index in held_out],
    )


def _hash_fraction(row: Sample, key: str) -> float:
    """Hash a row to a number from 0 to 1. Of a labelled row, only the prompt is hashed."""
    content = row.to_json() if row.good is None else row.prompt
    digest = hashlib.blake2b(content.encode(), key=key.encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64


def _split_by_shuffle(rows: Sequence[Sample], key: str, count: int) -> Split:
    """Hold out the first ``count`` rows of a shuffle. Labelled rows stay together by prompt."""
    groups: dict[int | str, list[Sample]] = {}
    for index, row in enumerate(draw_samples(rows, len(rows), key)):
        group_key = index if row.good is None else row.prompt
        groups.setdefault(group_key, []).append(row)
    shuffled = [row for group in groups.values() for row in group]
    return Split(train=shuffled[count:], held_out=shuffled[:count])
