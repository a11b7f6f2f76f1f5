"""Settings for training an agent, in a simulation or at a node."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict

from fedrobust.agents.environments.base import Difficulty, Flakiness, Length
from fedrobust.agents.environments.named import ENVIRONMENTS, environment
from fedrobust.errors import quote, suggest
from fedrobust.settings import Settings

KEY_VARIABLE = "FEDROBUST_API_KEY"
DEFAULT_MAX_TOKENS = 256


@with_config(ConfigDict(extra="allow"))
class Harder(TypedDict, total=False):
    """Options that replace an environment's own."""

    difficulty: Difficulty
    length: Length
    flakiness: Flakiness


class Agent(Settings):
    """The ``[agent]`` table."""

    environments: list[str] = Field(default_factory=list)
    """Environments, with any options. A simulation deals them out, and a node uses them all."""
    harder: list[Harder] = Field(default_factory=list, max_length=16)
    """Settings of each environment that its expert does not show, such as `[{length = 6}]`."""
    experts: int = Field(64, ge=0, le=100_000)
    """Episodes of the scripted expert that seed each member."""
    seed_rounds: int = Field(4, ge=0)
    """Rounds on the seed alone, before members roll the adapter out."""
    episodes: int = Field(16, ge=0, le=100_000)
    """A member's own episodes in each later round. Up to three batches in four come from them."""
    group: int = Field(1, ge=1)
    """How many of those episodes try each task. Above 1, only tasks that gave trouble teach."""
    retries: int = Field(2, ge=0, le=100)
    """In its own episodes, hide so many mistakes in a row, and busy tools. `0` hides nothing."""
    advantages: bool = False
    """Learn from each episode's reward relative to its group, and not from successes alone."""
    temperature: float = Field(0.7, ge=0, le=10)
    """For a member's own episodes. Tests are greedy."""
    max_staleness: int = Field(1, ge=0)
    """How many versions old the adapter that began an episode may be."""
    curriculum: bool = False
    """Raise `difficulty` after a round with over 75% success, and lower it again under 25%."""
    max_steps: int | None = Field(None, ge=1)
    """Turns in an episode. By default half as many again as the task can need."""
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    """Tokens in a turn."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Episodes under way at once."""
    schemas: bool = False
    """Show the model each tool's whole schema, and not only its name and arguments."""
    keep: int | None = Field(None, ge=1)
    """Keep the trajectories of only this many of the last versions. By default, all."""
    test_episodes: int = Field(40, ge=1, le=100_000)
    """Held-out tasks, shared among the environments."""
    review_episodes: int = Field(0, ge=0, le=1000)
    """A reviewer also rolls out each merge that it scores on this many tasks. A veto takes 5."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        known = Harder.__annotations__
        for key in (key for each in self.harder for key in each if key not in known):
            raise ValueError(f"agent.harder cannot change {quote(key)}. {suggest(key, known)}")
        if self.advantages and self.group < 2:
            raise ValueError(
                "agent.advantages compares tries at a task. Set agent.group to 2 or more."
            )
        if self.episodes % self.group:
            raise ValueError("agent.episodes must be a multiple of agent.group. Change one.")
        return self


def with_absolute_sources(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """``keys``, with each environment's ``source`` made absolute from ``folder``."""

    def anchored(text: object) -> object:
        if not (isinstance(text, str) and (source := getattr(environment(text), "source", None))):
            return text
        path = os.path.abspath(folder / os.path.expanduser(source))  # noqa: PTH100, PTH111
        return ENVIRONMENTS.respelled(text, source=path)

    listed = keys.get("agent.environments")
    listed = [listed] if isinstance(listed, str) else listed
    more = {"agent.environments": list(map(anchored, listed))} if isinstance(listed, list) else {}
    return {**keys, **more}
