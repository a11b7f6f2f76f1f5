"""Whether one member's update undoes what the model could do for another.

An update from other data may teach a reviewer nothing, so only a loss counts, and never the lack
of a gain.
"""

from collections.abc import Sequence

from fedrobust.adapters.payload import Tensors
from fedrobust.agents.practice import Practice
from fedrobust.auditing.lens import Lens
from fedrobust.data.samples import Sample
from fedrobust.training.learner import Learner

_ROWS = 4
_RATIO, _FLOOR_NATS = 2.0, 2.0
_LEAST_LOST = 5
"""Tasks. If an update changes nothing, five go one way by chance less than one time in 30."""


class Scorer:
    """For an agent, ``rows`` are verified episodes from the reviewer's own environments."""

    def __init__(
        self, learner: Learner, rows: Sequence[Sample], practice: Practice | None, start: Tensors
    ) -> None:
        self._lens, self._practice = Lens(learner), practice
        self._rows = [learner.windows(row)[0] for row in rows[:_ROWS]]
        self._loss, self._solved = self.loss(start), self._successes(start)

    def is_spoilt(self, update: Tensors) -> bool:
        if self.loss(update) > _RATIO * self._loss + _FLOOR_NATS:
            return True
        before = sum(self._solved)
        return before >= _LEAST_LOST and before - sum(self._successes(update)) >= max(
            _LEAST_LOST, before / 2
        )

    def loss(self, adapter: Tensors) -> float:
        """Nats for a whole row."""
        return -float(self._lens.read(adapter, self._rows)[0].mean())

    def _successes(self, adapter: Tensors) -> list[bool]:
        return self._practice.successes(adapter, reviewing=True) if self._practice else []
