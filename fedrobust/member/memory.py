"""What a member carries from one run to the next: its personal adapter, and rows to rehearse.

An adapter that is trained only on this month's rows forgets last month's skills. So beside its
adapter a member keeps a sample of all that the adapter has learnt: its own rows, and the teacher's
answers that passed its checks. Later runs rehearse that sample at home.

These rows are never trained on in the rounds. So they reach no other member, and spend no privacy.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from fedrobust import files
from fedrobust.data.samples import Sample, draw_samples
from fedrobust.errors import InputError
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.teacher import prompt_key

MEMORY_FILE = "remembered.json"
"""Its name in a run folder. It holds rows, so it lies outside ``personal/``, which is served."""

_MAX_ROWS = 4000
"""In all. Every run gets an equal share, so the cost of rehearsing does not grow with the years."""


@dataclass(frozen=True)
class Memory:
    """A sample of the rows that a personal adapter has learnt."""

    runs: list[list[Sample]] = field(default_factory=list)
    """The rows of each run, in a random order. The oldest run comes first."""
    adapter_is_own: bool = True
    """False if the member kept the shared adapter itself, from which training must never start."""

    def rows(self, superseded_by: Sequence[Sample]) -> list[Sample]:
        """All the rows, except those whose prompts have a newer answer in ``superseded_by``."""
        return [row for rows in self._without_prompts_of(superseded_by) for row in rows]

    def with_run(
        self, own: Sequence[Sample], taught: Sequence[Sample], *, adapter_is_own: bool
    ) -> "Memory":
        """The memory after one more run, which learnt the ``own`` rows and the ``taught`` ones."""
        share = max(1, _MAX_ROWS // (len(self.runs) + 1))
        # Many own rows must not crowd out what the others have taught.
        candidates = [*draw_samples(own, share, "remembered"), *taught]
        # A row's other columns were never trained on, and need not be copied.
        newest = [replace(row, columns={}) for row in draw_samples(candidates, share, "remembered")]
        older = [rows[:share] for rows in self._without_prompts_of([*own, *taught])]
        return Memory([*older, newest], adapter_is_own)

    def write(self, folder: Path) -> None:
        files.write_bytes(folder / MEMORY_FILE, json.dumps(asdict(self)).encode(), private=True)

    @staticmethod
    def read(folder: Path) -> "Memory | None":
        """Read the memory in a run folder, or return None if it has none."""
        path = folder / MEMORY_FILE
        if not path.exists():
            return None
        try:
            return TypeAdapter(Memory).validate_python(json.loads(path.read_bytes()))
        except (OSError, ValueError):
            raise InputError(
                f"{path} cannot be read. Restore it, or delete it to train from the base model."
            ) from None

    def _without_prompts_of(self, newer: Sequence[Sample]) -> list[list[Sample]]:
        prompts = {prompt_key(row) for row in newer} if self.runs else set()
        return [[row for row in rows if prompt_key(row) not in prompts] for rows in self.runs]


@dataclass(frozen=True)
class Earlier:
    """What a member goes on from. In its first run, that is nothing."""

    adapter: Tensors | None = None
    """Its last personal adapter, which holds no weight that anybody else has made."""
    memory: Memory = field(default_factory=Memory)
