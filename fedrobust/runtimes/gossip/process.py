"""``peer``: check everything, then train, gossip and agree."""

import asyncio
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from fedrobust import files
from fedrobust.progress import Log, Progress, silent
from fedrobust.runtimes import sockets, status
from fedrobust.runtimes.gossip.messages import Message
from fedrobust.runtimes.gossip.node import PeerNode
from fedrobust.runtimes.gossip.transport import transfers
from fedrobust.runtimes.gossip.transport.link import InboundHandler, RateLimiter, until_one_ends
from fedrobust.runtimes.gossip.transport.network import Network
from fedrobust.runtimes.node.personal import has_personal
from fedrobust.runtimes.node.settings import PeerFile
from fedrobust.runtimes.status import Watch
from fedrobust.runtimes.transfers import DOWNLOADING, Transfer

T = TypeVar("T")

_TICK_SECONDS = 0.2
_UNLINKED_SECONDS = 10
"""Longer than a link that is cut takes to come back."""


def peer(
    settings: PeerFile,
    folder: Path,
    log: Log,
    make: Any = None,
    *,
    dry: bool = False,
    progress: Progress = silent,
) -> None:
    """Returns when there is an agreed adapter, and the others have had time to take it."""
    with ExitStack() as stack:
        stack.callback(files.lock_folder(folder).release)
        if settings.listen:
            sockets.listen(settings.listen, "listen").close()  # gRPC would not say what is wrong
        node = stack.enter_context(closing(PeerNode(settings, folder, log, make, progress)))
        stack.callback((folder / status.FILE).unlink, missing_ok=True)
        if dry:
            return
        if not has_personal(folder):  # or else the others have long had the adapter
            asyncio.run(Peering(settings, node, log, progress).run())
            shutil.rmtree(folder / transfers.FOLDER, ignore_errors=True)
        node.write_personal()


class Peering:
    """The event loop only moves bytes. The peer has a thread of its own, and training another."""

    def __init__(self, settings: PeerFile, node: PeerNode, log: Log, progress: Progress) -> None:
        self._settings, self._node, self._log, self._peer = settings, node, log, node.peer
        self._thread = ThreadPoolExecutor(1)
        self._progress, self._began = progress, time.monotonic()
        self._fetcher = transfers.Fetcher(
            node.history.store, lambda: self.network.links, self._expects, self._receive
        )
        run, limiter = node.history.start.run, RateLimiter(self._peer.size_limit)
        handler = InboundHandler(run, limiter, self._expects, self._receive, self._fetcher)
        self.network: Network = Network(node.key, handler, self._report, settings.proxy)
        self._linked: dict[str, float] = {}
        self._trusted: object = None
        self._reported: set[tuple[str, str]] = set()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        await self._trust()
        if self._settings.listen:
            await self.network.listen(self._settings.listen)
        self._log(
            "ready",
            f"Listening on {self._settings.listen}."
            if self._settings.listen
            else "Dialling out only.",
        )
        others = (pair for pair in self._settings.addresses() if pair[0] != self._peer.name)
        dials = [self.network.dial(name, address) for name, address in others]
        try:
            await until_one_ends(self._drive(), self._train(), *dials)
        finally:
            await self._fetcher.close()
            await self.network.close()
            self._thread.shutdown()

    async def _drive(self) -> None:
        node, written = self._node, 0.0
        watch = Watch([Path(self._settings.roster)], node.read_roster, self._log)
        while not node.is_over(
            now := time.monotonic(), sending=now - self._fetcher.served < _UNLINKED_SECONDS
        ):
            if self._fetcher.failure:
                raise self._fetcher.failure
            downloads = self._measure(now)
            await self._on_thread(watch.poll)
            outbox = await self._on_thread(node.advance)
            await self._trust()
            for name, message in outbox:
                self.network.send(name, message)
            if time.monotonic() - written > status.EVERY_SECONDS:
                linked, written = {link.name for link in self.network.links}, time.monotonic()
                await self._on_thread(
                    node.publish, linked, downloads, dict(self.network.turned_away)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _TICK_SECONDS)
            self._changed.clear()
        await asyncio.sleep(2 * _TICK_SECONDS)  # for its last words to leave

    def _measure(self, now: float) -> dict[str, object]:
        """Tell the peer how its links are. Returns each download's progress, by sender."""
        peer, sources = self._peer, self._fetcher.sources
        self._linked |= {link.name: now for link in self.network.links}
        since = {name: self._linked.get(name, self._began) for name in peer.step.neighbours}
        peer.anti_entropy.unlinked = {n for n, at in since.items() if now - at > _UNLINKED_SECONDS}
        peer.pace = self._fetcher.pace(peer.size_limit // 2)
        own = {name: each.download for name, each in sources.items() if each.download}
        peer.anti_entropy.heard |= {name: now for name in own if self._linked.get(name) == now}
        if own and peer.step.trained is not None:
            done, size = (
                sum(d.have for d in own.values()),
                sum(d.reference.size for d in own.values()),
            )
            self._progress(DOWNLOADING, done, size)
        return {n: asdict(Transfer("download", d.have, d.reference.size)) for n, d in own.items()}

    async def _train(self) -> None:
        while True:
            if task := await self._on_thread(self._peer.task):
                payload, figures = await asyncio.to_thread(self._node.train, task)
                await self._on_thread(self._peer.trained, task, payload, time.monotonic(), figures)
                del task, payload  # or both would be held through the merge
                self._changed.set()
            elif request := await self._on_thread(self._peer.request):
                verdict = await asyncio.to_thread(self._node.judge, request)
                await self._on_thread(self._peer.judged, request, verdict, time.monotonic())
                self._changed.set()
            elif self._peer.agreement.done and not self._node.history.finish:
                await self._on_thread(self._node.finish)
            else:
                await asyncio.sleep(_TICK_SECONDS / 4)

    async def _expects(self, message: Message) -> bool:
        return await self._on_thread(self._peer.expects, message)

    async def _receive(self, name: str, message: Message) -> None:
        await self._on_thread(self._node.receive, name, message)
        self._changed.set()

    async def _on_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, call, *arguments)

    async def _trust(self) -> None:
        membership, roster = self._peer.membership, self._node.history.roster
        if roster and self._trusted != (state := (roster.latest.number, len(membership.proofs))):
            await self.network.trust(roster.latest, list(membership.proofs))
            self._trusted = state

    def _report(self, name: str, what: str) -> None:
        """Each thing once, so that nobody can fill the log."""
        if (name, what) not in self._reported:
            self._reported.add((name, what))
            hint = " Compare your job files." * ("another run" in what)
            self._log(
                what.partition(":")[0],
                f"{name} {what.replace('refused', 'was refused')}.{hint}",
                organisation=name,
            )
