"""Settings for training an agent, in a simulation or at a node."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict

from fedrobust.agents.environments.base import Difficulty, Flakiness, Length
from fedrobust.agents.environments.named import ENVIRONMENTS, environment
from fedrobust.errors import quote, suggest
from fedrobust.settings import Settings, absolute_path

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
    """Environments, with any options. A simulation shares them out among its members. A real
    member uses all that it lists."""
    harder: list[Harder] = Field(default_factory=list, max_length=16)
    """Harder settings at which the agent practises, and for which it gets no expert's episodes.
    For example, `[{length = 6}]`."""
    experts: int = Field(64, ge=0, le=100_000)
    """How many episodes of the scripted expert each member starts with."""
    seed_rounds: int = Field(4, ge=0)
    """Rounds that train on the expert's episodes alone, before the agent plays its own."""
    episodes: int = Field(16, ge=0, le=100_000)
    """Episodes that a member's agent plays in each later round. Up to three training batches in
    four come from them."""
    group: int = Field(1, ge=1)
    """How many of those episodes try the same task. Above 1, the agent learns only from tasks
    that gave it trouble."""
    retries: int = Field(2, ge=0, le=100)
    """While practising, the agent may take back this many mistakes in a row, and calls to busy
    tools are hidden from it. `0` hides nothing."""
    advantages: bool = False
    """Learn from each episode's reward relative to its group, and not from successes alone."""
    temperature: float = Field(0.7, ge=0, le=10)
    """The sampling temperature while practising. Tests are greedy."""
    max_staleness: int = Field(1, ge=0)
    """Train only on episodes that were begun with an adapter at most this many versions old."""
    curriculum: bool = False
    """Raise `difficulty` after a round with over 75% success, and lower it again under 25%."""
    max_steps: int | None = Field(None, ge=1)
    """The most turns in an episode. By default 1.5 times as many as the task can need."""
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    """The most tokens in a turn."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Episodes under way at once."""
    schemas: bool = False
    """Show the model each tool's whole schema, and not only its name and arguments."""
    keep: int | None = Field(None, ge=1)
    """Keep the trajectories of only this many of the last versions. By default, all."""
    test_episodes: int = Field(40, ge=1, le=100_000)
    """Held-out tasks, shared among the environments."""
    review_episodes: int = Field(0, ge=0, le=1000)
    """A reviewer also plays this many tasks with each merge that it scores. It needs at least 5
    to veto a merge."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        known = Harder.__annotations__
        unknown = [key for options in self.harder for key in options if key not in known]
        if unknown:
            key = unknown[0]
            raise ValueError(f"agent.harder cannot change {quote(key)}. {suggest(key, known)}")
        if self.advantages and self.group < 2:
            raise ValueError(
                "agent.advantages compares tries at a task. Set agent.group to 2 or more."
            )
        if self.episodes % self.group:
            raise ValueError("agent.episodes must be a multiple of agent.group. Change one.")
        return self


def with_absolute_sources(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Copy dotted ``keys``, and make each environment's ``source`` absolute from ``folder``."""
    listed = keys.get("agent.environments")
    if isinstance(listed, str):
        listed = [listed]
    if not isinstance(listed, list):
        return dict(keys)
    return {**keys, "agent.environments": [_with_absolute_source(item, folder) for item in listed]}


def _with_absolute_source(spelling: object, folder: Path) -> object:
    """Rewrite a spelling such as ``research(source=docs)``. Validation refuses what is no text."""
    if not isinstance(spelling, str):
        return spelling
    source = getattr(environment(spelling), "source", None)
    if not source:
        return spelling
    return ENVIRONMENTS.with_options(spelling, source=absolute_path(source, folder))
