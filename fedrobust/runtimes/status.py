"""The files through which a running process and its operator talk to each other.

A server, a node or a peer keeps writing its state to ``live.json``, which ``fedrobust status``
reads. In the other direction, a ``FileWatch`` notices when the operator has changed a file that the
process uses, such as the roster or the certificate.
"""

import json
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.errors import InputError
from fedrobust.progress import Log

STATUS_FILE = "live.json"
STATUS_INTERVAL_SECONDS = 2
"""How often a process writes its state."""

_STALE_SECONDS = 300
"""An older state is taken for a dead process's. A large merge can hold a server up for minutes."""


def write_status(folder: Path, state: dict[str, Any]) -> None:
    """Write a process's state to its folder, with the time."""
    files.write_json(folder / STATUS_FILE, {"format": 1, "time": time.time(), **state})


def read_status(folder: Path) -> dict[str, Any] | None:
    """Return the state of the process that runs in ``folder``, or None if there is none."""
    try:
        state = json.loads((folder / STATUS_FILE).read_bytes())
        age = time.time() - state["time"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return state if age < _STALE_SECONDS else None


class FileWatch:
    """Calls ``load`` again when one of ``paths`` has changed, and also once a day.

    If ``load`` refuses the new files, that is logged, and what was loaded before stays in force.
    """

    def __init__(self, paths: list[Path], load: Callable[[], None], log: Log) -> None:
        self._paths = paths
        self._load = load
        self._log = log
        self._last_stamp = self._stamp()

    def poll(self) -> None:
        """Load the files if that is due."""
        stamp = self._stamp()
        if stamp == self._last_stamp:
            return
        self._last_stamp = stamp
        try:
            self._load()
        except InputError as error:
            self._log("ignored", f"{error} The earlier one stays in force.")

    def _stamp(self) -> object:
        """Return a value that changes with the date, and with any file's time or size."""
        try:
            stats = [path.stat() for path in self._paths]
        except OSError:
            return None
        return date.today(), [(stat.st_mtime_ns, stat.st_size) for stat in stats]
