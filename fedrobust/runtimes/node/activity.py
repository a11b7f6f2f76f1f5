"""What a node tells its operator, through two files in its folder.

``live.json`` says what the node is doing now, for ``fedrobust status``. ``record.jsonl`` keeps the
events that the member's report shows, one JSON object a line. Figures also go to a tracker.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.errors import InputError
from fedrobust.progress import Log, Progress
from fedrobust.runtimes import status
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.prometheus import MetricsServer
from fedrobust.tracking.tracker import Tracker

RECORD_FILE = "record.jsonl"

_RECORDED_EVENTS = ("ready", "evaluated", "weighed", "kept", "privacy")
_ERROR_EVENTS = ("retry", "refused")
_PHASE_AFTER_EVENT = {
    "retry": "trying to connect",
    "connected": "waiting for a task",
    "acknowledged": "waiting for a task",
    "loading": "loading the model",
    "reviewing": "reviewing",
    "choosing": "choosing its own adapter",
}


@dataclass
class Record:
    """The fields of a node's recorded events. If a restart repeated an event, the last counts."""

    ready: dict[str, Any] = field(default_factory=dict)
    """The organisation's name and its base model."""
    evaluated: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Scores on the held-out rows, by version of the shared adapter."""
    weighed: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The organisation's weight, by the merge's number."""
    kept: dict[str, Any] = field(default_factory=dict)
    """Which adapter the member chose as its personal one, and why."""
    privacy: dict[str, Any] = field(default_factory=dict)
    """The privacy budget spent so far."""


def read_record(folder: Path) -> Record:
    """Read a node's ``record.jsonl``. The record is empty if there is no such file."""
    record = Record()
    path = folder / RECORD_FILE
    if not path.exists():
        return record
    for line in path.read_bytes().splitlines():
        try:
            entry: dict[str, Any] = json.loads(line)
        except ValueError:  # a crash can leave half a line
            continue
        match entry:
            case {"format": 1, "event": "ready", **fields}:
                record.ready = fields
            case {"format": 1, "event": "evaluated", "version": int(version), **fields}:
                record.evaluated[version] = fields
            case {"format": 1, "event": "weighed", "merge": int(merge), **fields}:
                record.weighed[merge] = fields
            case {"format": 1, "event": "kept", **fields}:
                record.kept = fields
            case {"format": 1, "event": "privacy", **fields}:
                record.privacy = fields
            case {"format": int(later_format)} if later_format > 1:
                raise InputError(f"{path} has format {later_format}. Upgrade fedrobust.")
    return record


@contextmanager
def tracking(settings: NodeFile, folder: Path) -> Iterator[Tracker]:
    """A node's or a peer's tracker, which also serves Prometheus if its file asks for that."""
    with ExitStack() as stack:
        tracker = stack.enter_context(closing(Tracker(settings.tracking, folder)))
        if settings.metrics:
            stack.callback(MetricsServer(settings.metrics, "metrics", tracker).close)
        yield tracker


class Activity:
    """Wraps a ``Log`` and a ``Progress``, and writes what passes through them to the two files."""

    def __init__(self, folder: Path, log: Log, progress: Progress) -> None:
        self._folder = folder
        self._log = log
        self._progress = progress
        self._status: dict[str, Any] = {"phase": "starting", "progress": None, "error": None}
        self._lock = threading.Lock()  # the heartbeat's thread publishes too
        self._last_published = 0.0
        self._is_closed = False
        self.tracker: Tracker | None = None

    def log(self, event: str, message: str, **fields: object) -> None:
        self._log(event, message, **fields)
        if self.tracker:
            self.tracker.note_event(event, fields)
        if event in _RECORDED_EVENTS:
            line = json.dumps({"format": 1, "event": event, **fields})
            # The newline comes first, so that half a line from a crash cannot spoil this one.
            files.append(self._folder / RECORD_FILE, f"\n{line}".encode())
        if event in _ERROR_EVENTS:
            self._status["error"] = {"time": time.time(), "message": message}
        if event in _PHASE_AFTER_EVENT:
            self._status |= {"phase": _PHASE_AFTER_EVENT[event], "progress": None}
            self.publish()

    def progress(self, stage: str, done: int, total: int) -> None:
        self._progress(stage, done, total)
        self._status |= {"phase": stage.lower(), "progress": done / total}
        if time.monotonic() - self._last_published > status.STATUS_INTERVAL_SECONDS:
            self.publish()

    def publish(self) -> None:
        """Write ``live.json``."""
        with self._lock:
            if not self._is_closed:
                status.write_status(self._folder, self._status)
                self._last_published = time.monotonic()

    def close(self) -> None:
        """Delete ``live.json``, and write it no more."""
        with self._lock:
            self._is_closed = True
            (self._folder / status.STATUS_FILE).unlink(missing_ok=True)
