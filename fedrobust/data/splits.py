"""Tell from a file's name which split it holds, and pick one split's files from a folder.

A *split word*, such as ``test``, does not always mean a split: in ``blood-test.csv`` it is part of
the topic. ``names_of_splits`` tells the two apart by comparing the names in a folder.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fedrobust.data.rows import RULES_VERSION
from fedrobust.errors import InputError

SPLITS = {
    "train": {"train", "training", "trainset"},
    "validation": {"validation", "valid", "val", "dev", "eval", "devset"},
    "test": {"test", "testing", "testset", "holdout", "heldout"},
    "unanswered": {"unanswered"},
}
"""Each split, and the words for it."""

_SPLIT_OF_WORD = {word: split for split, words in SPLITS.items() for word in words}
_SUFFIX_WORDS = {"csv", "tsv", "json", "jsonl", "ndjson", "parquet", "arrow", "xlsx", "txt", "gz"}
_FILLER_WORDS = {"", "of", "data", "set", "split", "rows", "part", "shard", *_SUFFIX_WORDS}
_WORD_BOUNDARY = re.compile(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])")


def splits_mentioned(name: str, rules_version: int = RULES_VERSION) -> list[str]:
    """Return the splits whose words occur in ``name``, in the order in which they occur."""
    if rules_version < 3:
        name = name.casefold()  # so that "bankTest" is one word
    splits = [_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD]
    return list(dict.fromkeys(splits))


def names_of_splits(names: Sequence[str]) -> set[str]:
    """Return those of a folder's names in which a split word really means a split.

    It does in these cases:

    1. The name has no topic, as in ``test.csv``.
    2. Another name has the same topic and another split. So ``bank_test`` is a split beside
       ``bank_train``, or beside ``bank``.
    3. The word is one for training.
    4. The word comes first, as in ``test_queries``, and the folder has a name for training.
       No name from the cases above may already stand for the same split.
    """
    splits_by_topic = defaultdict[tuple[str, ...], set[str]](set)
    for name in names:
        splits_by_topic[_topic(name)].update(splits_mentioned(name) or ["train"])

    certain = set()
    for name in names:
        topic = _topic(name)
        if not topic or len(splits_by_topic[topic]) > 1 or "train" in splits_mentioned(name):
            certain.add(name)
    certain_splits = {split for name in certain for split in splits_mentioned(name)}
    if "train" not in certain_splits:
        return certain

    likely = set()
    for name in set(names) - certain:
        split = _SPLIT_OF_WORD.get(_meaningful_words(name)[0])
        if split is not None and split not in certain_splits:
            likely.add(name)
    return certain | likely


def files_of_split(
    split: str, folder: Path, files: Sequence[Path], notes: list[str], rules_version: int
) -> list[Path]:
    """Return the files that hold ``split``, and note the others.

    If the folder has only one split, its files are returned, whichever split that is.
    """
    files_by_split = _group_by_split(folder, files, notes, rules_version)
    if len(files_by_split) < 2:
        return next(iter(files_by_split.values()), [])
    if split not in files_by_split:
        raise InputError(
            f"{folder} holds {' and '.join(files_by_split)} splits, and no {split} split. Name the "
            f"file to read, such as {files[0]}."
        )
    for other_split, (first, *more) in files_by_split.items():
        if other_split != split:
            skipped = f"{first} and {len(more):,} more" if more else str(first)
            notes.append(
                f"{skipped}: passed over, as the {other_split} split. The {split} split is read."
            )
    return files_by_split[split]


def _group_by_split(
    folder: Path, files: Sequence[Path], notes: list[str], rules_version: int
) -> dict[str, list[Path]]:
    """Group files by the last split in their path. A path with no split holds training rows."""
    relative_paths = {file: file.relative_to(folder) for file in files}
    names = sorted({part for path in relative_paths.values() for part in path.parts})
    has_training_name = any("train" in splits_mentioned(name, rules_version) for name in names)
    if rules_version >= 3:
        split_names = names_of_splits(names)
    elif has_training_name:
        split_names = set(names)
    else:
        split_names = {name for name in names if _has_only_split_words(name)}

    files_by_split: dict[str, list[Path]] = {}
    for file, path in relative_paths.items():
        splits = []
        for part in path.parts:
            if part in split_names:
                splits += splits_mentioned(part, rules_version)
        if splits:
            files_by_split.setdefault(splits[-1], []).append(file)
        elif has_training_name and splits_mentioned(str(path), rules_version):
            # Its split word seems to be a topic, but the training rows are in other files.
            notes.append(
                f"{file}: passed over, as it may hold held-out rows. To read it, rename it."
            )
        else:
            files_by_split.setdefault("train", []).append(file)
    return files_by_split


def _words(name: str) -> list[str]:
    """Split a name at punctuation, digits and camelCase. The result may hold empty words."""
    return [word.casefold() for word in _WORD_BOUNDARY.split(name)]


def _has_only_split_words(name: str) -> bool:
    """Whether a name is like ``test-00000-of-00001.csv``. Only version 2 of the rules asks."""
    stem = name.casefold().partition(".")[0]
    return all(word in _SPLIT_OF_WORD or word in ("", "of") for word in _words(stem))


def _meaningful_words(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _FILLER_WORDS]


def _topic(name: str) -> tuple[str, ...]:
    """Return the meaningful words of ``name`` that are not split words."""
    return tuple(word for word in _meaningful_words(name) if word not in _SPLIT_OF_WORD)
