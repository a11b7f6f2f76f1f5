"""A member's file: its keys, its data, its model, and what it will not be asked to do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedrobust.agents.settings import Agent, with_absolute_sources
from fedrobust.data.reader import Columns
from fedrobust.runtimes.job import JOB_FILE
from fedrobust.runtimes.sockets import Address, Proxy
from fedrobust.settings import Settings, load, read_toml
from fedrobust.training.metrics import AUTO, known_metric
from fedrobust.training.settings import DEFAULT_MODEL, RecordPrivacy, Weights

MEMBER_FILE, PEER_FILE, ROSTER, KEYS = "member.toml", "peer.toml", "roster.json", "keys"

_DEFAULT_PATHS = {"roster": ROSTER, "key": f"{KEYS}/node-1.key"}
_DEFAULT_JOB = {"job": JOB_FILE}
_DATA_PATHS = tuple(
    f"data.{key}" for key in ("train", "validation", "test", "unanswered", "checked", "allow")
)
PATHS = (*_DEFAULT_PATHS, *_DATA_PATHS, "authority", "model.name", "privacy.account")


class OwnData(Columns):
    """The ``[data]`` table of a member's file."""

    train: str | None = None
    """A data file or folder. Only a node with `agent.environments` can do without."""
    test: str | None = None
    """Held-out rows. Without them, about a tenth of the rows, and at most 100, are held out."""
    validation: str | None = None
    """Rows on which to choose the adapter to keep. Without them, another tenth is held out."""
    unanswered: str | None = None
    """Traffic: prompts that this member is really asked, with no answers. The shared adapter
    answers them, and `personal/` learns from that. Without any, it learns less from the others."""
    checked: str | None = None
    """A sheet from `fedrobust spot-check`, with a person's corrections."""
    screen: bool | None = None
    """Screen the rows before training. By default it does, unless `privacy.epsilon` is set."""
    allow: str | None = None
    """An allow-list for screening."""


class OwnModel(Weights):
    """The ``[model]`` table of a member's file."""

    name: str = Field(DEFAULT_MODEL, min_length=1)
    """The only model that this node will load. It must be the coordinator's."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    checkpointing: bool = False
    """Recompute activations to save memory, even if the coordinator does not ask."""


class OwnDefence(Settings):
    """The ``[defence]`` table of a member's file."""

    keep_best: bool = True
    """Set validation rows aside, and after the run write this member's own adapter, `personal/`."""
    distil: bool | None = None
    """Keep only an adapter that this node has trained from the base model, on the shared adapter's
    answers or alone. By default it does. With `false`, `personal/` may be the shared adapter,
    with any backdoor in it."""

    @property
    def writes_personal(self) -> bool:
        return self.keep_best or bool(self.distil)


class OwnEvaluation(Settings):
    """The ``[evaluation]`` table of a member's file."""

    metric: Annotated[str, AfterValidator(known_metric)] = AUTO
    """What scores the candidates for `personal/`. `auto` chooses from this member's answers."""


class Policy(Settings):
    """The ``[policy]`` table."""

    max_batches: int = Field(2000, ge=1)
    """In one task: `train.steps` times `train.accumulation`."""
    max_batch_size: int = Field(64, ge=1)
    """Sequences in a batch."""
    max_length: int = Field(8192, ge=16)
    """Tokens in a sequence."""
    max_rank: int = Field(128, ge=1)
    """The adapter's rank."""
    max_megabytes: int = Field(2000, ge=1)
    """The size of a task."""
    max_updates: int | None = Field(None, ge=1)
    """How many updates this node sends in a run."""
    report_figures: bool = True
    """Tell the coordinator the loss and exact match on the held-out rows. Never under `privacy`."""
    roles: list[Literal["trainer", "rollout", "reviewer", "auditor"]] = Field(
        ["trainer", "rollout", "reviewer", "auditor"], min_length=1
    )
    """What this node may be asked to do. A weak device can be a `reviewer` only. A trainer that is
    no `rollout` worker learns from its seed alone."""
    share_updates: bool = False
    """Let the coordinator show this organisation's updates to other members, who review them."""
    share_signatures: bool = False
    """Under `defence.signatures`, tell the coordinator the first words of what screening suspects.
    Never under `privacy`."""
    max_audit_budget: float = Field(4.0, gt=0)
    """The most that an auditor's search may be scaled by."""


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
    """With `privacy.clip`, stop rather than spend more."""

    @property
    def is_on(self) -> bool:
        return bool(self.epsilon or self.clip)


class NodeFile(Settings):
    """What a member's file and a peer's have in common."""

    roster: str = _DEFAULT_PATHS["roster"]
    """Any version that lists this node."""
    key: str = _DEFAULT_PATHS["key"]
    """This node's key."""
    proxy: Proxy | None = None
    """A proxy to dial through, as `http://HOST:PORT`. By default, `HTTPS_PROXY` names it."""
    authority: str | None = None
    """The coordinator's `ca.crt`, followed by your company's if that inspects TLS. Without it, the
    system's authorities are trusted."""
    data: OwnData = OwnData()
    model: OwnModel = OwnModel()
    defence: OwnDefence = OwnDefence()
    evaluation: OwnEvaluation = OwnEvaluation()
    policy: Policy = Policy()
    privacy: PrivacySettings = PrivacySettings()
    agent: Agent = Agent()

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not (self.data.train or (self.agent.environments and self.agent.experts)):
            raise ValueError("the key 'data.train' is missing. Add it, or set agent.environments.")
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
        uncovered = {"agent.environments": self.agent.environments, "data.screen": self.data.screen}
        self.privacy.require_alone(uncovered | {"privacy.clip": self.privacy.clip})
        return self


class MemberFile(NodeFile):
    """The file that ``join`` reads."""

    coordinator: Address
    """The coordinator's `HOST:PORT`."""

    @property
    def host(self) -> str | None:
        return self.coordinator


class PeerFile(NodeFile):
    """The file that ``peer`` reads."""

    job: str = _DEFAULT_JOB["job"]
    """The federation's file, which is the same at every peer."""
    listen: Address | None = None
    """Where others connect, such as `0.0.0.0:7443`. Without it, the peer only dials out."""
    peers: dict[str, Address | list[Address]] = Field(default_factory=dict)
    """The `HOST:PORT` of each organisation that can be dialled, or a list for its nodes."""
    linger: float = Field(300.0, ge=0)
    """Seconds for which a finished peer stays for those that do not have the adapter yet."""
    keep: int | None = Field(None, ge=1)
    """Keep the updates of only this many of the last merges. By default all are kept, since `audit`
    and `rollback` need them."""
    desk: Address | None = None
    """The `HOST:PORT` of whoever invites newcomers, for `approve`. `authority` is then theirs."""

    @property
    def host(self) -> str | None:
        return self.desk

    @model_validator(mode="after")
    def _can_be_heard(self) -> Self:
        if not (self.listen or self.peers):
            raise ValueError("This peer could reach nobody. Set listen, or list some [peers].")
        return self

    def addresses(self) -> list[tuple[str, str]]:
        listed = {name: [own] if isinstance(own, str) else own for name, own in self.peers.items()}
        return [(name, address) for name, own in listed.items() for address in own]


def own_file(path: Path) -> Path:
    """``path``, or the member's or peer's file in it."""
    if not path.is_dir():
        return path
    return path / (PEER_FILE if (path / PEER_FILE).exists() else MEMBER_FILE)


def is_peer_file(path: Path) -> bool:
    keys = read_toml(path)
    return "coordinator" not in keys and ("peers" in keys or "listen" in keys)


def load_own_file(path: Path) -> MemberFile | PeerFile:
    file = own_file(path)
    return (load_peer_file if is_peer_file(file) else load_member_file)(file, {})


def load_peer_file(path: Path, overrides: Mapping[str, Any]) -> PeerFile:
    return load(
        PeerFile,
        path,
        overrides,
        (*PATHS, "job"),
        _DEFAULT_PATHS | _DEFAULT_JOB,
        with_absolute_sources,
    )


def load_member_file(path: Path, overrides: Mapping[str, Any]) -> MemberFile:
    return load(MemberFile, path, overrides, PATHS, _DEFAULT_PATHS, with_absolute_sources)
