"""Rows from Parquet and Arrow files, ``datasets`` objects and pandas frames.

Class numbers become their names. Arrow gives every object in a column the keys of all, with nulls
for those that it lacked, so nulls inside a cell are taken out again.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedrobust.data.rows import Row, check_expansion
from fedrobust.errors import InputError, quote

_BATCH = 256


def parquet_rows(path: Path, *, keep_nulls: bool) -> Iterator[Row]:
    import pyarrow.parquet  # a third of a second that text files need not pay

    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_expansion(path, sum(group.total_byte_size for group in groups))
        batches = file.iter_batches(_BATCH, use_threads=False)
        yield from _table_rows(file.schema_arrow, batches, keep_nulls=keep_nulls)


def arrow_rows(path: Path, *, is_stream: bool) -> Iterator[Row]:
    """``datasets`` saves Arrow's stream format. The other is also known as Feather."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as source:
        if is_stream:
            reader = batches = pyarrow.ipc.open_stream(source)
        else:
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _table_rows(reader.schema, _limited(path, batches), keep_nulls=False)


def _limited(path: Path, batches: Iterable[Any]) -> Iterator[Any]:
    expanded = 0
    for batch in batches:
        expanded += batch.nbytes
        check_expansion(path, expanded)
        yield batch


def _table_rows(schema: Any, batches: Iterable[Any], *, keep_nulls: bool) -> Iterator[Row]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    names = {key: kind["names"] for key, kind in features.items() if "names" in kind}
    rows = (row for batch in batches for row in batch.to_pylist())
    return _named(rows if keep_nulls else map(_cleaned, rows), names)


def object_rows(rows: Any, *, keep_nulls: bool) -> Iterator[Row]:
    """A ``datasets.Dataset``, a pandas frame, or any other iterable of rows."""
    if hasattr(rows, "itertuples"):
        return _named(_frame_rows(rows), {})
    features = getattr(rows, "features", None) or {}
    names = {key: kind.names for key, kind in features.items() if hasattr(kind, "names")}
    return _named(map(_cleaned, rows) if features and not keep_nulls else rows, names)


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    """A gap makes floats of a column's whole numbers, which ``convert_dtypes`` undoes."""
    for name in frame.columns[frame.columns.duplicated()]:
        raise InputError(f"The frame has two columns named {quote(name)}. Rename or remove one.")
    for cells in frame.convert_dtypes(convert_string=False).to_dict("records"):
        yield {key: _frame_cell(cell) for key, cell in cells.items()}


def _frame_cell(cell: Any) -> Any:
    """A cell that holds NumPy arrays came from Arrow."""
    if isinstance(cell, dict) or hasattr(cell, "tolist"):
        return _without_nulls(cell)
    return None if cell != cell else cell  # NaN and NaT


def _cleaned(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _without_nulls(cell) for key, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's map
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _named(rows: Iterable[Any], names: Mapping[str, list[str]]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        for key, classes in names.items():
            if isinstance(index := row.get(key), int):
                row[key] = classes[index] if 0 <= index < len(classes) else None
        yield Row(f"row {number}", row)
