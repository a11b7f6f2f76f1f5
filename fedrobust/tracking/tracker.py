"""``Tracker``: takes a run's figures as they come, and passes them to the library of ``tracking``.

A process that keeps a ledger has the tracker follow it. A member has no ledger, and passes on the
events of its log::

    with closing(Tracker("tensorboard", folder)) as tracker:
        tracker.follow(history)

A tracking server that is slow or down must not hold up a round. So figures are sent from another
thread, and a failure only gives a warning.
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from fedrobust.errors import InputError, first_line
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Finish, Record, Round
from fedrobust.tracking import figures
from fedrobust.tracking.clients import CLIENTS, Client
from fedrobust.tracking.figures import Figures
from fedrobust.tracking.settings import ClientName

_CLOSING_SECONDS = 30
"""How long a process that has ended waits for its last figures to be sent."""
_LOG = logging.getLogger("fedrobust")


class Tracker:
    """The figures of the run in ``folder``. With no ``name``, it only keeps the latest."""

    def __init__(self, name: ClientName | None, folder: Path) -> None:
        self.latest: Figures = {}
        """Each figure's last value. Prometheus reads it from another thread."""
        self._sender = _Sender(name, folder) if name else None

    def follow(self, history: History) -> None:
        """Track each merge that ``history`` stores from now on, and its results."""

        def note_record(record: Record) -> None:
            if isinstance(record, Round):
                # Members report on the version that they started from.
                self._note(record.number - 1, figures.of_scores(record.reported))
                self._note(record.number, figures.of_merge(record, history.store))
            elif isinstance(record, Finish):
                self._note(len(history.rounds), figures.of_finish(record))

        if not history.rounds:
            self._note(0, figures.of_scores(history.start.metrics))
        history.on_append = note_record

    def note_event(self, event: str, fields: Mapping[str, object]) -> None:
        """Track any figures in an event of a member's log."""
        self._note(*figures.of_event(event, fields))

    def close(self) -> None:
        """Send what is left. If an exception is on its way, the run is marked as failed."""
        if self._sender:
            self._sender.close(failed=sys.exception() is not None)

    def _note(self, version: int, new_figures: Figures) -> None:
        self.latest = self.latest | new_figures
        if self._sender and new_figures:
            self._sender.queue.put((version, new_figures))


class _Sender:
    """The thread that talks to a library. It connects when the first figures come."""

    def __init__(self, name: ClientName, folder: Path) -> None:
        if not find_spec(name):
            raise InputError(f"tracking = \"{name}\" needs: pip install 'fedrobust[{name}]'")
        self.queue: SimpleQueue[tuple[int, Figures] | None] = SimpleQueue()
        """Versions with their figures, and at last None."""
        self._name = name
        self._folder = folder
        self._run_failed = False
        self._has_warned = False
        self._thread = Thread(target=self._send_until_closed, daemon=True)
        self._thread.start()

    def close(self, *, failed: bool) -> None:
        self._run_failed = failed
        self.queue.put(None)
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn(f"it did not answer within {_CLOSING_SECONDS} seconds")

    def _send_until_closed(self) -> None:
        client: Client | None = None
        for version, new_figures in iter(self.queue.get, None):
            with self._warning_of_errors():
                client = client or CLIENTS[self._name](self._folder)
                client.send(version, new_figures)
        if client:
            with self._warning_of_errors():
                client.close(failed=self._run_failed)

    @contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (each library has errors of its own)
            self._warn(first_line(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            _LOG.warning("The run goes on, but %s misses some figures: %s", self._name, cause)
        self._has_warned = True
