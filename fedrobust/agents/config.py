"""A job of rollouts, as plain settings, so that it can be resumed or sent to another process."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from fedrobust.agents.context import budget_within
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.episode import DEFAULT_CONTEXT, Episode
from fedrobust.agents.policies import SCRIPTS, Policy, Scripted
from fedrobust.agents.settings import DEFAULT_MAX_TOKENS, KEY_VARIABLE, Agent
from fedrobust.agents.teams.faults import Fault, Faulty
from fedrobust.agents.teams.team import Team
from fedrobust.errors import InputError, quote, suggest
from fedrobust.settings import Settings, read_toml, validate, with_absolute_paths
from fedrobust.training.settings import (
    DEFAULT_MAX_LENGTH,
    DEFAULT_MODEL,
    LoraSettings,
    ModelSettings,
)

LOCAL_CONTEXT = budget_within(DEFAULT_MAX_LENGTH)
"""The context of a local model, and so of the rows that train one, unless another is given."""
_MOST_MEMBERS = 16


class PolicyConfig(Settings):
    """What takes an agent's turns."""

    policy: str = "expert"
    model: str | None = None
    adapter: str | None = None
    schemas: bool = False


class MemberConfig(PolicyConfig):
    """One member of a team."""

    key_variable: str = ""
    """The environment variable with its endpoint's key. No member is sent another's."""
    fault: Fault | None = None


class RolloutConfig(PolicyConfig):
    """A job's policy or team, and its limits."""

    team: dict[str, MemberConfig] | None = None
    fixed_roles: bool = False
    held_out: bool = False
    temperature: float = Field(0.0, ge=0, le=10)
    context: int | None = Field(None, ge=64)
    max_steps: int | None = Field(None, ge=1)
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)

    @property
    def is_remote(self) -> bool:
        return self.policy.startswith(("http://", "https://"))

    @property
    def members(self) -> dict[str, "RolloutConfig"]:
        """Each as a job of its own, with this one's limits."""
        return {
            name: self.model_copy(update={"team": None, "fixed_roles": False} | _policy_keys(own))
            for name, own in (self.team or {}).items()
        }

    @property
    def is_local(self) -> bool:
        return any(each.policy == "model" for each in (self, *self.members.values()))

    def require_sense(self) -> None:
        if self.team and _policy_keys(self) != _policy_keys(PolicyConfig()):
            raise InputError(
                "A team takes no --policy, --model, --adapter or --schemas. Set them for each "
                "member, in the team's file."
            )
        if self.fixed_roles and not self.team:
            raise InputError("--fixed-roles is for a team. Give --team.")
        for name, member in self.members.items():
            member._require_policy(f"The team's member {quote(name)}: ", dashes="")
        self._require_policy("", dashes="--")

    def _require_policy(self, where: str, dashes: str) -> None:
        if not (self.is_remote or self.policy in (known := [*SCRIPTS, "model"])):
            hint = suggest(self.policy, known)
            raise InputError(
                f"{where}Unknown policy {quote(self.policy)}. {hint} Or give an endpoint's URL."
            )
        if self.is_remote and not self.model:
            raise InputError(f"{where}An endpoint needs the name of its model. Give {dashes}model.")
        if self.adapter and self.policy != "model":
            raise InputError(
                f"{where}{dashes}adapter is for the local model. Give {dashes}policy model."
            )

    def episodes(self, environment: Environment, tasks: Iterable[int]) -> Iterator[Episode]:
        usual = LOCAL_CONTEXT if self.is_local else DEFAULT_CONTEXT
        for task in tasks:
            yield Episode(
                environment, task, self.held_out, None, 0, self.context or usual, self.max_steps
            )

    def made_policy(self, key_variable: str = KEY_VARIABLE) -> Policy:
        if self.team:
            return Team(dict(self._made_members(self.team)), fixed=self.fixed_roles)
        if self.policy in SCRIPTS:
            return Scripted(self.policy)
        if not self.is_remote:
            return self._local()
        from fedrobust.agents.endpoint import Endpoint

        name = self.model or ""
        return Endpoint(self.policy, name, key_variable, self.temperature, self.max_tokens)

    def _made_members(self, team: Mapping[str, MemberConfig]) -> Iterator[tuple[str, Policy]]:
        """Members that differ only in their fault share one policy, and so one loaded model."""
        made = cache(RolloutConfig.made_policy)
        for name, member in self.members.items():
            policy, fault = made(member, team[name].key_variable), team[name].fault
            yield name, Faulty(policy, fault) if fault else policy

    def _local(self) -> Policy:
        from fedrobust.agents.local import Local  # transformers takes seconds to import
        from fedrobust.ledger.history import History
        from fedrobust.ledger.verification import ADAPTER
        from fedrobust.training.learner import Learner
        from fedrobust.training.lora import read_start

        run = History.find(Path(self.adapter)) if self.adapter else None
        adapter = str(run.store.folder / ADAPTER) if run else self.adapter
        name = self.model or (adapter and read_start(adapter).base_model) or DEFAULT_MODEL
        length = 4 * self.context // 3 if self.context else DEFAULT_MAX_LENGTH
        learner = Learner(
            ModelSettings(name=name, adapter=adapter, max_length=length), LoraSettings()
        )
        settings = Agent(max_tokens=self.max_tokens, schemas=self.schemas)
        version = len(run.rounds) if run else None
        return Local(learner, settings, self.temperature).with_adapter(learner.initial(0), version)


def read_team(team: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, MemberConfig]:
    """A TOML file or a mapping, with a table for each member. Adapters are relative to the file."""
    if isinstance(team, Mapping):
        source, folder, tables = "The team", Path(), team
    else:
        source, folder, tables = str(team), Path(team).parent, read_toml(Path(team))
    for name in (name for name, own in tables.items() if not isinstance(own, Mapping)):
        raise InputError(
            f"{source}: {quote(name)} is not in a member's table. Add [name] above it."
        )
    if not 2 <= len(tables) <= _MOST_MEMBERS:
        raise InputError(
            f"{source} has {len(tables)} member(s). Give it a table, such as [acme], for each of "
            f"2 to {_MOST_MEMBERS}."
        )
    return {
        name: validate(
            MemberConfig, with_absolute_paths(own, ["adapter"], folder), f"{source}, {quote(name)}"
        )
        for name, own in tables.items()
    }


def _policy_keys(config: PolicyConfig) -> dict[str, Any]:
    return config.model_dump(include=set(PolicyConfig.model_fields))
