"""Turn a federation's job into that of the run which follows a finished one.

The next run starts from the last shared adapter, on the same commit of the base model. Every peer
derives the same job from its own ledger, so peers need no message to agree on it.
"""

from pathlib import Path

from fedrobust.errors import InputError
from fedrobust.federation.outputs import write_outputs
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.folder import WEIGHTS
from fedrobust.progress import Log
from fedrobust.runtimes.job import Job
from fedrobust.settings import with_settings
from fedrobust.training.revisions import FOLDER_REVISION_PREFIX

_RUN_ID_CHARACTERS = 8
_MAX_NAME_CHARACTERS = 150


def read_finished_run(folder: Path) -> History:
    """Return the ledger of the run that the next one goes on from."""
    history = History.find(folder)
    if history is None or not history.finish:
        raise InputError(
            f"The run in {folder} has not finished, so no run can follow it yet. Leave --next out "
            "to resume it."
        )
    return history


def job_after(job: Job, earlier: History, log: Log, adapter: str | None = None) -> Job:
    """Return ``job`` as it is for the run that follows ``earlier``.

    ``adapter`` replaces the last shared adapter as its start, such as a repaired copy of that.
    """
    folder = earlier.store.folder
    if job.lora.freeze_a:
        raise InputError("A run with lora.freeze_a cannot go on from an adapter. Leave that out.")
    if not (folder / ADAPTER / WEIGHTS).exists():
        write_outputs(earlier)
    keys = {"model.adapter": adapter or str((folder / ADAPTER).absolute())}
    revision = earlier.start.identity["model.revision"]
    is_same_model = job.model.name == earlier.start.scenario["model"]["name"]
    if is_same_model and not (job.model.revision or revision.startswith(FOLDER_REVISION_PREFIX)):
        keys["model.revision"] = revision
    if job.gossip.run:
        # A key signs under each name only once.
        name = job.gossip.run[:_MAX_NAME_CHARACTERS]
        keys["gossip.run"] = f"{name}-after-{earlier.start.run[:_RUN_ID_CHARACTERS]}"
    settings = ", ".join(f"{key} = {value!r}" for key, value in keys.items())
    log("plan", f"Going on from {folder}, with {settings}.")
    return with_settings(job, keys, folder)
