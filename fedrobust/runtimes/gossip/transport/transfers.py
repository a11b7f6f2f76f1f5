"""Move large adapters between peers in pieces, so that a transfer resumes after a cut or a restart.

The sender sends an ``Offer``, which names the adapter by its hash. If the receiver wants it, it
sends a ``Fetch`` for each range, and the sender answers with a ``Piece`` at a time. An adapter that
several peers offer is usually fetched from only one.

Each organisation sends one adapter at a time, into files of its own. So wrong data from one sender
spoils no other sender's download.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedrobust.errors import FedrobustError, RefusedError
from fedrobust.ledger.store import DamagedError, Store
from fedrobust.runtimes.gossip.messages import (
    Blob,
    Fetch,
    Message,
    Offer,
    Piece,
    Update,
    WireMessage,
)
from fedrobust.runtimes.gossip.transport.codec import CHUNK_BYTES, MAX_LISTED
from fedrobust.runtimes.gossip.transport.link import MIN_BYTES_PER_SECOND, Link
from fedrobust.runtimes.transfers import STALL_SECONDS, Inbox, Reference

FOLDER = "incoming"
"""The folder of partial downloads, inside the run folder."""

_PARTIAL_FILES_PER_SOURCE = 3
_MAX_REMEMBERED_OFFERS = 4096
_POLL_SECONDS = 0.25
_RECHECK_SECONDS = 1
"""How often a download asks whether the peer still wants it."""
_MAX_WINDOW_BYTES = 128 * CHUNK_BYTES
_SPEED_MEMORY_SECONDS = 30
_SECOND_SOURCE_SPEEDUP = 4
"""A second source is started beside the first only if it should finish this many times sooner."""


@dataclass
class Speed:
    """A moving average of a source's speed, over the time in which its data was awaited."""

    _bytes: float = 0.0
    _seconds: float = 0.0

    def add(self, byte_count: int, seconds: float) -> None:
        decay = math.exp(-seconds / _SPEED_MEMORY_SECONDS)
        self._bytes = decay * self._bytes + byte_count
        self._seconds = decay * self._seconds + seconds

    @property
    def bytes_per_second(self) -> float | None:
        """None until some data has come, or two seconds have passed without any."""
        if self._bytes or self._seconds > 2:
            return self._bytes / self._seconds
        return None


@dataclass
class Download:
    """The progress of one adapter from one source."""

    reference: Reference
    received: int
    """The number of bytes that are on disk."""
    link: Link | None = None
    requested: int = 0
    """The offset up to which data has been asked for on ``link``."""
    is_unavailable: bool = False
    """Whether the source has said that it does not have the data."""


@dataclass
class Source:
    """An organisation that has offered adapters to this peer."""

    name: str
    inbox: Inbox
    offers: dict[Offer, str] = field(default_factory=dict)
    """The offers still to fetch, each with the link key of the node that made it."""
    speed: Speed = field(default_factory=Speed)
    download: Download | None = None
    piece_arrived: asyncio.Event = field(default_factory=asyncio.Event)

    def seconds_for(self, size: int) -> float | None:
        """Estimate the time that ``size`` bytes take from this source, if its speed is known."""
        speed = self.speed.bytes_per_second
        return None if speed is None else size / max(speed, 1)


class PeerTransfers:
    """Both sides of a peer's transfers: it offers and serves adapters, and downloads them.

    Args:
        store: The peer's objects.
        links: Returns the peer's open links.
        wants: Says whether the peer wants a message, given its header.
        receive: Takes the sender's name and a message whose data has all arrived.
    """

    def __init__(
        self,
        store: Store,
        links: Callable[[], Iterable[Link]],
        wants: Callable[[Message], Awaitable[bool]],
        receive: Callable[[str, Message], Awaitable[None]],
    ) -> None:
        self._store = store
        self._links = links
        self._wants = wants
        self._receive = receive

        self._offered: dict[str, Path] = {}
        """The files that this peer has offered, by hash, oldest first."""
        self.last_served = -math.inf
        """The time at which a piece was last sent."""

        self.sources: dict[str, Source] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """For each source, the task that works through its offers."""
        self._memory_lock = asyncio.Lock()
        """Held while a downloaded adapter is in memory, so that there is only one at a time."""
        self.failure: BaseException | None = None
        """An error, such as a full disk, that must stop the whole peer and not only one link."""

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def downloads(self) -> dict[str, Download]:
        """Return the downloads that are under way, by the name of their source."""
        return {name: source.download for name, source in self.sources.items() if source.download}

    def slowest_transfer_seconds(self, size: int) -> float:
        """Estimate the time that ``size`` bytes take from the slowest source.

        No source counts as slower than ``MIN_BYTES_PER_SECOND``.
        """
        estimates = [source.seconds_for(size) or 0 for source in self.sources.values()]
        return min(max(estimates, default=0), size / MIN_BYTES_PER_SECOND)

    # Sending

    def outbound(self, message: Message) -> WireMessage | None:
        """Return what goes on a link for a message from the peer's outbox.

        Stored data that fits one chunk goes with the message, and larger data is offered. Return
        None if the data has been pruned.
        """
        if not isinstance(message, Update | Blob) or message.data:
            return message
        path = self._store.path_of(message.name)
        try:
            size = path.stat().st_size
            if size <= CHUNK_BYTES:
                return replace(message, data=path.read_bytes())
        except FileNotFoundError:
            return None
        self._offered.pop(message.name, None)  # so that it becomes the newest
        self._offered[message.name] = path
        if len(self._offered) > _MAX_REMEMBERED_OFFERS:
            del self._offered[next(iter(self._offered))]
        return Offer(message, size)

    def piece(self, fetch: Fetch) -> Piece:
        """Return the first chunk of a range. It is empty unless this peer has offered the data."""
        data = b""
        if fetch.name in self._offered:
            # The file may have been pruned, and the offset may be too large to seek to.
            with suppress(OSError, ValueError), self._offered[fetch.name].open("rb") as file:
                file.seek(fetch.offset)
                self.last_served = time.monotonic()
                data = file.read(min(fetch.length, CHUNK_BYTES))
        return Piece(fetch.name, fetch.offset, data)

    # Receiving

    async def take_offer(self, link: Link, offer: Offer) -> None:
        """Queue an offer for download, if the peer wants it."""
        if not await self._wants(offer.message):
            return
        if link.name not in self.sources:
            inbox = Inbox(self._store.folder / FOLDER / link.name, _PARTIAL_FILES_PER_SOURCE)
            self.sources[link.name] = Source(link.name, inbox)
        source = self.sources[link.name]
        if offer in source.offers or len(source.offers) < MAX_LISTED:
            source.offers[offer] = link.key
        if link.name not in self._tasks or self._tasks[link.name].done():
            task = asyncio.create_task(self._download_offers(source))
            task.add_done_callback(self._record_failure)
            self._tasks[link.name] = task

    def take_piece(self, link: Link, piece: Piece) -> bool:
        """Store a piece if it is the next one that was asked for. Return whether it is."""
        source = self.sources.get(link.name)
        if source is None or source.download is None:
            return False
        download = source.download
        is_next_piece = (
            download.link is link
            and download.received < download.requested
            and piece.name == download.reference.name
            and piece.offset == download.received
        )
        if not is_next_piece:
            return False

        if not piece.data:
            download.is_unavailable = True
        elif len(piece.data) != min(CHUNK_BYTES, download.reference.size - download.received):
            raise RefusedError("garbage: a piece has the wrong length")
        else:
            try:
                source.inbox.append(download.reference, piece.data)
                download.received += len(piece.data)
            except FedrobustError as error:
                self.failure = error
        source.piece_arrived.set()
        return True

    def _record_failure(self, task: asyncio.Task[None]) -> None:
        if self.failure is None and not task.cancelled():
            self.failure = task.exception()

    async def _download_offers(self, source: Source) -> None:
        """Work through a source's offers, one at a time.

        An offer that another source is already sending stays in the queue, in case that one fails.
        """
        while source.offers:
            startable = (offer for offer in source.offers if self._should_start(source, offer))
            offer = next(startable, None)
            if offer is None:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                await self._download_and_deliver(source, offer)
                del source.offers[offer]

    def _should_start(self, source: Source, offer: Offer) -> bool:
        """Return whether to fetch an offer now, though another source may be sending the same data.

        A much faster source starts anyway, and so does an update's author whose speed is not known.
        So a slow or stalling sender cannot hold an adapter back by offering it first.
        """
        message = offer.message
        seconds_needed = source.seconds_for(offer.size)
        if seconds_needed is None:
            if isinstance(message, Update) and message.envelope.organisation == source.name:
                return True
            # Assume that this source is as fast as the fastest known.
            estimates = [other.seconds_for(offer.size) for other in self.sources.values()]
            seconds_needed = min((seconds for seconds in estimates if seconds), default=math.inf)

        for other in self.sources.values():
            download = other.download
            if download and download.reference.name == message.name:
                seconds_left = other.seconds_for(download.reference.size - download.received) or 0
                if seconds_left <= _SECOND_SOURCE_SPEEDUP * seconds_needed:
                    return False
        return True

    async def _download_and_deliver(self, source: Source, offer: Offer) -> None:
        """Hand the whole message to the peer, unless it is no longer wanted or cannot be had."""
        reference = Reference(offer.message.name, offer.size)
        download = Download(reference, received=source.inbox.bytes_received(reference))
        source.download = download
        try:
            if not await self._download(source, offer, download):
                return
            async with self._memory_lock:
                data = await asyncio.to_thread(self._read_adapter, source, reference)
                await self._receive(source.name, replace(offer.message, data=data))
            source.inbox.discard(reference)
        except RefusedError as refusal:
            if download.link:
                download.link.end(refusal)
        finally:
            source.download = None

    def _read_adapter(self, source: Source, reference: Reference) -> bytes:
        """Read the adapter from the store if it is there, and otherwise from the download."""
        try:
            return self._store.get(reference.name)
        except DamagedError:  # which the store also raises for a missing object
            return source.inbox.read(reference)

    async def _download(self, source: Source, offer: Offer, download: Download) -> bool:
        """Request pieces until the data is complete. Return False if the download is given up."""
        now = time.monotonic()
        progressed_at = now
        checked_at = -math.inf
        counted_bytes = download.received
        while not (download.is_unavailable or self.failure):
            if now - checked_at > _RECHECK_SECONDS:
                checked_at = now
                if not await self._wants(offer.message):
                    return False
            if download.received >= offer.size or self._store.has(download.reference.name):
                return True

            self._request_more(source, source.offers[offer], download)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await source.piece_arrived.wait()
            source.piece_arrived.clear()

            pass_began = now
            now = time.monotonic()
            new_bytes = download.received - counted_bytes
            counted_bytes = download.received
            source.speed.add(new_bytes, now - pass_began)
            if new_bytes > 0:
                progressed_at = now
            elif now - progressed_at > STALL_SECONDS:
                source.speed = Speed()
                return False
        return False

    def _request_more(self, source: Source, node_key: str, download: Download) -> None:
        """Keep two one-second windows of data on their way, so other messages wait no longer."""
        if download.link is None or not download.link.is_up:
            # Requests on a lost link are lost too. Go on from what has come, on the newest link.
            links = [link for link in self._links() if link.is_up and link.key == node_key]
            download.link = links[-1] if links else None
            download.requested = download.received
        if download.link is None:
            return

        chunks_per_second = math.ceil((source.speed.bytes_per_second or 0) / CHUNK_BYTES)
        window = min(max(chunks_per_second, 2) * CHUNK_BYTES, _MAX_WINDOW_BYTES)
        in_flight = download.requested - download.received
        not_requested = download.reference.size - download.requested
        if not_requested > 0 and in_flight <= window:
            length = min(window, not_requested)
            download.link.send(Fetch(download.reference.name, download.requested, length))
            download.requested += length
