"""The server's main loop, which moves the run on and keeps Flower's SuperLink alive.

Nodes' requests are served on other threads, by the gateway. This loop does all that depends on
time: it merges when a merge is due, hands out tasks, reloads changed files and writes the status.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import httpx

from fedrobust.errors import first_line
from fedrobust.flower.superlink import SuperLink
from fedrobust.progress import Log
from fedrobust.runtimes import status
from fedrobust.runtimes.server.dispatcher import TaskDispatcher
from fedrobust.runtimes.status import FileWatch

_TICK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 5
_RESTART_PAUSE_SECONDS = 1


class ServerLoop:
    """Owns the SuperLink's process, and starts another whenever it fails.

    Args:
        watches: The files to reload when they change.
        address: Where the server listens, for the log.
    """

    def __init__(
        self, dispatcher: TaskDispatcher, watches: list[FileWatch], address: str, log: Log
    ) -> None:
        self._dispatcher = dispatcher
        self._watches = watches
        self._address = address
        self._log = log
        self._folder = dispatcher.run.history.store.folder
        self._link: SuperLink | None = None
        self._heartbeats = threading.Thread()
        self._last_status = 0.0

    def run_while(self, condition: Callable[[], bool]) -> None:
        """Keep the run going for as long as ``condition`` holds."""
        while True:
            try:
                link = self._link or self._start_link()
                while condition():
                    self._tick(link)
                return
            except httpx.HTTPError as error:
                self.close()
                message = f"The SuperLink failed ({first_line(error)}). Starting another."
                self._log("restart", message)
                time.sleep(_RESTART_PAUSE_SECONDS)

    def close(self) -> None:
        """Stop the SuperLink."""
        if self._link is None:
            return
        try:
            with self._dispatcher.lock:
                self._dispatcher.connect(None)
        finally:
            self._link.close()
            self._link = None

    def _start_link(self) -> SuperLink:
        link = SuperLink(self._folder / "superlink")
        self._link = link  # from here on, `close` ends its process
        link.open_run()
        with self._dispatcher.lock:
            self._dispatcher.connect(link)
        self._log("serving", f"Serving on {self._address}.", superlink=link.process.pid)
        self._heartbeats = threading.Thread(target=self._send_heartbeats, args=[link], daemon=True)
        self._heartbeats.start()
        return link

    def _tick(self, link: SuperLink) -> None:
        """Wait briefly for news from a node, and then do what is due."""
        dispatcher = self._dispatcher
        dispatcher.changed.wait(_TICK_SECONDS)
        dispatcher.changed.clear()
        if dispatcher.failure:
            raise dispatcher.failure
        if link.process.poll() is not None or not self._heartbeats.is_alive():
            raise httpx.HTTPError("it has ended")

        with dispatcher.lock:
            for watch in self._watches:
                watch.poll()
            now = time.monotonic()
            dispatcher.run.advance(now, dispatcher.expected(now))
            now = time.monotonic()  # a merge can take minutes
            dispatcher.dispatch(now)
            if now - self._last_status > status.STATUS_INTERVAL_SECONDS:
                status.write_status(self._folder, dispatcher.snapshot(now))
                self._last_status = now

    def _send_heartbeats(self, link: SuperLink) -> None:
        """Send heartbeats until the SuperLink fails.

        This has its own thread, since the SuperLink ends a run that is quiet during a long merge.
        """
        with suppress(httpx.HTTPError):
            while True:
                link.heartbeat()
                time.sleep(_HEARTBEAT_SECONDS)
        self._dispatcher.changed.set()
