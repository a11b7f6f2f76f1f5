"""In an asynchronous simulation, whose answer comes next."""

import heapq
from collections.abc import Iterable

from fedrobust.federation.coordinator import Coordinator
from fedrobust.ledger.records import Round
from fedrobust.simulation.timetable import Timetable


class Arrivals:
    """A member gets its next task at the merge that takes its answer, or at once if it was late.

    So the ledger and the timetable are enough to tell what everyone is working on.
    """

    def __init__(self, coordinator: Coordinator, timetable: Timetable) -> None:
        self._coordinator, self._timetable = coordinator, timetable
        self._due: dict[str, tuple[float, int]] = {}
        self._queue: list[tuple[float, str]] = []
        self._dispatch(timetable.trainers, 0, 0.0)
        for record in coordinator.history.rounds:
            for name in (refusal.member for refusal in record.refusals if not refusal.faulty):
                self._dispatch([name], record.number - 1, self._due[name][0])
            self.merged(record)
        self._queue = sorted((time, name) for name, (time, _) in self._due.items())
        self.now = coordinator.history.seconds or 0.0

    def next(self, until: float | None) -> str | None:
        """Move the clock to ``until``, or to an earlier answer, which is then expected."""
        if not self._queue or (until is not None and self._queue[0][0] > until):
            self.now = self.now if until is None else until
            return None
        self.now, name = heapq.heappop(self._queue)
        self._coordinator.recall(name, self._due[name][1])
        return name

    def again(self, name: str) -> None:
        self._dispatch([name], self._coordinator.version, self.now)

    def merged(self, record: Round) -> None:
        faulty = (refusal.member for refusal in record.refusals if refusal.faulty)
        names = [*record.updates, *faulty, *record.silent]
        self._dispatch(names, record.number, record.seconds or 0.0)

    def _dispatch(self, names: Iterable[str], version: int, now: float) -> None:
        for name in names:
            self._due[name] = now + self._timetable.seconds(name, version), version
            heapq.heappush(self._queue, (self._due[name][0], name))
