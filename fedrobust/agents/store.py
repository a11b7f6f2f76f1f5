"""``TrajectoryStore``: a member's own episodes, in a file for each version."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedrobust import files
from fedrobust.agents.trajectories import Trajectory, read_trajectories, write_trajectories
from fedrobust.errors import InputError


class _Pruned(BaseModel):
    format: Literal[1] = 1
    success: dict[int, float] = {}
    """By version."""


class TrajectoryStore:
    """A version's success rate outlasts its episodes, since the curriculum follows every one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._note = folder, folder / "pruned.json"
        try:
            text = self._note.read_bytes() if self._note.exists() else "{}"
            self._rates = _Pruned.model_validate_json(text).success
        except ValidationError:
            raise InputError(
                f"{self._note} is not a record of pruning, format 1. Restore it, or delete it to "
                "begin the curriculum again."
            ) from None

    def __contains__(self, version: int) -> bool:
        return self._path(version).exists()

    def read(self, version: int) -> list[Trajectory]:
        """The episodes that ended while the member held ``version``."""
        return list(read_trajectories(self._path(version))) if version in self else []

    def before(self, version: int) -> list[Trajectory]:
        """Those of the latest earlier version that has any."""
        return next((self.read(at) for at in reversed(range(version)) if at in self), [])

    def write(self, version: int, trajectories: Iterable[Trajectory]) -> None:
        write_trajectories(self._path(version), trajectories)

    def success(self, version: int) -> float | None:
        if version not in self._rates and (done := self.read(version)):
            self._rates[version] = fmean(each.success for each in done)
        return self._rates.get(version)

    def prune(self, before: int) -> None:
        if old := [version for version in range(before) if version in self]:
            rates = {at: rate for at in range(before) if (rate := self.success(at)) is not None}
            files.write_json(self._note, _Pruned(success=rates).model_dump())
            for version in old:
                self._path(version).unlink()

    def _path(self, version: int) -> Path:
        return self._folder / f"version-{version}.jsonl"
