"""Read rows from Parquet and Arrow files, ``datasets`` objects and pandas frames.

Two things that these formats do to a row are undone:

- ``datasets`` stores a class as a number. The number is replaced by the class's name.
- Arrow gives each object in a column the keys of all the others, with null for the keys that it
  lacked. So nulls inside a cell are removed, unless ``keep_nulls`` is set.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedrobust.data.rows import Row, check_expansion
from fedrobust.errors import InputError, quote

_BATCH_ROWS = 256


def parquet_rows(path: Path, *, keep_nulls: bool) -> Iterator[Row]:
    """Stream the rows of a Parquet file."""
    import pyarrow.parquet  # a third of a second that text files need not pay

    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        groups = (file.metadata.row_group(index) for index in range(file.metadata.num_row_groups))
        check_expansion(path, sum(group.total_byte_size for group in groups))
        batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        yield from _table_rows(file.schema_arrow, batches, keep_nulls=keep_nulls)


def arrow_rows(path: Path, *, is_stream: bool) -> Iterator[Row]:
    """Stream the rows of an Arrow file.

    Arrow has a stream format, which ``datasets`` saves, and a file format, also known as Feather.
    """
    import pyarrow

    with pyarrow.memory_map(str(path)) as source:
        if is_stream:
            reader = pyarrow.ipc.open_stream(source)
            batches = reader
        else:
            reader = pyarrow.ipc.open_file(source)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        batches = _within_expansion_limit(path, batches)
        yield from _table_rows(reader.schema, batches, keep_nulls=False)


def object_rows(rows: Any, *, keep_nulls: bool) -> Iterator[Row]:
    """Stream the rows of a ``datasets.Dataset``, a pandas frame, or any other iterable."""
    is_frame = hasattr(rows, "itertuples")
    if is_frame:
        return _numbered_rows(_frame_rows(rows), class_names={})
    features = getattr(rows, "features", None) or {}  # only a dataset has these
    class_names = {
        column: feature.names for column, feature in features.items() if hasattr(feature, "names")
    }
    if features and not keep_nulls:
        rows = map(_without_inner_nulls, rows)
    return _numbered_rows(rows, class_names)


def _within_expansion_limit(path: Path, batches: Iterable[Any]) -> Iterator[Any]:
    expanded_bytes = 0
    for batch in batches:
        expanded_bytes += batch.nbytes
        check_expansion(path, expanded_bytes)
        yield batch


def _table_rows(schema: Any, batches: Iterable[Any], *, keep_nulls: bool) -> Iterator[Row]:
    """Stream the rows of Arrow batches. ``datasets`` keeps class names in the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    class_names = {
        column: feature["names"] for column, feature in features.items() if "names" in feature
    }
    rows: Iterable[Any] = (row for batch in batches for row in batch.to_pylist())
    if not keep_nulls:
        rows = map(_without_inner_nulls, rows)
    return _numbered_rows(rows, class_names)


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    repeated_names = list(frame.columns[frame.columns.duplicated()])
    if repeated_names:
        raise InputError(
            f"The frame has two columns named {quote(repeated_names[0])}. Rename or remove one."
        )
    # One missing value turns a column of integers into floats. convert_dtypes turns them back.
    for cells in frame.convert_dtypes(convert_string=False).to_dict("records"):
        yield {column: _frame_cell(cell) for column, cell in cells.items()}


def _frame_cell(cell: Any) -> Any:
    """Return a frame's cell as plain Python, with None for a missing value."""
    if isinstance(cell, dict) or hasattr(cell, "tolist"):  # as in a frame that came from Arrow
        return _without_nulls(cell)
    if cell != cell:  # NaN and NaT
        return None
    return cell


def _without_inner_nulls(row: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the nulls inside each cell. A cell that is itself null stays."""
    return {column: _without_nulls(cell) for column, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    """Return ``value`` as plain Python, without null fields in its objects at any depth."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's map type
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _numbered_rows(rows: Iterable[Any], class_names: Mapping[str, list[str]]) -> Iterator[Row]:
    """Number the rows, and replace class numbers by names. ``class_names`` is by column."""
    for number, row in enumerate(rows, 1):
        for column, names in class_names.items():
            index = row.get(column)
            if isinstance(index, int):
                row[column] = names[index] if 0 <= index < len(names) else None
        yield Row(f"row {number}", row)
