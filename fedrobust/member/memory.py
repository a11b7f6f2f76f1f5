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

_MAX_ROWS = 2000
"""Of each kind. Runs get equal shares, so the cost of rehearsing does not grow with the years."""


@dataclass(frozen=True)
class Memory:
    """A sample of the rows that a personal adapter has learnt.

    Both lists hold one sample of rows from each run, oldest run first. A sample is shuffled.
    """

    own: list[list[Sample]] = field(default_factory=list)
    """The member's training rows, and the answers that a person has checked."""
    taught: list[list[Sample]] = field(default_factory=list)
    """The teacher's answers. A later teacher may know better."""
    adapter_is_own: bool = True
    """False if the member kept the shared adapter itself, from which training must never start."""

    @property
    def is_empty(self) -> bool:
        return not self.own

    @property
    def own_rows(self) -> list[Sample]:
        return [row for rows in self.own for row in rows]

    @property
    def rows(self) -> list[Sample]:
        return [row for rows in [*self.own, *self.taught] for row in rows]

    def superseded_by(self, own: Sequence[Sample], taught: Sequence[Sample] = ()) -> "Memory":
        """Without the rows whose prompts have a newer answer. No teacher overrules an own row."""
        if self.is_empty:
            return self
        own_prompts = {prompt_key(row) for row in own}
        all_prompts = own_prompts | {prompt_key(row) for row in taught}
        return replace(
            self, own=_without(self.own, own_prompts), taught=_without(self.taught, all_prompts)
        )

    def with_run(
        self, own: Sequence[Sample], taught: Sequence[Sample], *, adapter_is_own: bool
    ) -> "Memory":
        """The memory after one more run, which learnt the ``own`` rows and the ``taught`` ones."""
        older = self.superseded_by(own, taught)
        return Memory(
            _with_sample(older.own, own), _with_sample(older.taught, taught), adapter_is_own
        )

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


@dataclass(frozen=True)
class Earlier:
    """What a member goes on from. In its first run, that is nothing."""

    adapter: Tensors | None = None
    """Its last personal adapter, which holds no weight that anybody else has made."""
    memory: Memory = field(default_factory=Memory)


def _without(runs: Sequence[Sequence[Sample]], prompts: set[str]) -> list[list[Sample]]:
    return [[row for row in rows if prompt_key(row) not in prompts] for rows in runs]


def _with_sample(runs: Sequence[list[Sample]], new_rows: Sequence[Sample]) -> list[list[Sample]]:
    """Add a sample of ``new_rows`` as one more run, and cut each run to its share."""
    share = max(1, _MAX_ROWS // (len(runs) + 1))
    # A row's other columns were never trained on, so they are not copied.
    newest = [replace(row, columns={}) for row in draw_samples(new_rows, share, "remembered")]
    return [*(rows[:share] for rows in runs), newest]
