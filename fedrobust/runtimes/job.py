"""The settings in ``federation.toml``, called the job: what to train, and where to serve it.

The coordinator reads this file, and tells nodes what they need of it in each task. In gossip,
every peer has a copy.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from fedrobust.federation.defence import Defence
from fedrobust.federation.settings import Gossip, Schedule
from fedrobust.runtimes.sockets import Address
from fedrobust.settings import Settings, load
from fedrobust.training.settings import (
    DEFAULT_MAX_LENGTH,
    DEFAULT_MODEL,
    LoraSettings,
    TrainSettings,
)

JOB_FILE = "federation.toml"

PATHS = ("model.name", "model.adapter", "server.root")
"""Keys that may hold a path, and that have no default path."""

_DEFAULT_PATHS = {
    "server.roster": "roster.json",
    "server.key": "keys/organisation.key",
    "server.certificate": "tls/server.crt",
    "server.private_key": "tls/server.key",
    "server.invitations": "invitations",
}
"""Keys that hold a path, with their defaults. These are relative to the job's file."""


class JobModel(Settings):
    """The ``[model]`` table of a federation's file."""

    name: str = Field(DEFAULT_MODEL, min_length=1)
    revision: str | None = None
    adapter: str | None = None
    max_length: int = Field(DEFAULT_MAX_LENGTH, ge=16)

    @property
    def public_name(self) -> str:
        """The model's name as members are told it. A local folder's full path is not revealed."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name


class ServerSettings(Settings):
    """The ``[server]`` table."""

    listen: Address = "127.0.0.1:8443"
    """Where members connect. `0.0.0.0:8443` accepts them from anywhere."""
    address: Address | None = None
    """What invitations tell members to dial."""
    public_ca: bool = False
    """Members are shown a certificate from a public authority, as by a reverse proxy. Invitations
    then pin none."""
    invitations: str = _DEFAULT_PATHS["server.invitations"]
    """The folder that records invitations."""
    roster: str = _DEFAULT_PATHS["server.roster"]
    """Read again whenever it changes."""
    key: str = _DEFAULT_PATHS["server.key"]
    """The key of the roster's coordinator."""
    certificate: str = _DEFAULT_PATHS["server.certificate"]
    """PEM, with any intermediate certificates after it. Read again whenever it changes."""
    private_key: str = _DEFAULT_PATHS["server.private_key"]
    """The certificate's key."""
    root: str | None = None
    """A file of rows that the coordinator trusts, for `fltrust`. It then trains the model too."""
    metrics: Address | None = None
    """Where Prometheus may read `/metrics`. It has no authentication, so keep it private."""
    keep: int | None = Field(None, ge=1)
    """Keep the updates of only this many of the last merges. By default all are kept, since `audit`
    and `rollback` need them."""


class JobGossip(Gossip):
    """The ``[gossip]`` table of a federation's file."""

    run: str | None = Field(None, min_length=1, max_length=200)
    """A name that these organisations have given to no other run."""


class Job(Settings):
    """All of a federation's file."""

    seed: int = Field(0, ge=0, lt=1 << 63)
    rounds: int = Field(8, ge=1)
    model: JobModel = JobModel()
    lora: LoraSettings = LoraSettings()
    train: TrainSettings = TrainSettings()
    defence: Defence = Defence()
    schedule: Schedule = Schedule()
    gossip: JobGossip = JobGossip()
    server: ServerSettings = ServerSettings()

    @model_validator(mode="after")
    def _require_consistent(self) -> Self:
        if self.model.adapter and self.lora.freeze_a:
            raise ValueError("A deployment cannot freeze the A of model.adapter. Leave one out.")
        return self


def load_job(path: Path, overrides: Mapping[str, Any]) -> Job:
    """Read a federation's file, given its path or its folder, and apply ``overrides``."""
    if path.is_dir():
        path = path / JOB_FILE
    return load(Job, path, overrides, (*PATHS, *_DEFAULT_PATHS), _DEFAULT_PATHS)
