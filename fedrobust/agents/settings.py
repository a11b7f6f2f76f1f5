"""Settings for training an agent, in a simulation or at a node."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict

from fedrobust.agents.environments.base import Difficulty, Environment, Flakiness, Length
from fedrobust.agents.environments.named import ENVIRONMENTS, environment
from fedrobust.errors import quote, suggest
from fedrobust.ledger.stored_settings import without_removed_keys
from fedrobust.settings import Settings, absolute_path, validate

KEY_VARIABLE = "FEDROBUST_API_KEY"
DEFAULT_MAX_TOKENS = 256
_GROUP = 4
_TASKS_PER_ROUND = 16
_REWARD_DEFAULTS: dict[str, Any] = {"group": _GROUP, "temperature": 1.0, "concurrency": 64}


@with_config(ConfigDict(extra="allow"))
class Harder(TypedDict, total=False):
    """Options that replace an environment's own."""

    difficulty: Difficulty
    length: Length
    flakiness: Flakiness


class Agent(Settings):
    """The ``[agent]`` table. ``suited_to`` changes some defaults."""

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
    """Episodes that a member's agent plays in each later round. From rewards, 16 groups."""
    group: int = Field(1, ge=1)
    """How many of those episodes try the same task. With 1, the agent imitates its successes.
    With more, it learns *from rewards*, by GRPO. That is the default, with 4, if any environment
    lacks tools or an expert. GRPO sets its own steps, and a lower learning rate."""
    retries: int = Field(2, ge=0, le=100)
    """While practising, the agent may take back this many mistakes in a row, and calls to busy
    tools are hidden from it. `0` hides nothing, and nor does GRPO."""
    temperature: float = Field(0.7, ge=0, le=10)
    """The sampling temperature while practising. From rewards, 1. Tests are greedy."""
    max_staleness: int = Field(1, ge=0)
    """Train only on episodes that were begun with an adapter at most this many versions old."""
    max_steps: int | None = Field(None, ge=1)
    """The most turns in an episode. By default 1.5 times as many as the task can need."""
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    """The most tokens in a turn."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Episodes under way at once. From rewards, 64."""
    schemas: bool = False
    """Show the model each tool's whole schema, and not only its name and arguments."""
    keep: int | None = Field(None, ge=1)
    """Keep the trajectories of only this many of the last versions. By default, all."""
    test_episodes: int = Field(40, ge=1, le=100_000)
    """Held-out tasks, shared among the environments."""
    review_episodes: int = Field(0, ge=0, le=1000)
    """A reviewer also plays this many tasks with each merge that it scores. It needs at least 5
    to veto a merge."""

    @model_validator(mode="before")
    @classmethod
    def _without_removed_keys(cls, keys: Any) -> Any:
        """The members' files of a stored rehearsal spell every key out."""
        return without_removed_keys(keys) if isinstance(keys, dict) else keys

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        known = Harder.__annotations__
        unknown = [key for options in self.harder for key in options if key not in known]
        if unknown:
            key = unknown[0]
            raise ValueError(f"agent.harder cannot change {quote(key)}. {suggest(key, known)}")
        if self.episodes % self.group:
            raise ValueError(
                f"Make agent.episodes a multiple of agent.group, which is {self.group}."
            )
        return self

    def suited_to(self, environments: Sequence[Environment]) -> Self:
        """These settings, with GRPO's defaults if the agent must learn from rewards.

        Imitation suits tools that an expert shows. It has nothing to go on without successes.
        """
        if all(environment.has_expert and environment.tools() for environment in environments):
            return self
        defaults = _REWARD_DEFAULTS.copy()
        defaults["episodes"] = _TASKS_PER_ROUND * (self.group if self.group > 1 else _GROUP)
        return validate(type(self), defaults | self.model_dump(exclude_unset=True), "[agent]")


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
