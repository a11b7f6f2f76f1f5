"""Read the arrays and metrics in a Flower reply, without trusting them.

``count_key`` is the metric in which a node reports its number of examples: FedAvg's
``weighted_by_key``.
"""

import io
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from torch import Tensor

from fedrobust.aggregation.containers import to_tensor
from fedrobust.errors import RefusedError, quote

_NPY_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
"""By the version of the ``.npy`` format."""


def reply_tensors(content: RecordDict) -> dict[str, Tensor]:
    """The tensors of a reply, which must hold exactly one ``ArrayRecord``."""
    records = list(content.array_records.values())
    if len(records) != 1:
        raise RefusedError(f"the reply has {len(records)} readable ArrayRecords, not one")
    return record_tensors(records[0])


def record_tensors(record: ArrayRecord) -> dict[str, Tensor]:
    """The tensors of a record. Raises ``RefusedError`` if an array cannot be read."""
    return {key: to_tensor(key, _parse_npy(key, array)) for key, array in record.items()}


def reports_no_examples(content: RecordDict, count_key: str) -> bool:
    return any(record.get(count_key) == 0 for record in content.metric_records.values())


def has_valid_metrics(content: RecordDict, count_key: str) -> bool:
    """Whether the reply has one record of metrics, all finite, with a positive count or none."""
    records = list(content.metric_records.values())
    if len(records) != 1:
        return False
    metrics = records[0]
    count = metrics.get(count_key, 1)
    if isinstance(count, list) or count <= 0:
        return False
    return all(_is_finite(value) for value in metrics.values())


def median_metrics(contents: Sequence[RecordDict], count_key: str) -> MetricRecord:
    """The median of each metric that over half of the replies have.

    A metric that is a list gets the median of each position, over the lists of one length. A node
    can lie about its number of examples, so that number does not weight the medians.
    """
    reports = defaultdict(list)  # by the metric's key and its length, which is None for a number
    for content in contents:
        for record in content.metric_records.values():
            for key, value in record.items():
                length = len(value) if isinstance(value, list) else None
                reports[key, length].append(value)

    merged = MetricRecord()
    for (key, length), values in reports.items():
        if key != count_key and 2 * len(values) > len(contents):
            table = np.array(values, dtype=float).reshape(len(values), -1)  # a row for each reply
            medians = [statistics.median(column) for column in table.T.tolist()]
            merged[key] = medians[0] if length is None else medians
    return merged


def _is_finite(value: float | list[int] | list[float]) -> bool:
    numbers = value if isinstance(value, list) else [value]
    return all(abs(number) < 1e300 for number in numbers)


def _parse_npy(key: str, array: Array) -> np.ndarray:
    """Read an array's ``.npy`` bytes, after checking that the header matches their size.

    Flower's ``Array.numpy()`` would allocate whatever size a hostile header claims.
    """
    try:
        stream = io.BytesIO(array.data)
        read_header = _NPY_HEADER_READERS[np.lib.format.read_magic(stream)]
        shape, is_column_major, dtype = read_header(stream)
        claimed_bytes = math.prod(shape) * dtype.itemsize
        actual_bytes = len(array.data) - stream.tell()
        if min(shape, default=0) < 0 or claimed_bytes != actual_bytes:
            raise ValueError("the header does not match the data")
        values = np.frombuffer(array.data, dtype, offset=stream.tell())
        return values.reshape(shape, order="F" if is_column_major else "C")
    except Exception as error:  # numpy parses the header as Python text, which can raise anything
        raise RefusedError(f"garbage: {quote(key)} is not a NumPy array of numbers") from error
