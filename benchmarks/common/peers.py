"""The libraries that fedrobust is compared with."""

import importlib
import importlib.util
import logging
import sys
from types import ModuleType
from typing import Any

import numpy as np

from fedrobust.flower.internals import outside_runtime

# isort: split
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict


def byzfl() -> Any:
    """Import ByzFL's aggregators, without its package's ``__init__``, which needs torchvision."""
    if "byzfl" not in sys.modules:
        spec = importlib.util.find_spec("byzfl")
        assert spec, "pip install --no-deps byzfl"
        sys.modules["byzfl"] = ModuleType("byzfl")
        sys.modules["byzfl"].__path__ = list(spec.submodule_search_locations or ())
    return importlib.import_module("byzfl.aggregators")


def flower_replies(models: list[dict[str, Any]]) -> list[Message]:
    """Wrap ``models`` as the replies that a Flower strategy is given."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    replies = []
    for node, model in enumerate(models, 2):
        arrays = ArrayRecord({key: Array(np.asarray(value)) for key, value in model.items()})
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        with outside_runtime():
            replies.append(Message(content, reply_to=Message(RecordDict(), node, "train")))
    return replies
