"""The interface through which a member that trains an agent uses its environments.

A rollout, or episode, is one attempt by the model at a task in an environment. The ``agents``
package sits above this one, so a member knows only this protocol. ``agents.worker.RolloutWorker``
implements it.
"""

from collections.abc import Sequence
from typing import Protocol

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors


class RolloutSource(Protocol):
    """Tries an adapter on tasks in the member's environments."""

    def rows(self, adapter: Tensors, version: int, stage: int) -> Sequence[Tokens]:
        """Run episodes with ``adapter``, and return the rows to train on.

        ``version`` is the adapter's version in the run, and ``stage`` is the planned round.
        """

    def demonstrations(self, teacher: Tensors) -> tuple[list[Sample], int]:
        """Have ``teacher`` try tasks. Returns the solved tasks' rows, and how many tasks failed."""

    def successes(self, adapter: Tensors, *, reviewing: bool = False) -> list[bool]:
        """Whether ``adapter`` solves each held-out task. ``reviewing`` is set during a review."""
