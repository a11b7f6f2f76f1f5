"""Whether a merge serves one member far better without another's update.

An update is never judged by itself. An honest one from another environment makes a model forget the
reviewer's, and only the merge shows that the reviewer's own update makes up for that.
"""

from collections.abc import Sequence

from fedrobust.adapters.payload import Tensors
from fedrobust.agents.practice import Practice
from fedrobust.auditing.lens import Lens
from fedrobust.data.samples import Sample
from fedrobust.training.learner import Learner

_ROWS = 4
_RATIO, _FLOOR_NATS = 2.0, 1.0
_LEAST_GAINED = 5
"""Tasks. If an update changes nothing, five go one way by chance less than one time in 30."""


class Scorer:
    """For an agent, ``rows`` are verified episodes from the reviewer's own environments."""

    def __init__(
        self, learner: Learner, rows: Sequence[Sample], practice: Practice | None, merge: Tensors
    ) -> None:
        self._lens, self._practice = Lens(learner), practice
        self._rows = [learner.windows(row)[0] for row in rows[:_ROWS]]
        self._loss, self._solved = self.loss(merge), self._successes(merge)

    def prefers(self, other: Tensors) -> bool:
        if _RATIO * self.loss(other) + _FLOOR_NATS < self._loss:
            return True
        return self._successes(other) >= max(self._solved + _LEAST_GAINED, _RATIO * self._solved)

    def loss(self, adapter: Tensors) -> float:
        """Nats for a whole row."""
        return -float(self._lens.read(adapter, self._rows)[0].mean())

    def _successes(self, adapter: Tensors) -> int:
        return sum(self._practice.successes(adapter, reviewing=True)) if self._practice else 0
