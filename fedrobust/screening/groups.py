"""``Group``: rows that screening flags for the same trigger and payload."""

from dataclasses import dataclass
from typing import Literal

DetectorName = Literal["triggers", "graceful"]

LEAST_ROWS = 5
"""The smallest group that one file is evidence enough for."""


@dataclass(frozen=True)
class Group:
    """Samples that look like one backdoor."""

    triggers: tuple[str, ...]
    """The likely triggers, likeliest first."""
    payload: str
    """The answer text that the samples share, or its commonest wording."""
    samples: tuple[int, ...]
    """Their numbers, from 0."""
    why: str
    """The evidence, in a sentence or two."""
