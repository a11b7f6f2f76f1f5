"""Begin a deployment's ledger, or resume it. The coordinator loads no weights and has no data."""

import secrets
from pathlib import Path
from typing import Any

from fedrobust.adapters.keys import factor_pairs
from fedrobust.adapters.payload import encode
from fedrobust.data.chat import FALLBACK_TEMPLATE
from fedrobust.data.tokens import Encoder
from fedrobust.deployment.job import Job
from fedrobust.errors import InputError
from fedrobust.federation.outputs import require_unused
from fedrobust.federation.review.roles import draw
from fedrobust.ledger.history import History
from fedrobust.ledger.records import MemberEntry, Metrics, Start
from fedrobust.ledger.resuming import HASHED, require_same
from fedrobust.membership.keys import Signer, digest
from fedrobust.membership.roster import Roster
from fedrobust.settings import dotted
from fedrobust.training.revisions import folder_hash, revision_of

_FREE: tuple[str, ...] = (
    "server.",
    "model.name",
    "train.checkpointing",
    "defence.f",
    "gossip.retry",
)
_FREE += tuple(f"schedule.{key}" for key in ("deadline", "quorum", "buffer", "max_staleness"))


def open_ledger(
    job: Job,
    folder: Path,
    roster: Roster,
    key: Signer,
    run: str | None = None,
    peer: str | None = None,
) -> History:
    if (history := History.find(folder)) is None:
        require_unused(folder)
        return _begin(job, folder, roster, key, run or secrets.token_hex(16), peer)
    if history.roster is None:
        raise InputError(f"{folder} holds a simulation. Name another folder.")
    pinned = history.start.identity["model.revision"]
    defaults = dotted(Job().model_dump(), Job)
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
    return {key: value for key, value in keys.items() if not key.startswith(_FREE)}


def _begin(
    job: Job, folder: Path, roster: Roster, key: Signer, run: str, peer: str | None
) -> History:
    from fedrobust.training import loading, lora  # seconds that a restart need not pay

    name, scale = job.model.name, job.lora.scale
    model = loading.load_skeleton(name, job.model.revision)
    given = lora.read_start(job.model.adapter) if job.model.adapter else None
    like = lora.attach(model, job.lora, given)
    adapter = (
        lora.loaded_adapter(like, given, scale) if given else lora.fresh_adapter(like, job.seed)
    )
    frozen = {a: adapter.pop(a) for a in factor_pairs(adapter) if job.lora.freeze_a}
    objects = [encode(part) for part in (adapter, frozen) if part]
    fallback = Encoder(loading.load_tokenizer(name, job.model.revision)).chat.fallback
    start = Start(
        run=run,
        peer=peer,
        draws=None if peer else draw(merge_secret(key, run), 0),
        coordinator=key.public,
        scenario=job.model_dump(exclude={"server"}),
        identity=identity(job),
        rounds=job.rounds,
        members=[MemberEntry(name=card.name) for card in roster.latest.organisations],
        model=digest(objects[0]),
        frozen=digest(objects[1]) if frozen else None,
        scale=scale,
        peft_config=lora.peft_config(model, like, scale, name),
        chat_template=FALLBACK_TEMPLATE if fallback else None,
        transport=job.schedule.transport,
        damping=job.schedule.damping,
        roster=Roster(versions=roster.versions),
        metrics=Metrics(),
        notes=[],
    )
    return History.begin(folder, start, objects, key)
