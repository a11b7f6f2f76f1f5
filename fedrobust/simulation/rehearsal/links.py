"""``ShapedLinks``: slow and unreliable links for a rehearsal's members.

Each member dials through an HTTP proxy of its own. The proxy limits the member's bandwidth, cuts
its connections at intervals, and refuses them while the member has dropped out.
``members.spread`` has no effect in a rehearsal, since members take the time that they really need.
"""

import asyncio
import re
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from fedrobust.runtimes import sockets

_CHUNK_BYTES = 1 << 15
_BURST_SECONDS = 0.05
"""A link that has been idle may carry this many seconds' worth of bytes at once."""
_TICK_SECONDS = 0.05


@dataclass
class Direction:
    """One direction of a member's link. All of the member's connections share its bandwidth."""

    bytes_per_second: float | None
    """None is no limit."""
    carried: int = 0
    """The bytes that it has carried so far."""
    _busy_until: float = 0.0

    def reserve(self, byte_count: int, now: float) -> float:
        """Queue this many bytes. Returns the time at which they will have passed."""
        self.carried += byte_count
        if self.bytes_per_second:
            start = max(self._busy_until, now - _BURST_SECONDS)
            self._busy_until = start + byte_count / self.bytes_per_second
        return self._busy_until


@dataclass
class MemberLink:
    """A member's connection to the world."""

    up: Direction
    down: Direction
    away_until: float = 0.0
    """The link is down until this time."""
    cuts: int = 0
    """How many times open connections were cut."""
    transports: set[asyncio.WriteTransport] = field(default_factory=set)
    """Both sides of every connection that is open over the link."""

    def cut(self) -> None:
        """Abort every open connection."""
        if self.transports:
            self.cuts += 1
        for transport in list(self.transports):
            transport.abort()


class ShapedLinks:
    """HTTP proxies on loopback, which run in a thread until ``close`` is called.

    Args:
        proxies: The address of each member's proxy.
        targets: The only addresses that may be dialled, each with the party that listens there.
        megabits: Each member's bandwidth in each direction, in Mbit/s.
        cut_every: The seconds between cuts of all connections.
    """

    def __init__(
        self,
        proxies: Mapping[str, str],
        targets: Mapping[str, str],
        megabits: float | None = None,
        cut_every: float | None = None,
    ) -> None:
        speed = megabits * 1e6 / 8 if megabits else None
        self.links = {name: MemberLink(Direction(speed), Direction(speed)) for name in proxies}
        self._targets = targets
        self._cut_every = cut_every
        self._closing = threading.Event()
        listeners = {name: sockets.listen(address, "proxy") for name, address in proxies.items()}
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listeners)], daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def drop(self, name: str, seconds: float) -> None:
        """Take a member's link down for this many seconds."""
        self.links[name].away_until = time.monotonic() + seconds

    async def _serve(self, listeners: Mapping[str, socket.socket]) -> None:
        """Run the proxies until they are closed, and cut links when that is due."""
        servers = [
            await asyncio.start_server(partial(self._accept, self.links[name]), sock=listener)
            for name, listener in listeners.items()
        ]
        last_cut = time.monotonic()
        while not self._closing.is_set():
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            is_cut_due = False
            if self._cut_every and now - last_cut >= self._cut_every:
                is_cut_due = True
                last_cut = now
            for link in self.links.values():
                if is_cut_due or now < link.away_until:
                    link.cut()

        for server in servers:
            server.close()
        for link in self.links.values():
            link.cut()
        await asyncio.sleep(2 * _TICK_SECONDS)  # for the tunnels to end

    async def _accept(
        self, link: MemberLink, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Answer one ``CONNECT`` request from the member whose ``link`` this is."""
        with (
            closing(writer),
            suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError),
        ):
            request = re.match(rb"CONNECT ([!-~]+) ", await reader.readuntil(b"\r\n\r\n"))
            address = request[1].decode() if request else None
            if address is None or address not in self._targets:
                writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
                return
            await self._tunnel(link, address, reader, writer)

    async def _tunnel(
        self,
        link: MemberLink,
        address: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        """Connect a member to ``address``. If a peer listens there, its link is crossed too."""
        crossed = [link]
        outward = [link.up]
        inward = [link.down]
        target_link = self.links.get(self._targets[address])
        if target_link is not None:
            crossed.append(target_link)
            outward.append(target_link.down)
            inward.append(target_link.up)
        if any(time.monotonic() < crossed_link.away_until for crossed_link in crossed):
            return

        target_reader, target_writer = await asyncio.open_connection(
            *sockets.split_address(address)
        )
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        transports = {writer.transport, target_writer.transport}
        for crossed_link in crossed:
            crossed_link.transports |= transports
        try:
            await asyncio.gather(
                _relay(reader, target_writer, outward), _relay(target_reader, writer, inward)
            )
        finally:
            for crossed_link in crossed:
                crossed_link.transports -= transports


async def _relay(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, directions: list[Direction]
) -> None:
    """Copy from ``reader`` to ``writer``, at the speed of the slowest of ``directions``."""
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            if writer.is_closing():
                return
            now = time.monotonic()
            passed = max(direction.reserve(len(chunk), now) for direction in directions)
            await asyncio.sleep(passed - now)
            if not writer.is_closing():
                writer.write(chunk)
                await writer.drain()
