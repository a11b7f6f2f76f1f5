"""A finished episode, format 1. It is also a row that the data reader takes as it is."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedrobust import files
from fedrobust.data.reader import read_samples
from fedrobust.errors import InputError

Role = Literal["planner", "executor", "reviewer"]
Outcome = Literal["planned", "followed", "outvoted", "unused", "silent"]


class Proposed(BaseModel):
    """A call that a member would make."""

    name: str
    arguments: Any


class Contribution(BaseModel):
    """What one member of a team said before a step, and what came of it."""

    step: int = Field(ge=0)
    member: str
    role: Role
    message: str = ""
    """What it was told, after the goal."""
    text: str = ""
    """For a member that could not be reached, the cause."""
    calls: list[Proposed] = []
    outcome: Outcome = "unused"

    @property
    def tools(self) -> list[str]:
        return [call.name for call in self.calls]


class Trajectory(BaseModel):
    """A finished episode: its task, its messages and its rewards."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: Literal[1] = 1
    environment: str
    task: int = Field(ge=0)
    held_out: bool
    difficulty: int = Field(ge=1, le=5)
    policy: str
    adapter: str | None = None
    """The hash of the adapter that took the first step."""
    version: int | None = None
    """That adapter's version in its run. Later steps may have come from later versions."""
    ended: Literal["finished", "out of steps"]
    reward: float
    rewards: dict[str, float]
    """By subtask."""
    messages: list[dict[str, Any]]
    tools: list[Any]
    team: list[Contribution] | None = None

    @property
    def success(self) -> bool:
        return self.reward >= 1

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [call["function"] for each in self.messages for call in each.get("tool_calls", ())]

    def to_json(self) -> str:
        alone = {"team"} if self.team is None else None
        return json.dumps(self.model_dump(exclude=alone), ensure_ascii=False)


def leading_subtasks(rewards: Mapping[str, float]) -> int:
    """How many are solved before the first that is not."""
    return len([*takewhile(lambda reward: reward >= 1, rewards.values())])


def write_trajectories(path: Path, trajectories: Iterable[Trajectory]) -> None:
    with files.writing(path) as file:
        file.writelines(f"{each.to_json()}\n".encode() for each in trajectories)


def read_trajectories(path: Path) -> Iterator[Trajectory]:
    for number, row in enumerate(read_samples(path), 1):
        try:
            yield Trajectory.model_validate(
                {**row.columns, "messages": row.messages, "tools": row.tools}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"{path}, row {number}: it is not a trajectory of format 1 ({problem['loc'][0]}: "
                f"{problem['msg']}). Name a file that `env rollout` wrote."
            ) from None
