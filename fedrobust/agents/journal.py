"""``Journal``: an SQLite file with every step of a rollout job, from which the job can resume.

A job that is killed loses at most the steps that were under way.
"""

import json
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.agents.context import Exchange
from fedrobust.agents.episode import Checkpoint, Episode
from fedrobust.agents.trajectories import Contribution, Trajectory
from fedrobust.errors import InputError
from fedrobust.ledger.resuming import require_same_settings

_FORMAT = 1

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS job (settings TEXT);
CREATE TABLE IF NOT EXISTS steps (task INTEGER, exchange TEXT);
CREATE INDEX IF NOT EXISTS steps_of_a_task ON steps (task);
CREATE TABLE IF NOT EXISTS team (task INTEGER, said TEXT);
CREATE INDEX IF NOT EXISTS team_of_a_task ON team (task);
CREATE TABLE IF NOT EXISTS snapshots (task INTEGER PRIMARY KEY, snapshot TEXT);
CREATE TABLE IF NOT EXISTS done (task INTEGER PRIMARY KEY, trajectory TEXT);
"""
"""An unfinished episode is in ``steps``, ``team`` and ``snapshots``, and a finished one in
``done``. All the texts are JSON."""


class Journal:
    """The saved progress of one job. Any thread may use it, but only one process."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """Open or create the file. Refuse one that a job with other ``settings`` wrote."""
        self._path = path
        self._lock = threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=0, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"Cannot open {path}: {error}. If another job is writing it, wait. Otherwise "
                "delete it, or name another file."
            ) from None

        current = {"format": _FORMAT, **settings}
        with self._transaction() as database:
            row = database.execute("SELECT settings FROM job").fetchone()
            if row is None:
                database.execute("INSERT INTO job VALUES (?)", [json.dumps(current)])
                return
        stored = json.loads(row[0])
        if stored != current:
            self.close()
            require_same_settings(stored, current, defaults={}, folder=path)

    def finished_tasks(self) -> set[int]:
        with self._transaction() as database:
            return {task for (task,) in database.execute("SELECT task FROM done")}

    def checkpoint(self, task: int) -> Checkpoint | None:
        """The state of the unfinished episode of ``task``, or None if it has taken no step."""
        with self._transaction() as database:
            steps = database.execute(
                "SELECT exchange FROM steps WHERE task = ? ORDER BY rowid", [task]
            )
            messages = [message for (exchange,) in steps for message in json.loads(exchange)]
            if not messages:
                return None
            (snapshot,) = database.execute(
                "SELECT snapshot FROM snapshots WHERE task = ?", [task]
            ).fetchone()
            team = database.execute("SELECT said FROM team WHERE task = ? ORDER BY rowid", [task])
            contributions = [Contribution.model_validate_json(text) for (text,) in team]
            return Checkpoint(messages, json.loads(snapshot), contributions)

    def save_step(self, episode: Episode, exchange: Exchange) -> None:
        """Save the step that ``episode`` has just taken, with its environment's new state."""
        try:
            snapshot = json.dumps(episode.environment.snapshot())
        except TypeError as error:
            name = type(episode.environment).__name__
            raise InputError(f"{name} must keep plain JSON in self.state: {error}.") from None
        task = episode.task
        team_rows = [
            (task, contribution.model_dump_json())
            for contribution in episode.contributions
            if contribution.step == episode.turns - 1
        ]
        with self._transaction() as database:
            database.execute("INSERT INTO steps VALUES (?, ?)", [task, json.dumps(exchange)])
            database.execute("REPLACE INTO snapshots VALUES (?, ?)", [task, snapshot])
            database.executemany("INSERT INTO team VALUES (?, ?)", team_rows)

    def save_trajectory(self, trajectory: Trajectory) -> None:
        """Save a finished episode, in place of its steps."""
        task = trajectory.task
        with self._transaction() as database:
            database.execute("REPLACE INTO done VALUES (?, ?)", [task, trajectory.to_json()])
            database.execute("DELETE FROM steps WHERE task = ?", [task])
            database.execute("DELETE FROM team WHERE task = ?", [task])
            database.execute("DELETE FROM snapshots WHERE task = ?", [task])

    def trajectories(self, tasks: range) -> Iterator[Trajectory]:
        """The finished episodes of ``tasks``, in the order of the tasks."""
        query = "SELECT trajectory FROM done WHERE task >= ? AND task < ? ORDER BY task"
        rows = self._database.execute(query, [tasks.start, tasks.stop])
        return (Trajectory.model_validate_json(text) for (text,) in rows)

    def close(self, *, delete: bool = False) -> None:
        """Close the file. It is also deleted if ``delete`` is set, or if it holds no work."""
        with self._lock:
            has_work = "SELECT EXISTS (SELECT 1 FROM done) OR EXISTS (SELECT 1 FROM steps)"
            delete = delete or not self._database.execute(has_work).fetchone()[0]
            self._database.close()
        if delete:
            self._path.unlink()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.DatabaseError as error:
            raise files.storage_error(self._path, error, full="full" in str(error)) from error
