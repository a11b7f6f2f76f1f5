"""``Pace``: how long a round waits for a member that is still at work, from its measured times.

A member with many rows or a weak machine needs longer than the others. Under a fixed deadline it
would be late in every round, and nothing would be learnt from its rows. So unless the host sets
``schedule.deadline``, a round waits longer for a member whose earlier answers took long.

Only the receiver's clock counts here, and no member's claim. A member that stalls on purpose cannot
be told from a slow one, so every wait has a limit that follows from the median member's time.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_low

_MARGIN = 2
"""A member gets this many times as long as its slowest answer took."""
_FIRST_MULTIPLE = 10
"""A member that has not answered yet gets this many times the median time."""
_MAX_MULTIPLE = 200
"""No member gets more than this many times the median time. It allows 100 times the rows."""


@dataclass
class Pace:
    """Each member's time for a task. It reads no clock, and starts afresh after a restart."""

    deadline: float
    """The seconds that any member may be given, however quick the others are."""
    _seconds: dict[str, float] = field(default_factory=dict)
    _missed: set[str] = field(default_factory=set)

    def note_answer(self, name: str, seconds: float) -> None:
        """Note how long the member's answer took, even if it came too late to be merged."""
        self._seconds[name] = max(seconds, self._seconds.get(name, 0.0))
        self._missed.discard(name)

    def note_missed(self, names: Iterable[str]) -> None:
        """Note that a round has closed without these members, though they seemed to be at work.

        A member that has answered before may have slowed down, so it is measured afresh.
        """
        for name in names:
            if self._seconds.pop(name, None) is None:
                self._missed.add(name)

    def allowance(self, name: str) -> float:
        """The seconds from a round's start for which the member is worth waiting for."""
        if name in self._missed:  # until it answers again, so that silence cannot delay every round
            return 0.0
        usual = median_low(self._seconds.values()) if self._seconds else 0.0
        if name not in self._seconds:
            return max(self.deadline, _FIRST_MULTIPLE * usual)
        return min(_MARGIN * self._seconds[name], max(self.deadline, _MAX_MULTIPLE * usual))

    def waits_for_any(self, names: Iterable[str], elapsed: float) -> bool:
        """Whether one of these members may yet answer, ``elapsed`` seconds into a round."""
        return any(elapsed < self.allowance(name) for name in names)
