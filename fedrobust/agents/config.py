"""``RolloutConfig``: the options of ``fedrobust env rollout``, and the policy that they describe.

The options are plain data, so that a job can be checked on resuming, or sent to another process.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from fedrobust.agents.context import context_budget
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.episode import DEFAULT_CONTEXT, Episode
from fedrobust.agents.policies import SCRIPTS, Policy, Scripted
from fedrobust.agents.settings import DEFAULT_MAX_TOKENS, KEY_VARIABLE, Agent
from fedrobust.agents.teams.faults import Fault, Faulty
from fedrobust.agents.teams.skills import Skills
from fedrobust.agents.teams.team import Team
from fedrobust.errors import InputError, quote, suggest
from fedrobust.settings import Settings, read_toml, validate, with_absolute_paths
from fedrobust.training.settings import (
    DEFAULT_MAX_LENGTH,
    DEFAULT_MODEL,
    LoraSettings,
    ModelSettings,
)

LOCAL_CONTEXT = context_budget(DEFAULT_MAX_LENGTH)
"""The default context of a local model in tokens, and so of the rows that train one."""
_MAX_TEAM_SIZE = 16
_TRIALS = 12
_FIRST_TRIAL = 1 << 53
"""Trials are tasks that no job can name."""


class PolicyConfig(Settings):
    """The options that choose one policy."""

    policy: str = "expert"
    """A script's name, "model" for a local model, or an endpoint's URL."""
    model: str | None = None
    adapter: str | None = None
    schemas: bool = False
    """Whether a local model is shown the tools' whole schemas."""


class MemberConfig(PolicyConfig):
    """One member of a team: a table in the team's file."""

    key_variable: str = ""
    """The environment variable that holds its endpoint's key. No member is sent another's key."""
    fault: Fault | None = None
    """A fault to give the member, to see how the team copes."""


class RolloutConfig(PolicyConfig):
    """A job's policy or team, and the limits on its episodes."""

    team: dict[str, MemberConfig] | None = None
    fixed_roles: bool = False
    trials: int = Field(_TRIALS, ge=0, le=10_000)
    held_out: bool = False
    temperature: float = Field(0.0, ge=0, le=10)
    context: int | None = Field(None, ge=64)
    max_steps: int | None = Field(None, ge=1)
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)

    @property
    def members(self) -> dict[str, "RolloutConfig"]:
        """For each member of the team, a job with that member's policy and this job's limits."""
        without_team = {"team": None, "fixed_roles": False}
        return {
            name: self.model_copy(update=without_team | _policy_options(member))
            for name, member in (self.team or {}).items()
        }

    @property
    def is_remote(self) -> bool:
        """Whether the policy is an endpoint."""
        return self.policy.startswith(("http://", "https://"))

    @property
    def is_local(self) -> bool:
        """Whether the policy, or that of any member of the team, is a local model."""
        return any(config.policy == "model" for config in (self, *self.members.values()))

    def check_options(self) -> None:
        """Raise ``InputError`` if the options do not go together."""
        if self.team and _policy_options(self) != _policy_options(PolicyConfig()):
            raise InputError(
                "A team takes no --policy, --model, --adapter or --schemas. Set them for each "
                "member, in the team's file."
            )
        if self.fixed_roles and not self.team:
            raise InputError("--fixed-roles is for a team. Give --team.")
        for name, member in self.members.items():
            member._check_policy(f"The team's member {quote(name)}: ", dashes="")
        self._check_policy("", dashes="--")

    def episodes(self, environment: Environment, tasks: Iterable[int]) -> Iterator[Episode]:
        """Yield an episode for each task, with this job's limits."""
        default_budget = LOCAL_CONTEXT if self.is_local else DEFAULT_CONTEXT
        for task in tasks:
            yield Episode(
                environment,
                task,
                held_out=self.held_out,
                budget=self.context or default_budget,
                max_steps=self.max_steps,
            )

    def make_policy(self, environment: Environment, key_variable: str = KEY_VARIABLE) -> Policy:
        """Build the policy or the team. An endpoint's key is read from ``key_variable``."""
        if self.team:
            return self._make_team(self.team, environment)
        if self.policy in SCRIPTS:
            return Scripted(self.policy)
        if not self.is_remote:
            return self._load_local_model()
        from fedrobust.agents.endpoint import Endpoint

        model = self.model or ""
        return Endpoint(self.policy, model, key_variable, self.temperature, self.max_tokens)

    def _check_policy(self, prefix: str, dashes: str) -> None:
        """Messages start with ``prefix``, and put ``dashes`` before the name of an option."""
        known = [*SCRIPTS, "model"]
        if not self.is_remote and self.policy not in known:
            hint = suggest(self.policy, known)
            raise InputError(
                f"{prefix}Unknown policy {quote(self.policy)}. {hint} Or give an endpoint's URL."
            )
        if self.is_remote and not self.model:
            raise InputError(
                f"{prefix}An endpoint needs the name of its model. Give {dashes}model."
            )
        if self.adapter and self.policy != "model":
            raise InputError(
                f"{prefix}{dashes}adapter is for the local model. Give {dashes}policy model."
            )

    def _make_team(self, team: Mapping[str, MemberConfig], environment: Environment) -> Team:
        # Members that differ only in their fault share one policy, and so one loaded model.
        shared_policy = cache(lambda config, key: config.make_policy(environment, key))
        policies = {}
        for name, config in self.members.items():
            policy = shared_policy(config, team[name].key_variable)
            fault = team[name].fault
            policies[name] = Faulty(policy, fault) if fault else policy
        skills = None
        has_kinds = type(environment).kind is not Environment.kind
        if self.trials and has_kinds and not self.fixed_roles:
            training = self.model_copy(update={"held_out": False})
            tasks = range(_FIRST_TRIAL, _FIRST_TRIAL + self.trials)
            skills = Skills(policies, lambda: training.episodes(environment, tasks))
        return Team(policies, fixed=self.fixed_roles, skills=skills)

    def _load_local_model(self) -> Policy:
        """``adapter`` may name a PEFT folder, or a run, whose last version is then used."""
        from fedrobust.agents.local import LocalPolicy  # transformers takes seconds to import
        from fedrobust.ledger.history import History
        from fedrobust.ledger.verification import ADAPTER
        from fedrobust.training.learner import Learner
        from fedrobust.training.lora import read_start_adapter

        adapter, version = self.adapter, None
        run = History.find(Path(adapter)) if adapter else None
        if run:
            adapter, version = str(run.store.folder / ADAPTER), len(run.rounds)
        name = self.model
        if adapter and not name:
            name = read_start_adapter(adapter).base_model
        # This is the inverse of ``context_budget``.
        max_length = 4 * self.context // 3 if self.context else DEFAULT_MAX_LENGTH

        model = ModelSettings(name=name or DEFAULT_MODEL, adapter=adapter, max_length=max_length)
        learner = Learner(model, LoraSettings())
        settings = Agent(max_tokens=self.max_tokens, schemas=self.schemas)
        policy = LocalPolicy(learner, settings, self.temperature)
        return policy.with_adapter(learner.initial(0), version)


def read_team(team: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, MemberConfig]:
    """Read a team from a TOML file or a mapping, with a table for each member.

    In a file, the paths of adapters are relative to that file.
    """
    if isinstance(team, Mapping):
        source = "The team"
        folder = Path()
        tables = team
    else:
        source = str(team)
        folder = Path(team).parent
        tables = read_toml(Path(team))

    for name, table in tables.items():
        if not isinstance(table, Mapping):
            raise InputError(
                f"{source}: {quote(name)} is not in a member's table. Add [name] above it."
            )
    if not 2 <= len(tables) <= _MAX_TEAM_SIZE:
        raise InputError(
            f"{source} has {len(tables)} member(s). Give it a table, such as [acme], for each of "
            f"2 to {_MAX_TEAM_SIZE}."
        )
    members = {}
    for name, table in tables.items():
        options = with_absolute_paths(table, ["adapter"], folder)
        members[name] = validate(MemberConfig, options, f"{source}, {quote(name)}")
    return members


def _policy_options(config: PolicyConfig) -> dict[str, Any]:
    """Only the options that ``PolicyConfig`` itself declares."""
    return config.model_dump(include=set(PolicyConfig.model_fields))
