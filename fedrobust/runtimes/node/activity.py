"""What a node tells its operator: ``live.json`` while it runs, and ``record.jsonl`` for good."""

import json
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.errors import InputError
from fedrobust.progress import Log, Progress
from fedrobust.runtimes import status

RECORD = "record.jsonl"

_RECORDED = ("ready", "evaluated", "weighed", "kept", "privacy")
_ERRORS = ("retry", "refused")
_PHASES = {
    "retry": "trying to connect",
    "connected": "waiting for a task",
    "acknowledged": "waiting for a task",
    "loading": "loading the model",
    "reviewing": "reviewing",
    "choosing": "choosing its own adapter",
}


@dataclass
class Record:
    """The recorded events of a node. One that came twice, after a restart, counts once."""

    ready: dict[str, Any] = field(default_factory=dict)
    evaluated: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By version of the shared adapter."""
    weighed: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By merge."""
    kept: dict[str, Any] = field(default_factory=dict)
    privacy: dict[str, Any] = field(default_factory=dict)


def read_record(folder: Path) -> Record:
    record, path = Record(), folder / RECORD
    for line in path.read_bytes().splitlines() if path.exists() else ():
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
            case {"format": int(later)} if later > 1:
                raise InputError(f"{path} has format {later}. Upgrade fedrobust.")
    return record


class Activity:
    """Passes a node's events and progress on, and keeps them in its folder."""

    def __init__(self, folder: Path, log: Log, progress: Progress) -> None:
        self._folder, self._log, self._progress = folder, log, progress
        self._live: dict[str, Any] = {"phase": "starting", "progress": None, "error": None}
        self._lock, self._written, self._open = threading.Lock(), 0.0, True

    def close(self) -> None:
        with self._lock:
            self._open = False
            (self._folder / status.FILE).unlink(missing_ok=True)

    def log(self, event: str, message: str, **fields: object) -> None:
        self._log(event, message, **fields)
        if event in _RECORDED:
            line = json.dumps({"format": 1, "event": event, **fields})
            files.append(self._folder / RECORD, f"\n{line}".encode())
        if event in _ERRORS:
            self._live["error"] = {"time": time.time(), "message": message}
        if event in _PHASES:
            self._live |= {"phase": _PHASES[event], "progress": None}
            self.publish()

    def progress(self, stage: str, done: int, total: int) -> None:
        self._progress(stage, done, total)
        self._live |= {"phase": stage.lower(), "progress": done / total}
        if time.monotonic() - self._written > status.EVERY_SECONDS:
            self.publish()

    def publish(self) -> None:
        with self._lock:
            if self._open:
                status.write_status(self._folder, self._live)
                self._written = time.monotonic()
