"""``TrajectoryStore``: a member's own episodes on disk, in one file for each adapter version."""

from collections.abc import Iterable
from pathlib import Path

from fedrobust.agents.trajectories import Trajectory, read_trajectories, write_trajectories


class TrajectoryStore:
    """A folder of ``version-N.jsonl`` files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, version: int) -> bool:
        return self._path(version).exists()

    def read(self, version: int) -> list[Trajectory]:
        """The episodes that ended while the member held ``version``. Some began earlier."""
        return list(read_trajectories(self._path(version))) if version in self else []

    def latest_before(self, version: int) -> list[Trajectory]:
        """The episodes of the latest stored version before ``version``."""
        for earlier in reversed(range(version)):
            if earlier in self:
                return self.read(earlier)
        return []

    def write(self, version: int, trajectories: Iterable[Trajectory]) -> None:
        write_trajectories(self._path(version), trajectories)

    def prune(self, before: int) -> None:
        """Delete the episodes of all versions under ``before``."""
        for version in range(before):
            self._path(version).unlink(missing_ok=True)

    def _path(self, version: int) -> Path:
        return self._folder / f"version-{version}.jsonl"
