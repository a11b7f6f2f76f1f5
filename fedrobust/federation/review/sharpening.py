"""Make a diluted backdoor strong enough to find.

Attackers who share a goal push the same way round after round, so they lead the first principal
component of the members' summed steps. So do honest members with like data, which is why this
convicts nobody. It only says whose steps to count again, in a copy that is searched.
"""

from collections.abc import Mapping

import numpy as np

from fedrobust.adapters.payload import encode
from fedrobust.adapters.vector import Vector, combination
from fedrobust.aggregation.geometry import clipping, spread, squares_between
from fedrobust.aggregation.spaces import space_of
from fedrobust.federation.review.standing import origin_for

_EXTRA_WEIGHT = 0.12
"""On logged runs, 0.2 already made the copy give the payload with no trigger."""
_LONGEST = 1.5


def sharpened(model: bytes, sums: Mapping[str, Vector], f: int, scale: float) -> bytes | None:
    """``model`` with more weight on up to ``f`` members. ``sums`` are at an even share."""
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
    weights *= clipping(lengths, _LONGEST * float(np.median(lengths)))
    return encode(origin_for(model, sums, scale).after(combination(vectors, weights.tolist())))
