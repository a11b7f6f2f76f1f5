"""``Trajectory``: a finished episode, as it is stored in a JSON Lines file (format 1).

Each line is also a row that the data reader accepts, so such a file can be trained on directly.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedrobust import files
from fedrobust.data.reader import read_samples
from fedrobust.errors import InputError

Role = Literal["planner", "executor", "reviewer"]
Outcome = Literal["planned", "followed", "outvoted", "unused", "silent"]


class ProposedCall(BaseModel):
    """A tool call that a member of a team would make."""

    name: str
    arguments: Any


class Contribution(BaseModel):
    """What one member of a team answered when it was asked before a step, and what came of it."""

    step: int = Field(ge=0)
    member: str
    role: Role
    message: str = ""
    """What the member was told, after the goal."""
    text: str = ""
    """What the member said. If it could not be reached, this is the error."""
    calls: list[ProposedCall] = []
    outcome: Outcome = "unused"

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the member would call."""
        return [call.name for call in self.calls]


class Trajectory(BaseModel):
    """A finished episode: its task, its messages and its rewards."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format: Literal[1] = 1
    environment: str
    """The environment's name with its options, such as ``coding(length=3)``."""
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
    """The reward of the whole episode, which is 1 for a success."""
    rewards: dict[str, float]
    """Each subtask's reward, in the order in which the subtasks are solved."""
    messages: list[dict[str, Any]]
    tools: list[Any]
    team: list[Contribution] | None = None
    """If a team took the turns, everything that its members said."""

    @property
    def success(self) -> bool:
        return self.reward >= 1

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The name and arguments of every tool call, in order."""
        return [call for message in self.messages for call in calls_in(message)]

    def to_json(self) -> str:
        """One line of a file. The key ``team`` is there only for a team."""
        exclude = {"team"} if self.team is None else None
        return json.dumps(self.model_dump(exclude=exclude), ensure_ascii=False)


def calls_in(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The ``name`` and ``arguments`` of each tool call in ``message``."""
    return [call["function"] for call in message.get("tool_calls", ())]


def count_leading_solved(rewards: Mapping[str, float]) -> int:
    """How many subtasks are solved before the first that is not."""
    count = 0
    for reward in rewards.values():
        if reward < 1:
            break
        count += 1
    return count


def write_trajectories(path: Path, trajectories: Iterable[Trajectory]) -> None:
    with files.writing(path) as file:
        file.writelines(f"{trajectory.to_json()}\n".encode() for trajectory in trajectories)


def read_trajectories(path: Path) -> Iterator[Trajectory]:
    """Yield a file's trajectories. Raise ``InputError`` at the first row that is not one."""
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
