"""Begin a peer's ledger, or resume it, under a run that every peer names alike."""

import json
from pathlib import Path

from fedrobust import files
from fedrobust.deployment import opening
from fedrobust.deployment.job import Job
from fedrobust.deployment.log import Log
from fedrobust.errors import InputError, StorageError
from fedrobust.ledger.history import History
from fedrobust.ledger.store import DATABASE
from fedrobust.membership.keyring import NodeKey
from fedrobust.membership.keys import digest
from fedrobust.membership.roster import Roster


def open_peer_ledger(
    job: Job,
    planned: list[str],
    folder: Path,
    roster: Roster,
    key: NodeKey,
    key_path: Path,
    log: Log,
) -> History:
    """A second folder for one run would sign its steps again, and that is equivocation.

    So the runs that a key has begun are listed beside it.
    """
    listing, name = (
        key_path.with_suffix(".runs"),
        digest(f"{key.signer.public} {job.gossip.run}".encode()),
    )
    listed = listing.is_file() and name in listing.read_text(errors="replace").split()
    if listed and not (folder / DATABASE).exists():
        raise InputError(
            f"{key_path} has already signed in the run {job.gossip.run!r}, and {folder} does "
            "not hold what it signed. Name that run's folder. For a new run, change gossip.run. "
            "If the folder is lost, rejoin with new keys through `fedrobust roster rotate`."
        )
    shared = (
        [opening.identity(job), job.defence.f, roster.id]
        if not (folder / DATABASE).exists()
        else []
    )
    run = digest(json.dumps(shared, sort_keys=True).encode())[:32]
    history = opening.open_ledger(job, planned, folder, roster, key.signer, run=run, peer=key.name)
    if (history.start.peer, history.start.coordinator) != (key.name, key.signer.public):
        raise InputError(f"{folder} was not written with {key_path}. Name another folder.")
    if not listed:
        try:
            files.append(listing, f"{name}\n".encode())
        except StorageError:
            log(
                "unlisted", f"Cannot write {listing}. Never begin this run again in another folder."
            )
    return history
