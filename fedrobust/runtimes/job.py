"""The settings in ``federation.toml``, called the job: what to train, and where to serve it.

The coordinator reads this file, and tells nodes what they need of it in each task. In gossip,
every peer has a copy.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from fedrobust.federation.defence import Defence
from fedrobust.federation.settings import Gossip, Hiding, Retention, RunSettings, Schedule
from fedrobust.runtimes.sockets import Address
from fedrobust.settings import load
from fedrobust.training.settings import TunedModel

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

ALL_PATHS = (*PATHS, *_DEFAULT_PATHS)


class JobModel(TunedModel):
    """The ``[model]`` table of a federation's file."""

    @property
    def public_name(self) -> str:
        """The model's name as members are told it. A local folder's full path is not revealed."""
        return Path(self.name).name if Path(self.name).is_absolute() else self.name


class ServerSettings(Retention):
    """The ``[server]`` table."""

    listen: Address = "127.0.0.1:8443"
    """Where members connect. `0.0.0.0:8443` accepts them from anywhere."""
    address: Address | None = None
    """The address that invitations tell members to connect to."""
    public_ca: bool = False
    """Set this if members see a certificate from a public authority, as behind a reverse proxy.
    Invitations then do not pin the host's own authority."""
    invitations: str = _DEFAULT_PATHS["server.invitations"]
    """The folder that records invitations."""
    roster: str = _DEFAULT_PATHS["server.roster"]
    """The roster's file. It is read again whenever it changes."""
    key: str = _DEFAULT_PATHS["server.key"]
    """The file with the coordinator's private key."""
    certificate: str = _DEFAULT_PATHS["server.certificate"]
    """The TLS certificate, as PEM, with any intermediate certificates after it. It is read again
    whenever it changes."""
    private_key: str = _DEFAULT_PATHS["server.private_key"]
    """The TLS certificate's private key."""
    root: str | None = None
    """A file of rows that the coordinator trusts, for `fltrust`. The coordinator then trains on
    them."""
    metrics: Address | None = None
    """Where Prometheus may read `/metrics`. It has no authentication, so keep it private."""


class JobGossip(Gossip):
    """The ``[gossip]`` table of a federation's file."""

    run: str | None = Field(None, min_length=1, max_length=200)
    """A name for this gossip run. These organisations must never have used it before."""


class Job(RunSettings):
    """All of a federation's file."""

    model: JobModel = JobModel()
    defence: Defence = Defence()
    schedule: Schedule = Schedule()
    gossip: JobGossip = JobGossip()
    privacy: Hiding = Hiding()
    server: ServerSettings = ServerSettings()

    @model_validator(mode="after")
    def _require_consistent(self) -> Self:
        if self.model.adapter and self.lora.freeze_a:
            raise ValueError("A deployment cannot freeze the A of model.adapter. Leave one out.")
        scores_updates = {"defence.score_every": self.defence.score_every}
        self.privacy.refuse_hiding_with(self, self.schedule, scores_updates)
        return self


def load_job(path: Path, overrides: Mapping[str, Any]) -> Job:
    """Read a federation's file, given its path or its folder, and apply ``overrides``."""
    if path.is_dir():
        path = path / JOB_FILE
    return load(Job, path, overrides, ALL_PATHS, _DEFAULT_PATHS)
