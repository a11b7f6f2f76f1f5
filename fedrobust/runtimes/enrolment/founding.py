"""``fedrobust init``: make the folder from which a federation is hosted."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrobust.errors import InputError
from fedrobust.identity import certificates, keyring
from fedrobust.runtimes import sockets
from fedrobust.runtimes.job import JOB_FILE, PATHS, Job
from fedrobust.settings import validate, with_absolute_paths, with_overrides, write_toml

_CERTIFICATE_DAYS = 365


def found_federation(folder: Path, host_name: str, overrides: Mapping[str, Any]) -> Job:
    """Write the host's key, its TLS certificate and the federation's file. Return the job.

    The federation's file is written last, so a folder that has it is complete.
    """
    job_path = folder / JOB_FILE
    if job_path.exists():
        raise InputError(f"{job_path} exists. Edit it, or name another folder.")
    given_keys = with_absolute_paths(overrides, PATHS, Path())
    given_job = _validated_job(given_keys)

    address = given_job.server.address or given_job.server.listen
    derived_keys = {"server.address": address, "server.listen": sockets.listen_address_for(address)}
    if given_job.schedule.mode == "gossip":
        derived_keys["gossip.run"] = f"{host_name}-{secrets.token_hex(4)}"
    keys = derived_keys | given_keys
    job = _validated_job(keys)

    keyring.initialise(folder / "keys", host_name, nodes=0)
    hostname, _ = sockets.split_address(address)
    distinct_hostnames = list(dict.fromkeys([hostname, "localhost", "127.0.0.1"]))
    certificates.issue(folder / "tls", distinct_hostnames, _CERTIFICATE_DAYS)
    write_toml(job_path, {"model.name": job.model.name} | keys)
    return job


def _validated_job(keys: Mapping[str, Any]) -> Job:
    return validate(Job, with_overrides({}, keys), "init")
