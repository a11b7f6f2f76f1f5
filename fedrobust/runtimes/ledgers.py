"""Begin or resume the ledger of a server or a peer. That takes no weights and no data."""

import json
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.data.chat.template import FALLBACK_TEMPLATE
from fedrobust.data.tokens import Encoder
from fedrobust.errors import InputError, StorageError
from fedrobust.federation.outputs import begin_ledger, require_unused
from fedrobust.identity.keyring import NodeKey
from fedrobust.identity.roster import Roster
from fedrobust.identity.signing import Signer, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import MemberEntry
from fedrobust.ledger.resuming import HASHED, PLANNED, recorded_plan, require_same
from fedrobust.ledger.store import DATABASE
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.progress import Log
from fedrobust.review.roles import draw
from fedrobust.runtimes.job import Job
from fedrobust.settings import changed, dotted, fields, given
from fedrobust.training.objectives import objective_for
from fedrobust.training.planning import ModelSize, plan
from fedrobust.training.revisions import folder_hash, revision_of

_FREE = ("server.", "model.name", "train.checkpointing", "defence.f", "gossip.retry")
_FREE_TOO = tuple(f"schedule.{key}" for key in ("deadline", "quorum", "buffer", "max_staleness"))
_OMITTED_DEFAULTS: dict[str, Any] = {
    "schedule.server_step": None,
    "defence.filters": [],
    "defence.signatures": False,
    "train.objective": "auto",
    "train.beta1": 0.9,
}
"""At these values, these keys are no part of a run's identity. Stored runs lack them, and a peer
that joins a stored gossip run must derive the same run id from the identity."""


def with_plan(job: Job, folder: Path, log: Log) -> tuple[Job, list[str]]:
    """``job`` with a value for each key that a run chooses, and which of those it had left out.

    Only the model decides, so that every peer makes the same choice.
    """
    own, known = given(job), dict(fields(Job))
    left_out = [key for key in PLANNED if key in known and key not in own]
    if history := History.find(folder):
        chosen = recorded_plan(history.start)
    else:
        size = ModelSize.of(job.model.name, job.model.revision, "cpu")
        chosen = plan(own, job.train.batch_size * job.train.accumulation, size, None)
    objective_for(job.train.objective)
    job = changed(job, {key: chosen[key] for key in left_out if key in chosen}, folder)
    values = dotted(job.model_dump(), Job)
    listed = ", ".join(f"{key} = {values[key]}" for key in left_out)
    if left_out:
        log("plan", f"Left out, and so chosen: {listed}.")
    return job, left_out


def open_ledger(job: Job, folder: Path, roster: Roster, key: Signer, **fields: Any) -> History:
    """``fields`` are those of a new run's first record: ``run``, ``planned`` and any ``peer``."""
    if (history := History.find(folder)) is None:
        require_unused(folder)
        return _begin(job, folder, roster, key, **fields)
    if history.roster is None:
        raise InputError(f"{folder} holds a simulation. Name another folder.")
    pinned = history.start.identity["model.revision"]
    defaults = dotted(Job().model_dump(), Job) | PLANNED
    require_same(history.start.identity, identity(job, pinned), defaults, folder)
    return history


def merge_secret(key: Signer, run: str) -> str:
    """What a coordinator's random draws come from. It is the same after a restart."""
    return key.sign("merge seeds", run)


def identity(job: Job, pinned: str | None = None) -> dict[str, Any]:
    """A run keeps the commit that it began with, wherever the hub's branch moves."""
    keys, model = dotted(job.model_dump(), Job), job.model
    keys["model.revision"] = revision_of(model.name, model.revision or pinned)
    keys["model.adapter"] = model.adapter and HASHED + folder_hash(Path(model.adapter))
    for key in (key for key, usual in _OMITTED_DEFAULTS.items() if keys[key] == usual):
        del keys[key]
    return {key: value for key, value in keys.items() if not key.startswith(_FREE + _FREE_TOO)}


def _begin(job: Job, folder: Path, roster: Roster, key: Signer, **fields: Any) -> History:
    from fedrobust.training import loading, lora, tokenizers  # seconds that a restart need not pay

    name, scale = job.model.name, job.lora.scale
    model = loading.load_skeleton(name, job.model.revision)
    same, first = identity(job), None
    if job.model.adapter:
        first = lora.read_first(job.model.adapter, name, job.model.revision)
    like = lora.attach(model, job.lora, first)
    adapter = (
        lora.loaded_adapter(like, first, scale) if first else lora.fresh_adapter(like, job.seed)
    )
    frozen = {a: adapter.pop(a) for a in factor_pairs(adapter) if job.lora.freeze_a}
    tokenizer = tokenizers.load_tokenizer(name, job.model.revision)
    Encoder(tokenizer)  # a template that members could not use is refused now
    brought = tokenizers.saved_template(job.model.adapter, None) if job.model.adapter else None
    if brought not in (None, tokenizer.chat_template or FALLBACK_TEMPLATE):
        raise InputError(
            f"{job.model.adapter} was trained with a chat template of its own, and members use "
            "their base model's. Run `fedrobust export` on it, and name the result in model.name."
        )
    fields |= {
        "draws": None if "peer" in fields else draw(merge_secret(key, fields["run"]), 0),
        "members": [MemberEntry(name=card.name) for card in roster.latest.organisations],
        "peft_config": lora.peft_config(model, like, scale, name, same["model.revision"]),
        "chat_template": tokenizers.template_to_save(tokenizer, name, job.model.revision),
        "roster": Roster(versions=roster.versions),
    }
    return begin_ledger(folder, key, job, adapter, frozen, identity=same, **fields)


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
    listing = key_path.with_suffix(".runs")
    name = digest(f"{key.signer.public} {job.gossip.run}".encode())
    listed = listing.is_file() and name in listing.read_text(errors="replace").split()
    if listed and not (folder / DATABASE).exists():
        raise InputError(
            f"{key_path} has already signed in the run {job.gossip.run!r}, and {folder} does "
            "not hold what it signed. Name that run's folder. For a new run, change gossip.run. "
            "If the folder is lost, rejoin with new keys through `fedrobust roster rotate`."
        )
    shared = [] if (folder / DATABASE).exists() else [identity(job), job.defence.f, roster.id]
    run = digest(json.dumps(shared, sort_keys=True).encode())[:32]
    history = open_ledger(job, folder, roster, key.signer, run=run, planned=planned, peer=key.name)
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
