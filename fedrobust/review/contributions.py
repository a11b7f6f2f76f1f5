"""Each member's summed steps, and copies of the model with more or less of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from statistics import median_low

import numpy as np

from fedrobust.aggregation.geometry import clipping, spread, squares_between
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.spaces import space_of
from fedrobust.errors import RefusedError
from fedrobust.ledger.history import History
from fedrobust.ledger.records import QUARANTINED, UNJUDGED, VETOED, Round
from fedrobust.lora.state_dicts import decode, encode, unpack
from fedrobust.lora.truncation import Shape, truncate_product
from fedrobust.lora.vector import Vector, combination

_LONGEST_STEP, _LONGEST_SUM = 8.0, 1.5
"""Times the median."""
_SUMMED_RANKS = 8
"""A sum of steps is cut back once it has this many times the rank of one."""
_EXTRA_WEIGHT = 0.12
"""On logged runs, 0.2 already made a sharpened copy give the payload with no trigger."""


def contributions(
    history: History, record: Round, steps: Mapping[str, Vector]
) -> dict[str, Vector]:
    """Each member's steps since the last version that passed, up to ``record``'s own ``steps``.

    They are at an even share, which judges what a member sent whether or not the rule let it
    through. They are clipped, so that one huge step, which no rule would take, cancels no others.
    """
    sums: dict[str, Vector] = {}
    flat = not any(step.products for step in steps.values())
    stored = ((r, dict(_steps(history, r, flat))) for r in history.lineage(history.last_passed))
    for merge, own in chain(stored, [(record, steps)]):
        norms = {name: step.norm() for name, step in own.items()}
        for name, step in own.items():
            if merge.set_aside.get(name) not in (QUARANTINED, VETOED, UNJUDGED):
                clip = min(1.0, _LONGEST_STEP * median_low(norms.values()) / (norms[name] or 1))
                share = merge.server_step * clip / len(merge.updates)
                sums[name] = running_sum(sums.get(name), share * step)
    return sums


def running_sum(total: Vector | None, step: Vector) -> Vector:
    """``total + step``, at a bounded rank."""
    total = step if total is None else total + step
    products = {
        key: truncate_product(own, Shape(most // 2))
        if own.rank > (most := _SUMMED_RANKS * step.products[key].rank)
        else own
        for key, own in total.products.items()
    }
    return Vector(total.dense, products)


def moved(model: bytes, step: Vector, scale: float) -> bytes:
    return encode(Origin(decode(model), scale, flat=not step.products).after(step))


def sharpened(model: bytes, sums: Mapping[str, Vector], f: int, scale: float) -> bytes | None:
    """``model`` with more weight on up to ``f`` members, so that a diluted backdoor can be found.

    Attackers who share a goal push the same way round after round, so they lead the first principal
    component of the members' ``sums``. So do honest members with like data, which is why this
    convicts nobody. It only says whose steps to count again, in a copy that is searched.
    """
    vectors, n = list(sums.values()), len(sums)
    if not 0 < 2 * f < n:
        return None
    gram = space_of(vectors, None).gram()
    squares = squares_between(gram)
    _, offsets = spread(squares, np.full(n, 1 / n))
    offsets = offsets if (offsets**3).sum() >= 0 else -offsets  # the side where the few are
    chosen = [at for at in np.argsort(-offsets)[:f] if offsets[at] >= offsets.max() / 2]
    weights = np.full(n, -_EXTRA_WEIGHT)
    weights[chosen] += _EXTRA_WEIGHT * n / len(chosen)
    lengths = np.sqrt(gram.diagonal().clip(0))
    weights *= clipping(lengths, _LONGEST_SUM * float(np.median(lengths)))
    return moved(model, combination(vectors, weights.tolist()), scale)


def _steps(history: History, record: Round, flat: bool) -> Iterator[tuple[str, Vector]]:
    """What each update of a stored merge added to the model that it started from."""
    start, get, origins = history.start, history.store.get, dict[str, Origin]()
    for name, sent in record.updates.items():
        with suppress(RefusedError):  # a rule in the other space may have admitted it
            if (base := record.base or sent.base) not in origins:
                origins[base] = Origin(decode(get(base)), start.scale, flat=flat)
            origin = origins[base]
            yield name, origin.step_to(unpack(start.transport, origin.adapter, get(sent.payload)))
