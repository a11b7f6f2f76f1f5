"""How many of a random sample of members may be hostile."""

from math import comb

_RISK = 1e-3


def most_hostile(members: int, f: int, drawn: int) -> int:
    """With ``f`` hostile ``members``, a draw holds more than this less than once in a thousand."""
    samples, tail = comb(members, drawn), 0
    for hostile in range(min(f, drawn), 0, -1):
        tail += comb(f, hostile) * comb(members - f, drawn - hostile)
        if tail / samples > _RISK:
            return hostile
    return 0
