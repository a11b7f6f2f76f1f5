"""Bound a run folder's size. Records are always kept, and only old tensors go."""

from fedrobust.ledger.history import History


def prune(history: History, merges: int, versions: int, *, audited: bool = False) -> None:
    """Keep all of the last ``merges``, and the models that updates may still start from."""
    searched = [r.number for r in history.rounds if r.review and r.review.searched]
    if audited:  # a review weighs every update since the last search, and may go back to it
        merges = max(merges, len(history.rounds) - max(searched, default=0) + 1)
    recent = history.rounds[-merges:]
    kept = {*history.start.objects(), *(name for record in recent for name in record.objects())}
    kept |= {record.model for record in history.rounds[-(merges + versions + 1) :]}
    for path in (history.store.folder / "objects").glob("*.safetensors"):
        if path.stem not in kept:
            path.unlink(missing_ok=True)
