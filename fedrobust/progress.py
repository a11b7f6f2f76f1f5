"""The callbacks through which long work reports its progress and its events.

The library never prints. The command line passes in callbacks that do (see ``cli/output.py``).
"""

from collections.abc import Callable
from typing import Protocol

Progress = Callable[[str, int, int], None]
"""Called as ``progress(stage, done, total)``: a stage's name, and how many units of it are done."""

TRAINING = "Training"
"""The name of the stage in which an adapter is trained."""


def silent(stage: str, done: int, total: int) -> None:
    """A ``Progress`` that reports nothing."""


class Log(Protocol):
    """The callback through which a server, a node or a peer logs its events."""

    def __call__(self, event: str, message: str, **fields: object) -> None:
        """Log an event. Its name and ``fields`` are for programs, and ``message`` for people."""
