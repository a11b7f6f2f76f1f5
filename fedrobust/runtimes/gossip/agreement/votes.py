"""Count the votes of the agreement, and check certificates. ``consensus.py`` explains the phases.

A vote is a signed ``Envelope``. Its ``sequence`` is the view, and its ``payload`` is the hash of
the adapter that it votes for. An ``enter`` vote names no adapter.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedrobust.identity.signing import Envelope
from fedrobust.runtimes.gossip.membership import Directory
from fedrobust.runtimes.gossip.messages import Certificate

ENTER = "enter"
PREPARE = "prepare"
COMMIT = "commit"
PHASES = (ENTER, PREPARE, COMMIT)


class Ballots:
    """Each organisation's latest vote in each phase.

    Earlier votes are dropped, so that votes in ever more views cannot fill the memory.
    """

    def __init__(self) -> None:
        self._votes: dict[str, dict[str, Envelope]] = {phase: {} for phase in PHASES}

    def add(self, vote: Envelope) -> None:
        """Count a vote whose signature has been checked."""
        votes = self._votes[vote.phase]
        earlier = votes.get(vote.organisation)
        if earlier is None or vote.sequence > earlier.sequence:
            votes[vote.organisation] = vote

    def view_wanted_by(self, count: int) -> int:
        """Return the latest view that at least ``count`` organisations want to reach, or pass."""
        views = sorted((vote.sequence for vote in self._votes[ENTER].values()), reverse=True)
        return views[count - 1] if len(views) >= count else 0

    def certificate(self, phase: str, directory: Directory) -> Certificate | None:
        """Return a quorum of matching votes in ``phase``, if there is one."""
        votes = [
            vote for vote in self._votes[phase].values() if vote.organisation in directory.keys
        ]
        if len(votes) < directory.quorum:
            return None
        votes.sort(key=lambda vote: -vote.sequence)
        # A vote to enter a view also counts for every earlier view, so all such votes match.
        if phase != ENTER:
            groups = defaultdict(list)
            for vote in votes:
                groups[vote.sequence, vote.payload].append(vote)
            votes = max(groups.values(), key=len)
        if len(votes) < directory.quorum:
            return None
        return Certificate(votes[: directory.quorum])


def is_certificate(votes: Sequence[Envelope], run: str, directory: Directory) -> bool:
    """Return whether untrusted ``votes`` hold a quorum's valid, matching votes in one phase."""
    phase = votes[0].phase
    if phase not in PHASES or len(votes) > len(directory.keys) + directory.f:
        return False
    if phase != ENTER and len({(vote.sequence, vote.payload) for vote in votes}) != 1:
        return False
    voters = {
        vote.organisation
        for vote in votes
        if vote.run == f"{run}/{phase}" and directory.is_vote(vote)
    }
    return len(voters) >= directory.quorum
