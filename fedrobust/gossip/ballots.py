"""Votes, and the certificates that a quorum of them make."""

from collections import defaultdict
from collections.abc import Sequence

from fedrobust.gossip.directory import Directory
from fedrobust.gossip.messages import Certificate
from fedrobust.membership.envelope import Envelope

ENTER, PREPARE, COMMIT = PHASES = "enter", "prepare", "commit"


class Ballots:
    """Each organisation's latest vote in each phase, so that no flood of views fills the memory."""

    def __init__(self) -> None:
        self._votes: dict[str, dict[str, Envelope]] = {phase: {} for phase in PHASES}

    def add(self, vote: Envelope) -> None:
        held = self._votes[vote.phase].setdefault(vote.organisation, vote)
        if vote.sequence > held.sequence:
            self._votes[vote.phase][vote.organisation] = vote

    def wished(self, count: int) -> int:
        """The latest view that at least ``count`` organisations wish to enter, or to pass."""
        views = sorted((vote.sequence for vote in self._votes[ENTER].values()), reverse=True)
        return views[count - 1] if len(views) >= count else 0

    def certificate(self, phase: str, directory: Directory) -> Certificate | None:
        votes = [
            vote for vote in self._votes[phase].values() if vote.organisation in directory.keys
        ]
        if len(votes) < directory.quorum:
            return None
        groups = defaultdict(list)
        for vote in sorted(votes, key=lambda vote: -vote.sequence):
            groups[phase == ENTER or (vote.sequence, vote.payload)].append(vote)
        largest = max(groups.values(), key=len)[: directory.quorum]
        return Certificate(largest) if len(largest) == directory.quorum else None


def certifies(votes: Sequence[Envelope], run: str, directory: Directory) -> bool:
    phase = votes[0].phase
    alike = phase == ENTER or len({(vote.sequence, vote.payload) for vote in votes}) == 1
    if not (alike and phase in PHASES and len(votes) <= len(directory.keys) + directory.f):
        return False
    counted = (vote for vote in votes if vote.run == f"{run}/{phase}" and directory.is_vote(vote))
    return len({vote.organisation for vote in counted}) >= directory.quorum
