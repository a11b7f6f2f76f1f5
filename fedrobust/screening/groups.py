"""``Group``: the samples that screening flags for the same trigger and payload.

This file imports nothing heavy, so that the rest of the package can name screening's results.
"""

from dataclasses import dataclass
from typing import Literal

DetectorName = Literal["triggers", "graceful"]
"""``triggers`` is the default detector. ``graceful`` is a baseline from the literature."""

MIN_GROUP_ROWS = 5
"""The fewest different samples that are evidence enough for a backdoor."""


@dataclass(frozen=True)
class Group:
    """Samples that look like one backdoor."""

    triggers: tuple[str, ...]
    """The likely triggers, likeliest first."""
    payload: str
    """The answer text that the samples share, or its commonest wording."""
    samples: tuple[int, ...]
    """The samples' indices in the file, from 0."""
    why: str
    """The evidence, in a sentence or two."""
