"""A member's file and a peer's file: keys, data, model, and limits on what the node will do.

``member.toml`` is a ``MemberFile``, and ``peer.toml`` is a ``PeerFile``. Most of their keys are the
same, and are declared in ``NodeFile``.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedrobust.agents.settings import Agent, with_absolute_sources
from fedrobust.errors import InputError
from fedrobust.federation.settings import Retention
from fedrobust.member.settings import DataFiles, Keeping, Scoring
from fedrobust.runtimes.job import JOB_FILE
from fedrobust.runtimes.sockets import Address, Proxy
from fedrobust.settings import Settings, load, read_toml
from fedrobust.tracking.settings import Tracked
from fedrobust.training.metrics import known_metric
from fedrobust.training.settings import ModelName, RecordPrivacy, Weights

MEMBER_FILE = "member.toml"
PEER_FILE = "peer.toml"
SECOND_SERVER_FILE = "second-server.toml"
ROSTER = "roster.json"
KEYS = "keys"

_DEFAULT_PATHS = {"roster": ROSTER, "key": f"{KEYS}/node-1.key"}
_DEFAULT_JOB = {"job": JOB_FILE}
_DATA_PATHS = tuple(
    f"data.{key}" for key in ("train", "validation", "test", "unanswered", "checked", "allow")
)
PATHS = (*_DEFAULT_PATHS, *_DATA_PATHS, "authority", "model.name", "privacy.account")


class MemberDataSettings(DataFiles):
    """The ``[data]`` table of a member's file."""

    validation: str | None = None
    """Rows on which to choose the adapter to keep. Without them, another tenth is held out."""
    checked: str | None = None
    """A sheet from `fedrobust spot-check`, with a person's corrections."""
    screen: bool | None = None
    """Screen the rows before training. By default it does, unless `privacy.epsilon` is set."""
    allow: str | None = None
    """An allow-list for screening."""


class MemberModelSettings(Weights, ModelName):
    """The ``[model]`` table of a member's file."""

    checkpointing: bool = False
    """Recompute activations to save memory, even if the coordinator does not ask."""


class MemberDefenceSettings(Keeping):
    """The ``[defence]`` table of a member's file."""

    @property
    def keeps_best(self) -> bool:
        """Whether the member holds out validation rows, on which to choose an adapter."""
        return self.keep_best is not False

    @property
    def writes_personal(self) -> bool:
        return self.keeps_best or bool(self.distil)


class MemberEvaluationSettings(Scoring):
    """The ``[evaluation]`` table of a member's file."""

    @field_validator("metric")
    @classmethod
    def _check_metric(cls, name: str) -> str:
        """A node first scores after the last round, which is too late to learn of a wrong name."""
        return known_metric(name)


class Policy(Settings):
    """The ``[policy]`` table: what this node agrees to do. It declines a task beyond that."""

    max_batches: int = Field(2000, ge=1)
    """The most that `train.steps` times `train.accumulation` may be. The node takes more batches
    in a task only if its own rows need them for `train.epochs`."""
    max_epochs: float = Field(10.0, gt=0)
    """The highest number that `train.epochs` may be."""
    max_batch_size: int = Field(64, ge=1)
    """The most sequences in a batch."""
    max_length: int = Field(8192, ge=16)
    """The most tokens in a sequence."""
    max_rank: int = Field(128, ge=1)
    """The highest rank of an adapter."""
    max_megabytes: int = Field(2000, ge=1)
    """The largest task, with its adapter, that this node downloads."""
    max_updates: int | None = Field(None, ge=1)
    """The most updates that this node sends in a run."""
    report_figures: bool = True
    """Tell the host the number, length and kind of the rows, for the plan, and the loss and exact
    match on the held-out rows. Never under `privacy`."""
    roles: list[Literal["trainer", "rollout", "reviewer", "auditor"]] = Field(
        ["trainer", "rollout", "reviewer", "auditor"], min_length=1
    )
    """What this node may be asked to do. A weak device can be a `reviewer` only. Without
    `rollout`, an agent learns only from its environments' scripted solvers."""
    share_updates: bool = False
    """Let the coordinator show this organisation's updates to other members, who review them."""
    share_signatures: bool = False
    """Under `defence.signatures`, tell the coordinator the first words of what screening suspects.
    Never under `privacy`."""
    max_audit_budget: float = Field(4.0, gt=0)
    """The highest `defence.audit_budget` that this node accepts as an auditor."""


class PrivacySettings(RecordPrivacy):
    """The ``[privacy]`` table of a member's file."""

    account: str | None = None
    """The file that records what has been spent on this member's rows, in all runs. By default it
    is `NAME.privacy.json`, beside the key. Name a new one only for new rows."""
    clip: float | None = Field(None, gt=0)
    """In place of `privacy.epsilon`, hide the whole data set: clip each update's change of the
    factors to this length, and add noise."""
    noise: float = Field(1.0, gt=0)
    """With `privacy.clip`, the noise's standard deviation, as a multiple of it."""
    max_epsilon: float | None = Field(None, gt=0)
    """With `privacy.clip`, stop sending updates rather than spend more than this ε."""

    @property
    def is_on(self) -> bool:
        return bool(self.epsilon or self.clip)


class Dialling(Settings):
    """Who a party is, and how it reaches others."""

    roster: str = _DEFAULT_PATHS["roster"]
    """The roster's file. Any version that lists this node will do."""
    key: str = _DEFAULT_PATHS["key"]
    """The file with this node's private key."""
    proxy: Proxy | None = None
    """A proxy to dial through, as `http://HOST:PORT`. By default, `HTTPS_PROXY` names it."""
    authority: str | None = None
    """A PEM file of certificate authorities to trust: the coordinator's `ca.crt`, and your
    company's too if it inspects TLS. By default, the system's authorities are trusted."""


class SecondServerFile(Dialling):
    """The file that ``join`` reads at a second server."""

    coordinator: Address
    """The coordinator's `HOST:PORT`."""


class NodeFile(Dialling, Tracked):
    """What a member's file and a peer's have in common."""

    metrics: Address | None = None
    """Where Prometheus may read `/metrics`. It has no authentication, so keep it private."""
    data: MemberDataSettings = MemberDataSettings()
    model: MemberModelSettings = MemberModelSettings()
    defence: MemberDefenceSettings = MemberDefenceSettings()
    evaluation: MemberEvaluationSettings = MemberEvaluationSettings()
    policy: Policy = Policy()
    privacy: PrivacySettings = PrivacySettings()
    agent: Agent = Agent()

    @property
    def shares_figures(self) -> bool:
        """Whether the member tells the host any figure that comes from its rows."""
        return self.policy.report_figures and not self.privacy.is_on

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not (self.data.train or self.agent.environments):
            raise ValueError(
                "the key 'data.train' is missing, and a member needs rows. Give --data FILE, add "
                "that key, or set agent.environments."
            )
        return self

    @model_validator(mode="after")
    def _can_use_checks(self) -> Self:
        if self.data.checked and (self.defence.distil is False or not self.defence.writes_personal):
            raise ValueError(
                "Only a member that distils uses data.checked. Leave out defence.distil and "
                "defence.keep_best."
            )
        return self

    @model_validator(mode="after")
    def _can_be_private(self) -> Self:
        incompatible = {
            "agent.environments": self.agent.environments,
            "data.screen": self.data.screen,
            "privacy.clip": self.privacy.clip,
        }
        self.privacy.refuse_dp_sgd_with(incompatible)
        return self


class MemberFile(NodeFile):
    """The file that ``join`` reads."""

    coordinator: Address
    """The coordinator's `HOST:PORT`."""

    @property
    def host(self) -> str | None:
        """The address at which requests to join wait for approval."""
        return self.coordinator


class PeerFile(Retention, NodeFile):
    """The file that ``peer`` reads."""

    job: str = _DEFAULT_JOB["job"]
    """The federation's file, which is the same at every peer."""
    listen: Address | None = None
    """Where others connect, such as `0.0.0.0:7443`. Without it, the peer only dials out."""
    peers: dict[str, Address | list[Address]] = Field(default_factory=dict)
    """The `HOST:PORT` of each organisation that can be dialled, or a list for its nodes."""
    linger: float = Field(300.0, ge=0)
    """Seconds that a finished peer stays online, for peers that do not have the adapter yet."""
    desk: Address | None = None
    """The `HOST:PORT` of the organisation that invites newcomers, for `approve`. `authority`
    must then name that organisation's `ca.crt`."""

    @property
    def host(self) -> str | None:
        """The address at which requests to join wait for approval."""
        return self.desk

    @model_validator(mode="after")
    def _can_be_heard(self) -> Self:
        if not (self.listen or self.peers):
            raise ValueError("This peer could reach nobody. Set listen, or list some [peers].")
        return self

    def addresses(self) -> list[tuple[str, str]]:
        """An (organisation, address) pair for every node that can be dialled."""
        pairs = []
        for organisation, listed in self.peers.items():
            addresses = [listed] if isinstance(listed, str) else listed
            pairs += [(organisation, address) for address in addresses]
        return pairs


def find_settings_file(path: Path) -> Path:
    """Find the settings file in a party's folder. Any other path is the file itself."""
    if not path.is_dir():
        return path
    for name in (PEER_FILE, SECOND_SERVER_FILE):
        if (path / name).exists():
            return path / name
    return path / MEMBER_FILE


def is_peer_file(path: Path) -> bool:
    keys = read_toml(path)
    return "coordinator" not in keys and ("peers" in keys or "listen" in keys)


def load_node_file(path: Path, overrides: Mapping[str, Any] | None = None) -> MemberFile | PeerFile:
    """Load a member's or a peer's file, whichever ``path`` is or holds."""
    file = find_settings_file(path)
    if file.name == SECOND_SERVER_FILE:
        raise InputError(
            f"{path} is a second server's. Its one command is `fedrobust join {path}`."
        )
    if is_peer_file(file):
        return load_peer_file(file, overrides or {})
    return load_member_file(file, overrides or {})


def load_peer_file(path: Path, overrides: Mapping[str, Any]) -> PeerFile:
    default_paths = _DEFAULT_PATHS | _DEFAULT_JOB
    return load(PeerFile, path, overrides, (*PATHS, "job"), default_paths, with_absolute_sources)


def load_second_server_file(path: Path, overrides: Mapping[str, Any]) -> SecondServerFile:
    return load(SecondServerFile, path, overrides, PATHS, _DEFAULT_PATHS)


def load_member_file(path: Path, overrides: Mapping[str, Any]) -> MemberFile:
    return load(MemberFile, path, overrides, PATHS, _DEFAULT_PATHS, with_absolute_sources)
