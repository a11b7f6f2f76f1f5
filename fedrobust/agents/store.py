"""``TrajectoryStore``: a member's own episodes on disk, in one file for each adapter version."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedrobust import files
from fedrobust.agents.trajectories import Trajectory, read_trajectories, write_trajectories
from fedrobust.errors import InputError


class _Pruned(BaseModel):
    """The content of ``pruned.json``."""

    format: Literal[1] = 1
    success: dict[int, float] = {}
    """The success rate of each version whose episodes have been deleted."""


class TrajectoryStore:
    """A folder of ``version-N.jsonl`` files.

    Old files can be pruned. Their success rates are kept, since the curriculum needs all of them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pruned_path = folder / "pruned.json"
        try:
            text = self._pruned_path.read_bytes() if self._pruned_path.exists() else "{}"
            self._success_rates = _Pruned.model_validate_json(text).success
        except ValidationError:
            raise InputError(
                f"{self._pruned_path} is not a record of pruning, format 1. Restore it, or delete "
                "it to begin the curriculum again."
            ) from None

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

    def success_rate(self, version: int) -> float | None:
        """The share of a version's episodes that succeeded, or None if it had none."""
        if version not in self._success_rates:
            successes = [trajectory.success for trajectory in self.read(version)]
            if successes:
                self._success_rates[version] = fmean(successes)
        return self._success_rates.get(version)

    def prune(self, before: int) -> None:
        """Delete the episodes of all versions under ``before``, and keep their success rates."""
        old_versions = [version for version in range(before) if version in self]
        if not old_versions:
            return
        rates = {}
        for version in range(before):
            rate = self.success_rate(version)
            if rate is not None:
                rates[version] = rate
        files.write_json(self._pruned_path, _Pruned(success=rates).model_dump())
        for version in old_versions:
            self._path(version).unlink()

    def _path(self, version: int) -> Path:
        return self._folder / f"version-{version}.jsonl"
