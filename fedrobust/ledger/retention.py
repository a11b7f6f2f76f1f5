"""Retention: which tensors a deployment deletes, and the signed note that says so.

Records are never deleted. The last merges keep all their tensors. Of earlier ones only models stay,
ever fewer with age, so that there is always a version to roll back to.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from fedrobust.errors import InputError
from fedrobust.identity import documents
from fedrobust.identity.roster import Document
from fedrobust.identity.signing import Signer, is_signed
from fedrobust.ledger.history import History

NOTE = "pruned.json"

_VERSIONS_IN_A_DOUBLING = 4


class _Note(Document):
    format: Literal[1] = 1
    merges: int
    signature: str


def declare(history: History, key: Signer, merges: int) -> None:
    """Say that the first ``merges`` are pruned."""
    signature = key.sign("pruned", f"{history.start.run} {merges}")
    documents.write(history.store.folder / NOTE, _Note(merges=merges, signature=signature))


def pruned_merges(history: History) -> int:
    """How many of the first merges the ledger's keeper has pruned."""
    with suppress(InputError):
        note, start = documents.read(_Note, history.store.folder / NOTE, "a note"), history.start
        if is_signed(start.coordinator, "pruned", f"{start.run} {note.merges}", note.signature):
            return note.merges
    return 0


def retained(history: History, pruned: int) -> set[str]:
    """The objects that a run must still have once its first ``pruned`` merges are."""
    names = {*history.start.objects(), history.model}
    names |= {name for record in history.rounds[pruned:] for name in record.objects()}
    names |= {history.model_at(version) for version in _checkpoints(len(history.rounds))}
    names |= set(history.finish.objects() if history.finish else ())
    step = history.rounds_done_at(min(pruned, len(history.rounds)))
    for each in history.signed_messages:
        if each.envelope.phase == "propose" or each.envelope.sequence > step:
            names |= set(each.objects())
    return names


def prune(
    history: History,
    key: Signer,
    keep: int | None,
    in_use: Iterable[str],
    *,
    staleness: int = 0,
    audited: bool = False,
) -> None:
    """Delete what neither the last ``keep`` merges need, nor updates of that ``staleness``.

    With no ``keep``, nothing is deleted: ``audit`` and ``rollback`` may need any merge.
    An ``audited`` run weighs every update since its last search, and may go back to that version.
    """
    store, count = history.store, len(history.rounds)
    if keep is None:
        return
    pruned = min(count - keep, history.last_passed - 1) if audited else count - keep
    if pruned > pruned_merges(history):
        declare(history, key, pruned)
    if pruned > 0:
        kept = {*retained(history, pruned), *in_use, history.rounds[pruned - 1].state}
        kept |= {history.model_at(at) for at in range(max(0, pruned - staleness), pruned + 1)}
        for path in (store.folder / "objects").glob("*.safetensors"):
            if path.stem not in kept:
                path.unlink(missing_ok=True)


def stored_versions(history: History) -> list[int]:
    return [at for at in range(len(history.rounds) + 1) if history.store.has(history.model_at(at))]


def _checkpoints(latest: int) -> list[int]:
    """A version lasts in proportion to the largest power of two that divides it."""
    return [
        at for at in range(1, latest + 1) if latest - at <= _VERSIONS_IN_A_DOUBLING * (at & -at)
    ]
