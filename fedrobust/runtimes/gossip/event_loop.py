"""``PeerLoop``: runs a peer on the real network, until the peers have agreed on an adapter.

The work is spread over three threads, so that no kind of work holds up another:

- The asyncio event loop only moves bytes.
- The *peer thread* makes the calls that change the ``Peer``, one at a time. Merges run there.
- A third thread trains and judges.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from fedrobust.progress import Log, Progress
from fedrobust.runtimes import status
from fedrobust.runtimes.gossip.messages import Message
from fedrobust.runtimes.gossip.node import PeerNode
from fedrobust.runtimes.gossip.transport.link import InboundHandler, RateLimiter, until_one_ends
from fedrobust.runtimes.gossip.transport.network import Network
from fedrobust.runtimes.gossip.transport.transfers import Download, PeerTransfers
from fedrobust.runtimes.node.settings import PeerFile
from fedrobust.runtimes.protocol import SilenceError
from fedrobust.runtimes.status import FileWatch
from fedrobust.runtimes.transfers import DOWNLOADING, Transfer

T = TypeVar("T")

_TICK_SECONDS = 0.2
_UNLINKED_SECONDS = 10
"""After this long without a link, a neighbour is unlinked. A link that is cut returns sooner."""


class PeerLoop:
    """Joins a ``PeerNode`` to a ``Network``. Await ``run`` once."""

    def __init__(self, settings: PeerFile, node: PeerNode, log: Log, progress: Progress) -> None:
        self._settings = settings
        self._node = node
        self._peer = node.peer
        self._log = log
        self._progress = progress
        self._peer_thread = ThreadPoolExecutor(1)

        self._fetcher = PeerTransfers(
            node.history.store, lambda: self._network.links, self._expects, self._receive
        )
        handler = InboundHandler(
            run=node.history.start.run,
            limiter=RateLimiter(self._peer.size_limit),
            expects=self._expects,
            receive=self._receive,
            transfers=self._fetcher,
        )
        self._network: Network = Network(node.key, handler, log, settings.proxy)

        self._started_at = time.monotonic()
        self._last_linked: dict[str, float] = {}
        self._trusted_membership: tuple[int, int] | None = None
        """The roster's version and the number of evictions that the network was last told of."""
        self._peer_changed = asyncio.Event()

    async def run(self) -> None:
        """Listen, dial the other peers, train and tick, until the node may exit or a part fails."""
        await self._update_trusted_keys()
        if self._settings.listen:
            await self._network.listen(self._settings.listen)
            self._log("ready", f"Listening on {self._settings.listen}.")
        else:
            self._log("ready", "Dialling out only.")
        dials = [
            self._network.dial(name, address)
            for name, address in self._settings.addresses()
            if name != self._peer.name
        ]
        try:
            await until_one_ends(self._tick_until_over(), self._work_forever(), *dials)
        finally:
            await self._fetcher.close()
            await self._network.close()
            self._peer_thread.shutdown()

    async def _tick_until_over(self) -> None:
        """Tick the peer after each change, and at least every ``_TICK_SECONDS``."""
        roster_watch = FileWatch([Path(self._settings.roster)], self._node.reload_roster, self._log)
        status_written_at = 0.0
        while not self._may_exit():
            if self._fetcher.failure:
                raise self._fetcher.failure
            downloads = self._fetcher.downloads()
            self._tell_peer_about_links(downloads)
            self._show_download_progress(downloads)

            await self._on_peer_thread(roster_watch.poll)
            outbox = await self._on_peer_thread(self._node.tick)
            await self._update_trusted_keys()
            for recipient, message in outbox:
                self._network.send(recipient, message)

            if time.monotonic() - status_written_at > status.STATUS_INTERVAL_SECONDS:
                status_written_at = time.monotonic()
                await self._write_status()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._peer_changed.wait(), _TICK_SECONDS)
            self._peer_changed.clear()
        await asyncio.sleep(2 * _TICK_SECONDS)  # for the last messages to leave

    async def _work_forever(self) -> None:
        """Do the slow work that the peer asks for: train, judge, and evaluate the final adapter."""
        while True:
            if await self._train_if_due() or await self._judge_if_due():
                self._peer_changed.set()
            elif self._peer.agreement.done and not self._node.history.finish:
                await self._on_peer_thread(self._node.finish)
            else:
                await asyncio.sleep(_TICK_SECONDS / 4)

    async def _train_if_due(self) -> bool:
        """Return whether there was a task. Its tensors are freed on return, ahead of the merge."""
        task = await self._on_peer_thread(self._peer.task)
        if task is None:
            return False
        try:
            payload, metrics = await asyncio.to_thread(self._node.train, task)
        except SilenceError:
            await self._on_peer_thread(self._peer.skip_training, task, time.monotonic())
            return True
        await self._on_peer_thread(self._peer.trained, task, payload, time.monotonic(), metrics)
        return True

    async def _judge_if_due(self) -> bool:
        """Return whether this peer gave a verdict on a merge."""
        request = await self._on_peer_thread(self._peer.request)
        if request is None:
            return False
        try:
            verdict = await asyncio.to_thread(self._node.judge, request)
        except SilenceError:
            return False  # the review goes on when this peer has timed out
        await self._on_peer_thread(self._peer.publish_verdict, request, verdict, time.monotonic())
        return True

    def _may_exit(self) -> bool:
        now = time.monotonic()
        is_uploading = now - self._fetcher.last_served < _UNLINKED_SECONDS
        return self._node.may_exit(now, is_uploading=is_uploading)

    def _linked_names(self) -> set[str]:
        return {link.name for link in self._network.links}

    def _tell_peer_about_links(self, downloads: dict[str, Download]) -> None:
        """Tell the peer which neighbours have no link, which are sending, and how slowly."""
        peer = self._peer
        now = time.monotonic()
        for name in self._linked_names():
            self._last_linked[name] = now
            if name in downloads:  # a sender is alive, though its message has not arrived yet
                peer.anti_entropy.last_heard[name] = now
        peer.anti_entropy.unlinked = {
            name
            for name in peer.step.neighbours
            if now - self._last_linked.get(name, self._started_at) > _UNLINKED_SECONDS
        }
        adapter_size = peer.size_limit // 2
        peer.transfer_seconds = self._fetcher.slowest_transfer_seconds(adapter_size)

    def _show_download_progress(self, downloads: dict[str, Download]) -> None:
        if downloads and self._peer.step.trained is not None:
            received = sum(download.received for download in downloads.values())
            total = sum(download.reference.size for download in downloads.values())
            self._progress(DOWNLOADING, received, total)

    async def _write_status(self) -> None:
        transfers = {
            name: asdict(Transfer("download", download.received, download.reference.size))
            for name, download in self._fetcher.downloads().items()
        }
        turned_away = dict(self._network.turned_away)
        await self._on_peer_thread(
            self._node.write_status, self._linked_names(), transfers, turned_away
        )

    async def _update_trusted_keys(self) -> None:
        """After a new roster or an eviction, tell the network which keys may link."""
        roster = self._node.history.roster
        if roster is None:
            return
        evicted = list(self._peer.membership.proofs)
        membership = (roster.latest.number, len(evicted))
        if membership != self._trusted_membership:
            await self._network.trust(roster.latest, evicted)
            self._trusted_membership = membership

    async def _expects(self, message: Message) -> bool:
        return await self._on_peer_thread(self._peer.expects, message)

    async def _receive(self, sender: str, message: Message) -> None:
        await self._on_peer_thread(self._node.receive, sender, message)
        self._peer_changed.set()

    async def _on_peer_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._peer_thread, function, *arguments)
