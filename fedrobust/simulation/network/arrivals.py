"""``Arrivals``: the order in which members' answers reach the server in an asynchronous run."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from fedrobust.federation.coordinator import Coordinator
from fedrobust.ledger.records import Round
from fedrobust.simulation.network.clock import LatencyModel


class _Assignment(NamedTuple):
    """The task that a member is working on."""

    version: int
    """The version of the model that it trains from."""
    due: float
    """When its answer arrives."""


class Arrivals:
    """The virtual clock of an asynchronous run, and a queue of the answers that are under way.

    A member gets its next task at the merge that takes its answer, or at once if the answer was
    too late. So the ledger and the latencies tell what everyone is working on, and a resumed run
    rebuilds the queue from them.
    """

    def __init__(self, coordinator: Coordinator, latency: LatencyModel) -> None:
        self._coordinator = coordinator
        self._latency = latency
        self._assignments: dict[str, _Assignment] = {}
        self._queue: list[tuple[float, str]] = []
        self.now = coordinator.history.seconds or 0.0

        self._assign(latency.trainers, version=0, now=0.0)
        for record in coordinator.history.rounds:
            late = [refusal.member for refusal in record.refusals if not refusal.faulty]
            for name in late:
                self._assign([name], record.number - 1, self._assignments[name].due)
            self.assign_after_merge(record)
        # Of the stored merges' assignments, only each member's last is still under way.
        self._queue = sorted((task.due, name) for name, task in self._assignments.items())

    @property
    def expected(self) -> Iterable[str]:
        """The members whose answers are under way."""
        return (name for _, name in self._queue)

    def wait_for_next(self, until: float) -> str | None:
        """Move the clock to the next answer, and return its sender.

        The coordinator is told to expect that answer. If none arrives by ``until``, the clock stops
        there, and the result is None.
        """
        if not self._queue or self._queue[0][0] > until:
            if math.isfinite(until):
                self.now = until
            return None
        self.now, name = heapq.heappop(self._queue)
        self._coordinator.restore_task(name, self._assignments[name].version)
        return name

    def assign_again(self, name: str) -> None:
        """Give the latest model to a member whose answer was too late."""
        self._assign([name], self._coordinator.version, self.now)

    def assign_after_merge(self, record: Round) -> None:
        """Give the new model to every member that had a place in the merge."""
        faulty = [refusal.member for refusal in record.refusals if refusal.faulty]
        names = [*record.updates, *faulty, *record.silent]
        self._assign(names, record.number, record.seconds or 0.0)

    def _assign(self, names: Iterable[str], version: int, now: float) -> None:
        for name in names:
            due = now + self._latency.seconds(name, version)
            self._assignments[name] = _Assignment(version, due)
            heapq.heappush(self._queue, (due, name))
