"""``Scheduler``: whose updates a merge waits for, and when it stops waiting.

It reads no clock. A runtime calls ``is_due`` with the time whenever something has happened, and
again at ``until``.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fedrobust.aggregation.chain import Chain
from fedrobust.federation.settings import Schedule


@dataclass
class Scheduler:
    """The timing of one merge. Each merge has a new scheduler."""

    schedule: Schedule
    rule: Chain
    n: int
    """The number of organisations. In gossip, it counts only a peer and its neighbours."""
    non_trainers: Collection[str] = ()
    """The members that do not offer to train."""
    quarantined: Collection[str] = ()
    until: float = math.inf
    """The time at which to stop waiting. It is infinite until there are enough answers to merge."""

    def waits_for(self, name: str) -> bool:
        """Whether the member is waited for, and counts towards the quorum."""
        return name not in self._unasked

    @property
    def needed(self) -> int:
        """The fewest answers that are enough for a merge."""
        return min(self._max_answers, self.schedule.min_updates(self.rule, self.n))

    @property
    def wanted(self) -> int:
        """The number of answers at which the merge waits no longer."""
        if self.schedule.mode == "async":
            return min(self._max_answers, self.schedule.buffer_size(self.rule, self.n))
        return self.n

    def count(self, answered: Iterable[str]) -> int:
        """How many of the members that have ``answered`` count towards the quorum."""
        return len(set(answered) - self._unasked)

    def shortfall(self, answered: Iterable[str]) -> str | None:
        """The reason not to merge a synchronous round that has missed its quorum, or else None."""
        count = self.count(answered)
        if self.schedule.mode == "sync" and self.schedule.quorum and count < self.needed:
            return f"{count} answered, which is below schedule.quorum."
        return None

    def is_due(
        self,
        opened: float,
        now: float,
        answered: Collection[str],
        expected: Iterable[str],
        grace: float | None = None,
    ) -> bool:
        """Whether it is time to merge. This also sets ``until``.

        With too few answers, a server goes on waiting, but a gossip peer gives up at the deadline.
        With enough answers, the merge waits for the others, though never beyond the deadline.

        Args:
            opened: The time at which the round began.
            now: The present time.
            answered: The members that have answered.
            expected: The members that may yet answer.
            grace: The seconds that the others get, once there are enough answers. By default they
                get as long again as those took. A synchronous round gives them until the deadline.
        """
        count = self.count(answered)
        deadline = opened + self.schedule.deadline
        if count < self.needed or not self.rule.serves(self.n, self._f):
            self.until = math.inf
            return self.schedule.mode == "gossip" and now >= deadline

        self.until = min(self.until, deadline)
        if self.schedule.mode != "sync":
            extra_seconds = grace or (now - opened)
            self.until = min(self.until, now + extra_seconds)
        if now >= self.until or count >= self.wanted:
            return True
        return not any(name not in answered and self.waits_for(name) for name in expected)

    @property
    def _f(self) -> int:
        return self.rule.tolerated(self.n)

    @property
    def _unasked(self) -> set[str]:
        """The members that are not waited for.

        Members in quarantine are among them, unless the rule would have too few without them.
        """
        unasked = {*self.non_trainers, *self.quarantined}
        if self.rule.serves(self.n - len(unasked), self._f):
            return unasked
        return set(self.non_trainers)

    @property
    def _max_answers(self) -> int:
        """The number of members that are asked, raised if the rule cannot run with so few."""
        return self.rule.min_updates(self._f, self.n - len(self._unasked), self.n)
