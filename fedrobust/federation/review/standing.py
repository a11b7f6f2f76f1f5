"""Each member's record, and the last version that passed, as the ledger tells them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from fedrobust.adapters.payload import decode, encode
from fedrobust.adapters.transport import unpack
from fedrobust.adapters.truncation import Shape, truncate_product
from fedrobust.adapters.vector import Vector
from fedrobust.aggregation.origin import Origin
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Round

_SUMMED_RANKS = 8
"""A sum of steps is cut back once it has this many times the rank of one."""


def strikes(history: History) -> Counter[str]:
    """Invalid updates, convictions, duties left undone, and claims that nobody else bore out."""
    counts = Counter(each.member for r in history.rounds for each in r.refusals if each.faulty)
    for review in (record.review for record in history.rounds if record.review):
        counts.update(review.quarantined.keys())
        counts.update(duty.member for duty in review.duties if duty.outcome != "done")
    return counts


def last_passed(history: History) -> int:
    """The latest version that a search let through, or went back to. At first, version 0."""
    searched = (r.number for r in reversed(history.rounds) if r.review and r.review.searched)
    return next(searched, 0)


def steps_in(
    history: History, record: Round, payloads: Mapping[str, bytes] | None = None
) -> Iterator[tuple[str, Vector]]:
    """What each update of ``record`` added to the model that it started from."""
    start, origins = history.start, dict[str, Origin]()
    for name, sent in record.updates.items():
        base = record.base or sent.base
        if base not in origins:
            origins[base] = Origin(decode(history.store.get(base)), start.scale, flat=False)
        data = payloads[name] if payloads else history.store.get(sent.payload)
        yield name, origins[base].step_to(unpack(start.transport, origins[base].adapter, data))


def contributions(
    history: History,
    since: int,
    latest: tuple[Round, Mapping[str, bytes]] | None = None,
    *,
    weighted: bool = False,
) -> dict[str, Vector]:
    """Each member's steps after version ``since``, at an even share unless ``weighted``.

    An even share judges what a member sent, whether or not the rule let it through.
    """
    sums: dict[str, Vector] = {}
    for record, payloads in [*((r, None) for r in history.rounds[since:]), *filter(None, [latest])]:
        for name, step in steps_in(history, record, payloads):
            share = record.weights.get(name, 0) if weighted else 1 / len(record.updates)
            sums[name] = _bounded(sums[name] + share * step, step) if name in sums else share * step
    return sums


def less(model: bytes, sums: Mapping[str, Vector], names: Collection[str], scale: float) -> bytes:
    """``model`` without what ``names`` have added to it."""
    origin = Origin(decode(model), scale, flat=False)
    return encode(origin.after(-sum((sums[n] for n in names if n in sums), 0 * origin.vector)))


def _bounded(total: Vector, step: Vector) -> Vector:
    products = {
        key: truncate_product(own, Shape(most // 2))
        if own.rank > (most := _SUMMED_RANKS * step.products[key].rank)
        else own
        for key, own in total.products.items()
    }
    return Vector(total.dense, products)
