"""What a member needs from an agent. ``agents.worker.RolloutWorker`` provides it."""

from collections.abc import Sequence
from typing import Protocol

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors


class RolloutSource(Protocol):
    """Tries an adapter on tasks in the member's own environments."""

    def rows(self, adapter: Tensors, version: int, stage: int) -> Sequence[Tokens]:
        """What to train on in the round ``stage``, from episodes of this ``version``."""

    def demonstrations(self, teacher: Tensors) -> tuple[list[Sample], int]:
        """The rows of the tasks that ``teacher`` solves, and how many it does not solve."""

    def successes(self, adapter: Tensors, *, reviewing: bool = False) -> list[bool]:
        """Whether ``adapter`` solves each held-out task."""
