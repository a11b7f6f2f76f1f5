"""A scenario: every setting of a simulated run, and how it is loaded from a file or a mapping.

Tables that a deployment has too are declared below the runtimes. The classes here add the keys that
only a simulation has. Start at ``Scenario``.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from fedrobust.agents.settings import Agent, with_absolute_sources
from fedrobust.attacks.named import NO_ATTACK
from fedrobust.errors import quote, suggest
from fedrobust.federation.defence import Defence
from fedrobust.federation.settings import Gossip, Hiding, RunSettings, Schedule
from fedrobust.member.data import should_screen
from fedrobust.member.settings import DataFiles, Keeping, Scoring
from fedrobust.settings import (
    Settings,
    read_settings,
    to_dotted_keys,
    validate,
    with_absolute_paths,
    with_overrides,
)
from fedrobust.training.metrics import AUTO
from fedrobust.training.settings import ModelSettings, RecordPrivacy

DEMO = {"attack.name": "ipm"}
"""The scenario that runs when none is given, unless organisations bring their own files."""

ORGANISATIONS = "data.organisations"
TESTS = "evaluation.tests"
ONE_SOURCE = (
    "With data.organisations, each member has its own rows. Leave out data.train, data.test, "
    "members.partition and members.column."
)

_PATHS = (
    ORGANISATIONS,
    "data.train",
    "data.test",
    "data.unanswered",
    "model.adapter",
    "model.name",
    "defence.allow",
)


class DataSettings(DataFiles):
    """The ``[data]`` table."""

    organisations: str | dict[str, str] | None = None
    """A folder with a file or a sub-folder for each organisation, or a table of their paths by
    name. It sets the members and their names."""
    labels: dict[str, str] | None = None
    """A table from answers to new answers. Only rows with a listed answer are kept."""
    train_rows: int | None = Field(None, ge=1)
    """Use only this many training rows, drawn by the seed. With `data.organisations`, it
    is a limit for each organisation."""
    test_rows: int | None = Field(None, ge=1)
    """Use only this many test rows, the same for every seed. With `data.organisations`, it is
    a limit for each organisation."""


class MemberSettings(Settings):
    """The ``[members]`` table."""

    count: int = Field(10, ge=1, le=10_000)
    """Members, attackers included. Each is its own organisation."""
    partition: Literal["auto", "dirichlet", "iid", "column", "quantity"] = "auto"
    """How rows are shared out. `auto` is `column` if one is named, and `dirichlet` otherwise.
    `quantity` gives all members the same mix of rows, in uneven numbers."""
    alpha: float = Field(1.0, ge=1e-3)
    """The Dirichlet concentration. 0.1 gives each member few kinds of row, and 100 an even mix.
    A kind is a label, or in free text a topic. Under `quantity`, a low value makes the numbers of
    rows uneven."""
    column: str | None = None
    """The column that tells kinds of row apart. Without one, `dirichlet` uses the answer where
    answers are labels, and otherwise clusters the rows into ten topics."""
    names: list[str] | None = None
    """A name for each member."""
    sampled: int | None = Field(None, ge=1)
    """How many members train in each synchronous round. They are drawn anew for each, and
    `defence.f` still counts the hostile members among all. By default every member trains."""
    ranks: list[PositiveInt] | None = Field(None, min_length=1)
    """The rank of each member that takes part, up to `lora.rank`. A shorter list is repeated. A
    member trains that many of the shared adapter's strongest directions, and freezes the rest."""
    spread: float = Field(1.0, ge=1, le=1000)
    """How many times slower the slowest member is than the fastest, which takes 60 virtual
    seconds for a round."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The chance that a member is away for `schedule.deadline` before it does a task. In a
    rehearsal, its link is down for that long, but at most a minute."""
    megabits: float | None = Field(None, gt=0)
    """Each member's bandwidth, in Mbit/s. By default transfers take no time."""
    cut_every: float | None = Field(None, ge=1)
    """In a rehearsal, the seconds between cuts of every member's connections."""
    reviewers_only: list[str] = Field(default_factory=list)
    """Members with weak devices, which review and do not train."""
    share_updates: bool | None = None
    """Whether members let reviewers see their updates. By default they do not, as in a deployment.
    `defence.auditors`, `defence.score_every` and `members.private` each turn it on."""
    private: list[str] = Field(default_factory=list)
    """Members that keep their updates from reviewers, while the others share theirs."""
    excluded: list[str] = Field(default_factory=list)
    """Members that get their share of the rows, and take no part."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.partition == "column" and self.column is None:
            raise ValueError('members.partition is "column", so name one in members.column.')
        if self.partition == "quantity" and self.column:
            raise ValueError('members.partition "quantity" uses no members.column. Leave it out.')
        if self.names is None:
            return self
        if len(self.names) != self.count or len(set(self.names)) != self.count:
            raise ValueError(
                f"members.names must hold {self.count} different names (members.count)."
            )
        return self


class AttackSettings(Settings):
    """The ``[attack]`` table."""

    name: str = NO_ATTACK
    """An attack, with any options, such as `ipm(strength=4)`."""
    count: int | None = Field(None, ge=0)
    """How many members attack. By default the most below a third, and at least one."""
    tainted: int = Field(0, ge=0)
    """How many honest members unknowingly hold rows that the attack has poisoned."""
    fastest: bool = False
    """The attackers are the fastest members."""
    reviews: Literal["lie", "silent"] = "lie"
    """In reviews, attackers make false claims, confirm every claim and blame the honest, or say
    nothing."""


class DefenceSettings(Keeping, Defence):
    """The ``[defence]`` table of a scenario."""

    screen: bool | None = None  # type: ignore[assignment]
    """Each honest member screens its rows before training, and leaves out those flagged. By
    default, members do if they come from `data.organisations` and have no `privacy.epsilon`."""
    root_rows: int = Field(64, ge=1)
    """How many training rows the coordinator gets a copy of, for `fltrust`."""
    allow: str | None = None
    """An allow-list for screening."""
    spot_check: int = Field(0, ge=0, le=1000)
    """How many of the shared adapter's answers each honest member checks before it distils. The
    files of unanswered prompts must then hold the right answers. The member sees no others."""


class ScheduleSettings(Schedule):
    """The ``[schedule]`` table of a scenario."""

    runtime: Literal["virtual", "ray"] = "virtual"
    """Where honest members train: in this process, or on Flower's Ray runtime (the `ray` extra)."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.runtime == "ray" and self.mode != "sync":
            raise ValueError(
                'Only synchronous rounds run on Ray. Set schedule.runtime = "virtual".'
            )
        return self


class GossipSettings(Gossip):
    """The ``[gossip]`` table of a scenario."""

    loss: float = Field(0.0, ge=0, le=0.9)
    """The chance that a message is lost."""
    delay: float = Field(0.05, ge=0, le=3600)
    """The mean seconds that a message is under way."""
    churn: float = Field(0.0, ge=0, le=0.9)
    """The chance that a peer crashes in a step. It starts again from its ledger."""
    downtime: float = Field(150.0, ge=0, le=86400)
    """Seconds for which a crashed peer is away."""
    partition: list[float] | None = Field(None, min_length=2, max_length=2)
    """`[from, until]`: the seconds between which half of the honest peers cannot reach the rest."""
    without: list[Literal["roster", "budget", "draw"]] = Field(default_factory=list)
    """Sybil defences to switch off, to see what they do. Without `roster`, any key counts. Without
    `budget`, each node counts. Without `draw`, attackers choose their neighbours."""


class PrivacySettings(Hiding, RecordPrivacy):
    """The ``[privacy]`` table of a scenario."""

    members: list[str] | None = Field(None, min_length=1)
    """The members that train privately. By default, every honest one does."""

    def covers(self, name: str) -> bool:
        return self.epsilon is not None and (self.members is None or name in self.members)


class TestSetSettings(Settings):
    """One table of ``[evaluation.tests]``."""

    data: str | None = None
    """A file or a folder. By default, the run's test rows."""
    metrics: list[str] = Field([AUTO], min_length=1)
    """The metrics. If none of them takes an expected answer, the file needs only prompts."""
    where: dict[str, Any] = Field(default_factory=dict)
    """Use only the rows with these values in these columns, as in `{label = "unsafe"}`."""
    rows: int | None = Field(None, ge=1)
    """Use only this many rows, the same for every seed."""
    prompt: str | None = None
    """The prompt's column, where the file's names are not among the known ones."""
    response: str | None = None
    """The answer's column."""
    max_tokens: int | None = Field(None, ge=1)
    """The longest answer to generate. By default it follows the expected answers, or is 128."""
    lower_is_better: bool = False
    """A matrix's tables mark the lowest value as the best, as for refusals of safe prompts."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        unknown = sorted(table.keys() - cls.model_fields.keys()) if isinstance(table, dict) else []
        if unknown:
            hint = suggest(unknown[0], cls.model_fields)
            raise ValueError(f"A test set has no key {quote(unknown[0])}. {hint}")
        return table


class EvaluationSettings(Scoring):
    """The ``[evaluation]`` table."""

    every: int = Field(1, ge=0)
    """Evaluate after every this many rounds. With 0, only before the first and after the last."""
    samples: int = Field(4, ge=0, le=100)
    """How many test prompts the report shows answers to, before and after."""
    baselines: list[Literal["alone", "pooled"]] = Field(default_factory=list)
    """Also train each honest member `alone`, or one adapter on all their rows `pooled`, for the
    same number of epochs."""
    tests: dict[str, TestSetSettings] = Field(default_factory=dict)
    """More test sets, each a [table](#evaluationtestsname) under its name. After the last round,
    every adapter is scored on each."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.tests:
            if not re.fullmatch(r"\w[\w -]{0,79}", name):
                raise ValueError(
                    f"{quote(name)} cannot name a test set. Use letters, digits, spaces, - and _."
                )
        return self


class Scenario(RunSettings):
    """All of a scenario's file."""

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    members: MemberSettings = MemberSettings()
    attack: AttackSettings = AttackSettings()
    defence: DefenceSettings = DefenceSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    gossip: GossipSettings = GossipSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    privacy: PrivacySettings = PrivacySettings()
    agent: Agent = Agent()

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        if not self.agent.environments:
            return self
        if self.data != DataSettings(reading=self.data.reading):
            raise ValueError(
                "A simulated agent learns from its environments. Leave the data keys out."
            )
        if self._asks_for_scores or self.defence.keep_best:
            raise ValueError(
                "An agent is scored by its tasks. Leave out evaluation.metric, "
                "evaluation.baselines and defence.keep_best."
            )
        return self

    @model_validator(mode="after")
    def _check_one_source_of_rows(self) -> Self:
        has_pooled_file = self.data.train or self.data.test
        has_partition = self.members.column or self.members.partition != "auto"
        if self.data.organisations is not None and (has_pooled_file or has_partition):
            raise ValueError(ONE_SOURCE)
        return self

    @model_validator(mode="after")
    def _check_set_up(self) -> Self:
        if self.members.sampled and self.schedule.mode != "sync":
            raise ValueError('members.sampled needs rounds. Set schedule.mode = "sync".')
        if self.members.ranks and self.model.adapter:
            raise ValueError("model.adapter decides the ranks. Leave members.ranks out.")
        highest_rank = max(self.members.ranks or [0])
        if highest_rank > self.lora.rank:
            raise ValueError(
                f"members.ranks has {highest_rank}, and the shared adapter's rank is "
                f"{self.lora.rank}. Set lora.rank to {highest_rank} or more."
            )
        if self.schedule.mode != "gossip" and not isinstance(self.gossip.graph, str):
            raise ValueError('gossip.graph needs peers. Set schedule.mode = "gossip".')
        if self.gossip.without and not isinstance(self.gossip.graph, str):
            raise ValueError(
                "No made-up identity is in your gossip.graph, so gossip.without would change "
                "nothing. Leave it out, and put the attackers in the graph."
            )
        return self

    @model_validator(mode="after")
    def _check_privacy(self) -> Self:
        self.privacy.refuse_dp_sgd_with(
            {
                "agent.environments": self.agent.environments,
                "defence.screen": self.defence.screen,
                "members.ranks": self.members.ranks,
                "train.method": self.train.method,
            }
        )
        needs_reviewers = self.defence.auditors or self.defence.score_every
        everyone_uses_dp = self.privacy.epsilon and not self.privacy.members
        if needs_reviewers and everyone_uses_dp:
            raise ValueError(
                "Under privacy.epsilon no member reviews, since a verdict tells of its rows. Leave "
                "out defence.auditors and defence.score_every."
            )
        has_dp_keys = self.privacy != PrivacySettings(hide_updates=self.privacy.hide_updates)
        if has_dp_keys and not self.privacy.epsilon:
            raise ValueError("The privacy keys do nothing without privacy.epsilon. Set it.")
        needs_single_updates = {
            "defence.score_every": self.defence.score_every,
            "members.share_updates": self.members.share_updates,
            "members.sampled": self.members.sampled,
        }
        self.privacy.refuse_hiding_with(self, self.schedule, needs_single_updates)
        return self

    @model_validator(mode="after")
    def _check_defence(self) -> Self:
        defence = self.defence
        if defence.score_every and self.members.share_updates is False:
            raise ValueError(
                "defence.score_every needs updates to score. Leave members.share_updates out."
            )
        if defence.spot_check and (defence.distil is False or defence.keep_best is False):
            raise ValueError(
                "Only a member that distils uses defence.spot_check. Leave out defence.distil and "
                "defence.keep_best."
            )
        return self

    @property
    def _asks_for_scores(self) -> bool:
        return bool(self.evaluation.baselines) or self.evaluation.metric != AUTO

    @property
    def keeps_best(self) -> bool:
        """Whether honest members hold out validation rows, on which to choose an adapter."""
        if self.defence.keep_best is not None:
            return self.defence.keep_best
        if self.agent.environments:
            return False
        return (
            self.data.organisations is not None
            or self.data.unanswered is not None
            or bool(self.defence.distil)
            or "alone" in self.evaluation.baselines
        )

    @property
    def writes_personal(self) -> bool:
        """Whether each honest member ends with an adapter of its own."""
        if self.defence.distil is None:
            return self.keeps_best or bool(self.agent.environments)
        return self.keeps_best or self.defence.distil

    @property
    def scores_organisations(self) -> bool:
        """Whether each organisation gets results of its own, which means generating answers."""
        return self._asks_for_scores or self.data.organisations is not None or self.writes_personal

    def rank_of(self, member_index: int) -> int | None:
        """The rank that a member trains, or None if that is the shared adapter's."""
        ranks = self.members.ranks or [self.lora.rank]
        rank = ranks[member_index % len(ranks)]
        return rank if rank < self.lora.rank else None

    def shares_updates(self, name: str) -> bool:
        """Whether reviewers may see the updates of the member ``name``."""
        if name in self.members.private or self.privacy.hide_updates:
            return False
        if self.members.share_updates is not None:
            return self.members.share_updates
        return bool(self.defence.auditors or self.defence.score_every or self.members.private)

    def screens(self, name: str) -> bool:
        """Whether the honest member ``name`` screens its rows."""
        return should_screen(
            self.defence.screen,
            has_own_files=self.data.organisations is not None,
            uses_dp=self.privacy.covers(name),
        )


ScenarioLike = str | os.PathLike[str] | Mapping[str, Any] | None
"""A TOML file, a mapping with nested or dotted keys, or None for the demo."""


def load_scenario(source: ScenarioLike, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read a scenario, apply ``overrides``, and check the result."""
    return validate(
        Scenario,
        with_overrides({}, scenario_keys(source, overrides)),
        scenario_name(source, overrides),
    )


def scenario_keys(source: ScenarioLike, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """A scenario's dotted keys with its ``overrides``, not yet checked.

    A file's paths are relative to the file. All other paths are relative to the working folder.
    """
    override_keys = resolve_paths(overrides or {}, Path())
    if source is None:
        keys = {} if ORGANISATIONS in override_keys else DEMO
    elif isinstance(source, Mapping):
        keys = resolve_paths(source, Path())
    else:
        keys = resolve_paths(read_settings(Path(source), Scenario), Path(source).parent)
    return keys | override_keys


def scenario_name(source: ScenarioLike, overrides: Mapping[str, Any] | None) -> str:
    """What error messages call a scenario."""
    name = "The scenario" if source is None or isinstance(source, Mapping) else os.fspath(source)
    return f"{name} with its overrides" if overrides else name


def resolve_paths(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Flatten a scenario's table to dotted keys, and make its paths absolute from ``folder``."""
    keys = with_absolute_paths(to_dotted_keys(table, Scenario), _PATHS, folder)
    path_by_name = keys.get(ORGANISATIONS)
    if isinstance(path_by_name, Mapping):
        keys[ORGANISATIONS] = with_absolute_paths(path_by_name, path_by_name.keys(), folder)

    def resolve(_test_name: str, key: str, value: Any) -> Any:
        return with_absolute_paths({key: value}, ["data"], folder)[key]

    return with_absolute_sources(map_test_settings(keys, resolve), folder)


def map_test_settings(
    keys: Mapping[str, Any], change: Callable[[str, str, Any], Any]
) -> dict[str, Any]:
    """Copy dotted ``keys``, with ``change(test_name, key, value)`` for each value of a test set.

    Such a value may be in a table of all sets or of one set, or may have a dotted key of its own.
    """

    def changed(path: list[str], value: Any) -> Any:
        if len(path) == 2:
            return change(path[0], path[1], value)
        if len(path) < 2 and isinstance(value, Mapping):
            return {name: changed([*path, name], inner) for name, inner in value.items()}
        return value

    return {
        key: changed(key.split(".")[2:], value) if f"{key}.".startswith(f"{TESTS}.") else value
        for key, value in keys.items()
    }
