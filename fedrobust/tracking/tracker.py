"""``Tracker``: takes a run's figures as they come, and passes them to the library of ``tracking``.

A process that keeps a ledger has the tracker follow it. A member has no ledger, and passes on the
events of its log::

    with closing(Tracker("tensorboard", folder)) as tracker:
        tracker.follow(history)

A tracking server that is slow or down must not hold up a round. So figures are sent from another
thread, and a failure only gives a warning.
"""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from fedrobust.errors import InputError, first_line
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Finish, Record, Round
from fedrobust.tracking import figures
from fedrobust.tracking.clients import CLIENTS, Client, ClientName
from fedrobust.tracking.figures import Figures

_LOG = logging.getLogger("fedrobust")


class Tracker:
    """The figures of the run in ``folder``. With no ``name``, it only keeps the latest."""

    def __init__(self, name: ClientName | None, folder: Path) -> None:
        if name and not find_spec(name):
            raise InputError(f"tracking = \"{name}\" needs: pip install 'fedrobust[{name}]'")
        self._name = name
        self._folder = folder
        self._client: Client | None = None
        self._has_failed = False
        self._is_closing = False
        self._sender = ThreadPoolExecutor(max_workers=1)
        self.latest: Figures = {}
        """Each figure's last value. Prometheus reads it from another thread."""

    def follow(self, history: History) -> None:
        """Track each merge that ``history`` stores from now on, and its results."""

        def note_record(record: Record) -> None:
            if isinstance(record, Round):
                self._note(record.number, figures.of_merge(record, history.store))
            elif isinstance(record, Finish):
                self._note(len(history.rounds), figures.of_finish(record))

        history.on_append = note_record

    def note_event(self, event: str, fields: Mapping[str, object]) -> None:
        """Track any figures in an event of a member's log."""
        self._note(*figures.of_event(event, fields))

    def close(self) -> None:
        """Send what is left, unless the server is failing."""
        self._is_closing = True
        self._sender.shutdown()
        client, self._client = self._client, None
        if client and not self._has_failed:
            try:
                client.close()
            except Exception as error:  # noqa: BLE001 (each library has errors of its own)
                self._warn(error)

    def _note(self, version: int, new_figures: Figures) -> None:
        if not new_figures:
            return
        self.latest = self.latest | new_figures
        if self._name:
            self._sender.submit(self._send, self._name, version, new_figures)

    def _send(self, name: ClientName, version: int, new_figures: Figures) -> None:
        if self._has_failed and self._is_closing:
            return
        try:
            self._client = self._client or CLIENTS[name](self._folder)
            self._client.send(version, new_figures)
            self._has_failed = False
        except Exception as error:  # noqa: BLE001 (each library has errors of its own)
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._has_failed:
            _LOG.warning(
                "The run goes on, but %s misses figures: %s", self._name, first_line(error)
            )
        self._has_failed = True
