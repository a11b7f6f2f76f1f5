"""Checkpoints for the steps after the last round, so that no finished step is done twice.

    checkpoints = Checkpoints(folder)
    adapter = checkpoints.adapter("alone", [rows_hash, seed], train)   # calls train at most once

A file's name holds a hash of the step's inputs, so a step runs again only if they have changed.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from fedrobust import files
from fedrobust.identity.signing import digest
from fedrobust.lora.state_dicts import Tensors, decode, encode

T = TypeVar("T")

CHECKPOINTS = "checkpoints"
"""The name of the checkpoints' folder inside a run folder."""

_HASH_CHARACTERS = 16


@dataclass(frozen=True)
class Checkpoints:
    """A folder of stored results, with one file for each step and set of inputs.

    A step's ``inputs`` are hashed by their ``repr``, which must be the same in every process. The
    files can hold a member's prompts, so only their owner may read them.
    """

    folder: Path

    def adapter(self, step: str, inputs: object, make: Callable[[], Tensors]) -> Tensors:
        """Load the adapter that ``step`` stored. If there is none, ``make`` and store it first."""
        return decode(self._read_or_make(f"{step}.safetensors", inputs, lambda: encode(make())))

    def value(self, step: str, inputs: object, kind: type[T], make: Callable[[], T]) -> T:
        """Load the value that ``step`` stored. If there is none, ``make`` and store it first.

        ``kind`` is the value's type. It can be any type that pydantic can write as JSON.
        """
        schema = TypeAdapter(kind)

        def make_json() -> bytes:
            return json.dumps(schema.dump_python(make())).encode()

        stored_json = self._read_or_make(f"{step}.json", inputs, make_json)
        return schema.validate_python(json.loads(stored_json))

    def _read_or_make(self, name: str, inputs: object, make: Callable[[], bytes]) -> bytes:
        inputs_hash = digest(repr(inputs).encode(errors="replace"))[:_HASH_CHARACTERS]
        path = self.folder / f"{inputs_hash}-{name}"
        if not path.exists():
            files.write_bytes(path, make(), private=True)
        return path.read_bytes()
