"""Tell from a file's name which split it holds, and pick one split of a folder."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fedrobust.data.rows import RULES
from fedrobust.errors import InputError

SPLITS = {
    "train": {"train", "training", "trainset"},
    "validation": {"validation", "valid", "val", "dev", "eval", "devset"},
    "test": {"test", "testing", "testset", "holdout", "heldout"},
    "unanswered": {"unanswered"},
}
_FILLER = {"", "of", "data", "set", "split", "rows", "part", "shard"}
_FILLER |= {"csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "xlsx", "txt", "gz"}
_SPLIT_OF = {word: split for split, words in SPLITS.items() for word in words}


def splits_named(name: str, rules: int = RULES) -> list[str]:
    """In the order that ``name`` has them."""
    words = _words(name if rules > 2 else name.casefold())
    return list(dict.fromkeys(_SPLIT_OF[word] for word in words if word in _SPLIT_OF))


def named_as_splits(names: Sequence[str]) -> set[str]:
    """Those of a folder's ``names`` whose word for a split means one, unlike ``blood-test``.

    It does in a name with no other words, and in one that differs from another by that word alone,
    as ``bank_test`` does from ``bank_train`` or ``bank``. Beside training rows, it also does as
    the first word, unless a surer name has that split.
    """
    splits_by_topic = defaultdict[tuple[str, ...], set[str]](set)
    for name in names:
        splits_by_topic[_topic(name)].update(splits_named(name) or ["train"])
    sure = {name for name in names if not _topic(name) or len(splits_by_topic[_topic(name)]) > 1}
    sure |= {name for name in names if "train" in splits_named(name)}
    taken = {split for name in sure for split in splits_named(name)}
    if "train" not in taken:
        return sure
    for name in set(names) - sure:
        if _SPLIT_OF.get(_telling_words(name)[0]) not in (None, *taken):
            sure.add(name)
    return sure


def files_of(
    split: str, folder: Path, files: Sequence[Path], notes: list[str], rules: int
) -> list[Path]:
    """Those of ``files`` that hold ``split``, if the folder has several splits.

    The last split that a path names counts, and one that names none holds training rows.
    """
    paths = {file: file.relative_to(folder) for file in files}
    names = sorted({part for path in paths.values() for part in path.parts})
    telling = named_as_splits(names)
    names_training = any("train" in splits_named(name, rules) for name in names)
    if rules < 3:
        telling = set(names) if names_training else set(filter(_is_bare, names))
    held: dict[str, list[Path]] = {}
    for file, path in paths.items():
        parts = [part for part in path.parts if part in telling]
        named = [split for part in parts for split in splits_named(part, rules)]
        if names_training and not named and splits_named(str(path), rules):
            notes.append(
                f"{file}: passed over, as it may hold held-out rows. To read it, rename it."
            )
        else:
            held.setdefault(named[-1] if named else "train", []).append(file)
    if len(held) < 2:
        return [file for group in held.values() for file in group]
    if split not in held:
        raise InputError(
            f"{folder} holds {' and '.join(held)} splits, and no {split} split. Name the file to "
            f"read, such as {files[0]}."
        )
    for other, (first, *more) in held.items():
        if other != split:
            listed = f"{first} and {len(more):,} more" if more else str(first)
            notes.append(f"{listed}: passed over, as the {other} split. The {split} split is read.")
    return held[split]


def _words(name: str) -> list[str]:
    return [word.casefold() for word in re.split(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", name)]


def _is_bare(name: str) -> bool:
    """What stored runs with ``data.reading`` 2 took for a split, where no file was training's."""
    return set(_words(name.casefold().partition(".")[0])) <= {*_SPLIT_OF, "", "of"}


def _telling_words(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _FILLER]


def _topic(name: str) -> tuple[str, ...]:
    """The words of ``name`` that say something other than its split."""
    return tuple(word for word in _telling_words(name) if word not in _SPLIT_OF)
