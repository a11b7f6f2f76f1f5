"""Bound how many members of a random sample may be hostile."""

from math import comb

_RISK = 1e-3
"""The accepted probability that a sample holds more hostile members than the bound."""


def max_hostile_in_sample(members: int, f: int, drawn: int) -> int:
    """Bound the hostile members in a sample of ``drawn``, when ``f`` of ``members`` are hostile.

    At most one sample in a thousand holds more than the number returned. This is a quantile of the
    hypergeometric distribution.
    """
    all_samples = comb(members, drawn)
    tail_samples = 0  # the samples with at least ``hostile`` hostile members
    for hostile in range(min(f, drawn), 0, -1):
        tail_samples += comb(f, hostile) * comb(members - f, drawn - hostile)
        if tail_samples / all_samples > _RISK:
            return hostile
    return 0
