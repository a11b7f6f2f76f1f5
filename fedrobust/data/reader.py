"""The one reader: any supported file, folder or dataset, as a stream of samples."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from fedrobust.data.arrow_tables import arrow_rows, object_rows, parquet_rows
from fedrobust.data.conversations import is_empty_answer
from fedrobust.data.csv_files import csv_rows
from fedrobust.data.json_files import json_rows
from fedrobust.data.json_values import checked
from fedrobust.data.rows import RULES, BadRowError, Reading, Row, UnwantedRowError
from fedrobust.data.samples import Sample
from fedrobust.data.shapes import Shapes
from fedrobust.data.splits import files_of
from fedrobust.data.stray_files import is_datasets_record, without_copies
from fedrobust.data.text_files import TextFile
from fedrobust.errors import FedrobustError, InputError, first_line, quote
from fedrobust.settings import Settings

Source = str | os.PathLike[str] | Iterable[Any]

_JSON = (".json", ".jsonl", ".ndjson", ".traj")
_TABLES = (".csv", ".tsv")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".arrow", ".feather", ".xlsx")
_PROBLEMS_KEPT = 20


class Columns(Settings):
    """The keys of a ``[data]`` table that say how its files are read."""

    prompt: str | None = None
    """The prompt's column, where the file's names are not among the known ones."""
    response: str | None = None
    """The answer's column."""
    skip_bad: bool = False
    """Pass over broken rows and count them, rather than stop."""
    reading: Literal[1, 2, 3] = RULES
    """The version of the rules for reading and splitting rows. Leave it out: a stored run resumes
    with the version that it began with."""


def read_samples(
    source: Source,
    *,
    prompt: str | None = None,
    response: str | None = None,
    skip_bad: bool = False,
    reading: Reading | None = None,
    preferences: bool = False,
    split: str = "train",
) -> Iterator[Sample]:
    """Stream the samples of a file, a folder, a dataset, a pandas frame or any iterable of rows.

    Args:
        source: A path, or the rows themselves.
        prompt: The prompt's column, where the names are not among the known ones.
        response: The answer's column.
        skip_bad: Go on past broken rows, and count them in ``reading``.
        reading: Filled in with counts, skipped rows and notes.
        preferences: Keep rejected answers and rows that are labelled bad, for DPO and KTO.
        split: The one to read of a folder that has several.

    Raises:
        InputError: The source cannot be read, has no samples, or has a broken row.
    """
    shapes, reading = Shapes(prompt, response), reading or Reading()
    yield from _read(source, shapes, reading, split, skip_bad=skip_bad, preferences=preferences)


def read_whole(
    source: Source, name: object, data: Columns, split: str = "train", *, answered: bool = False
) -> tuple[list[Sample], list[str]]:
    """All samples with their preferences, and notes for people, which call the source ``name``.

    Rows of the ``unanswered`` split need no answer, and each sample's is a placeholder,
    unless they are read as ``answered``.
    """
    reading, bare = Reading(), split == "unanswered" and not answered
    response = None if bare else data.response
    shapes = Shapes(data.prompt, response, unanswered=bare, rules=data.reading)
    rows = list(_read(source, shapes, reading, split, skip_bad=data.skip_bad, preferences=True))
    skipped = f"{name}: skipped {reading.skipped:,} broken row(s), from "
    return rows, [*reading.notes, *(skipped + first for first in reading.problems[:1])]


def _read(
    source: Source,
    shapes: Shapes,
    reading: Reading,
    split: str,
    *,
    skip_bad: bool,
    preferences: bool,
) -> Iterator[Sample]:
    before, unwanted = reading.samples, Counter[str]()
    for name, rows in _parts(source, shapes, reading, split):
        for place, value in shapes.studied(name, rows):
            reading.rows += 1
            try:
                shape, samples = _samples(value, shapes)
                samples = samples if preferences else [_plain(s, shapes.notes) for s in samples]
            except BadRowError as problem:
                _skip(f"{name}, {place}: {problem}.", reading, allowed=skip_bad)
                continue
            except UnwantedRowError as cause:
                unwanted[str(cause)] += 1
                continue
            reading.shapes[shape] = reading.shapes.get(shape, 0) + 1
            reading.samples += len(samples)
            yield from samples
    left_out = [f"Left out {count:,} row(s) {cause}." for cause, count in unwanted.items()]
    reading.notes += [f"{note}, in {n:,} row(s)." for note, n in sorted(shapes.notes.items())]
    reading.notes += left_out
    if reading.samples == before:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The dataset"
        causes = [*reading.problems, *left_out, "Check that it is the right one."]
        raise InputError(f"{name} holds no samples. {causes[0]}")


def _samples(value: object, shapes: Shapes) -> tuple[str, list[Sample]]:
    if isinstance(value, BadRowError):
        raise value
    if isinstance(value, Sample):
        return "messages", [value]
    shape, samples = shapes.samples(checked(value))
    try:
        for sample in samples:
            if sample.tools or sample.rejected or any(len(each) > 2 for each in sample.messages):
                sample.to_json().encode()
            for message in sample.messages:
                message["content"].encode()
            "".join(sample.also_accepted).encode()
    except UnicodeEncodeError:
        raise BadRowError("it has bytes that are not valid text; save the file as UTF-8") from None
    except TypeError as error:
        raise BadRowError(f"a tool or tool call is not plain JSON ({error})") from None
    return shape, samples


def _plain(sample: Sample, notes: Counter[str]) -> Sample:
    """What there is to imitate in a sample."""
    if sample.good is False:
        raise UnwantedRowError("whose answer is labelled false, or bad, which --preferences keeps")
    if sample.rejected and any(map(is_empty_answer, sample.messages)):
        raise UnwantedRowError("whose chosen conversation has an empty answer")
    if sample.rejected:
        notes["A preference pair's rejected answer is left out, without --preferences"] += 1
    return sample.plain() if sample.is_preference else sample


def _skip(problem: str, reading: Reading, *, allowed: bool) -> None:
    if not allowed:
        raise InputError(
            f"{problem} Mend the row, or pass over broken rows with --skip-bad "
            "(in a scenario, data.skip_bad = true)."
        ) from None
    reading.skipped += 1
    if len(reading.problems) < _PROBLEMS_KEPT:
        reading.problems.append(problem)


def _parts(
    source: Source, shapes: Shapes, reading: Reading, split: str
) -> Iterator[tuple[str, Iterator[Row]]]:
    if isinstance(source, str | os.PathLike):
        files = list(_files(Path(source), reading))
        if shapes.rules > 2:
            files = without_copies(files, reading.notes)
        if len(files) > 1 and shapes.rules > 1:
            files = files_of(split, Path(source), files, reading.notes, shapes.rules)
        for path in files:
            yield str(path), file_rows(path, shapes, reading)
    elif isinstance(source, Mapping):
        keys = ", ".join(map(repr, list(source)[:9]))
        raise InputError(f"Pass rows, not a mapping. If these are splits, pick one: {keys}.")
    elif not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise InputError(
            f"{quote(source)} holds no rows. Pass a path, a dataset or a list of rows."
        )
    else:
        yield "The dataset", object_rows(source, keep_nulls=shapes.rules == 1)


def _files(path: Path, reading: Reading) -> Iterator[Path]:
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        yield path
        return
    for file in sorted(path.rglob("*")):
        hidden = any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
        if hidden or is_datasets_record(file) or (file.is_dir() and not file.is_symlink()):
            continue
        if file.is_dir():
            reading.notes.append(f"{file}: passed over, as it is a link to a folder.")
        elif _suffix(file) in _SUFFIXES:
            yield file
        else:
            reading.notes.append(f"{file}: passed over, as its name is not that of a data file.")


def file_rows(path: Path, shapes: Shapes, reading: Reading) -> Iterator[Row]:
    """The rows of one file, in any supported format, under a header that ``shapes`` knows."""
    try:
        yield from _rows(path, shapes, reading)
    except FedrobustError:
        raise
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # a damaged file can raise anything from gzip, zip, XML or Arrow
        raise InputError(
            f"{path} is damaged or cut short: {first_line(error)}. Save or copy it again."
        ) from error


def _rows(path: Path, shapes: Shapes, reading: Reading) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
    with path.open("rb") as raw:
        magic = raw.read(4)
    if magic == b"PAR1":
        return parquet_rows(path, keep_nulls=shapes.rules == 1)
    if magic in (b"\xff\xff\xff\xff", b"ARRO") and _suffix(path) not in (*_JSON, *_TABLES):
        return arrow_rows(path, is_stream=magic != b"ARRO")
    if magic == b"PK\x03\x04":
        from fedrobust.data.xlsx_files import xlsx_rows  # openpyxl is slow to import

        return xlsx_rows(path, shapes, reading)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as plain xlsx or CSV.")
    file = TextFile.at(path, reading)
    with file.open() as text:
        start = "".join(text.read(4096).split()).lstrip("\ufeff")
    if _suffix(path) in _JSON or start.startswith(('{"', '[{"', '[["')):
        return json_rows(file, shapes.known)
    return csv_rows(file, shapes, reading)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
