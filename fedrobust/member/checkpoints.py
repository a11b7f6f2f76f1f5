"""Checkpoints for the steps after the last round, so that no finished step is done twice.

    checkpoints = Checkpoints(folder)
    adapter = checkpoints.adapter("alone", [rows_hash, seed], train)   # calls train at most once

A file's name holds a hash of the step's inputs. So a step runs again only if they have changed.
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
"""The folder's name in a run folder."""


@dataclass(frozen=True)
class Checkpoints:
    """The files can hold a member's prompts, so only their owner may read them."""

    folder: Path

    def adapter(self, step: str, inputs: object, make: Callable[[], Tensors]) -> Tensors:
        return decode(self._once(f"{step}.safetensors", inputs, lambda: encode(make())))

    def value(self, step: str, inputs: object, kind: type[T], make: Callable[[], T]) -> T:
        """``kind`` is any type that pydantic can write as JSON."""
        schema = TypeAdapter(kind)

        def as_json() -> bytes:
            return json.dumps(schema.dump_python(make())).encode()

        return schema.validate_python(json.loads(self._once(f"{step}.json", inputs, as_json)))

    def _once(self, name: str, inputs: object, make: Callable[[], bytes]) -> bytes:
        path = self.folder / f"{digest(repr(inputs).encode(errors='replace'))[:16]}-{name}"
        if not path.exists():
            files.write_bytes(path, make(), private=True)
        return path.read_bytes()
