"""``Link``: one two-way stream between two peers. ``RateLimiter``: the limits on what may arrive.

Small data follows its header on the stream. A large adapter is only offered, and the receiver
fetches it in pieces (see ``transfers.py``). Other messages go between the pieces, so a download
does not hold them up.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedrobust.errors import RefusedError
from fedrobust.runtimes.gossip.messages import Fetch, Message, Offer, Piece, RosterNews, WireMessage
from fedrobust.runtimes.gossip.transport import codec

_MAX_QUEUED_MESSAGES = 256
_MAX_QUEUED_FETCHES = 4

MAX_STREAMS = 4
"""How many messages of one organisation may have their data arriving at once."""
MAX_ROSTER_BYTES = 16 << 20
MIN_BYTES_PER_SECOND = 50_000
"""The speed of the slowest link that deadlines allow for."""
_GRACE_SECONDS = 30.0

# The token bucket. A message costs one credit, and more for a large header or for data.
_MAX_CREDIT = 1000.0
_CREDIT_PER_SECOND = 100.0
_DATA_COST = 10.0
_BYTES_PER_CREDIT = 1 << 14


@dataclass
class _Account:
    """One organisation's credit, and the deadline of each message whose data is arriving."""

    credit: float = _MAX_CREDIT
    updated_at: float | None = None
    deadlines: list[float] = field(default_factory=list)


class RateLimiter:
    """A token bucket and ``MAX_STREAMS`` slots for each organisation, over all of its links.

    A method raises ``RefusedError`` when a limit is broken. Every name gets an account, so callers
    pass only names from the roster. ``size_limit`` is the size of the largest adapter to accept.
    """

    def __init__(self, size_limit: int) -> None:
        self._size_limit = size_limit
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    def charge(self, name: str, header_bytes: int, now: float) -> None:
        """Charge for a header. Call this before the header is parsed."""
        self._spend(name, _header_cost(header_bytes), now)

    def refund(self, name: str, header_bytes: int) -> None:
        """Undo ``charge``, for a piece that this peer had asked for."""
        self._accounts[name].credit += _header_cost(header_bytes)

    def require_allowed_size(self, message: Message, size: int) -> None:
        limit = MAX_ROSTER_BYTES if isinstance(message, RosterNews) else self._size_limit
        if size > limit:
            raise RefusedError("oversize: its data is over the limit")

    def open(self, name: str, message: Message, size: int, now: float) -> float:
        """Take a slot for ``size`` bytes of data, and return the time by which they must arrive."""
        self.require_allowed_size(message, size)
        cost = _DATA_COST
        if isinstance(message, RosterNews):
            cost += size / _BYTES_PER_CREDIT / 2
        self._spend(name, cost, now)

        account = self._accounts[name]
        account.deadlines = [deadline for deadline in account.deadlines if deadline > now]
        if len(account.deadlines) >= MAX_STREAMS:
            raise RefusedError("its organisation has too many streams open")
        deadline = now + _GRACE_SECONDS + size / MIN_BYTES_PER_SECOND
        account.deadlines.append(deadline)
        return deadline

    def close(self, name: str, deadline: float) -> None:
        """Free the slot for which ``open`` returned ``deadline``, unless it has expired."""
        deadlines = self._accounts[name].deadlines
        if deadline in deadlines:
            deadlines.remove(deadline)

    def _spend(self, name: str, cost: float, now: float) -> None:
        account = self._accounts[name]
        if account.updated_at is not None:
            account.credit += _CREDIT_PER_SECOND * (now - account.updated_at)
        account.credit = min(_MAX_CREDIT, account.credit)
        account.updated_at = now
        if account.credit < cost:
            raise RefusedError("its organisation is over its rate")
        account.credit -= cost


def _header_cost(header_bytes: int) -> float:
    return 1 + header_bytes / _BYTES_PER_CREDIT


class Transfers(Protocol):
    """What a link needs for moving large data in pieces. ``transfers.py`` implements it."""

    def outbound(self, message: Message) -> WireMessage | None:
        """Return the message with its data, or an offer of it. Return None if the data is gone."""

    def piece(self, fetch: Fetch) -> Piece:
        """Return the first piece of the range that another peer asks for."""

    async def take_offer(self, link: "Link", offer: Offer) -> None:
        """Schedule a download of the offered data, if the peer wants it."""

    def take_piece(self, link: "Link", piece: Piece) -> bool:
        """Store a piece, and return whether it had been asked for."""


@dataclass(frozen=True)
class InboundHandler:
    """What all of a peer's links share, to handle the messages that they read."""

    run: str
    limiter: RateLimiter
    expects: Callable[[Message], Awaitable[bool]]
    """Says whether the peer wants a message, given its header."""
    receive: Callable[[str, Message], Awaitable[None]]
    """Takes the sender's name and a whole message."""
    transfers: Transfers


async def until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run the jobs together until one ends. Then cancel the others, and raise what it raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Link:
    """A stream to one node of another organisation. Await ``serve`` to make it read and write.

    Args:
        name: The organisation at the other end, which TLS has authenticated.
        key: The link key of its node.
        stream: The gRPC call if this peer dialled, or else the call's context.
        handler: Takes what is read.
    """

    def __init__(self, name: str, key: str, stream: Any, handler: InboundHandler) -> None:
        self.name = name
        self.key = key
        self._stream = stream
        self._handler = handler
        self._queue: list[Message | Fetch] = []
        self._fetches_to_answer: deque[Fetch] = deque(maxlen=_MAX_QUEUED_FETCHES)
        self._has_work = asyncio.Event()
        self._ended = asyncio.Event()
        self._fault: RefusedError | None = None

    @property
    def is_up(self) -> bool:
        return not self._ended.is_set()

    def send(self, message: Message | Fetch) -> None:
        """Queue a message, without waiting.

        If a slow reader has filled the queue, the message is dropped. The reader asks for it again.
        """
        if len(self._queue) < _MAX_QUEUED_MESSAGES and message not in self._queue:
            self._queue.append(message)
            self._has_work.set()

    def end(self, fault: RefusedError | None = None) -> None:
        """Make ``serve`` return, or raise ``fault``."""
        self._fault = self._fault or fault
        self._ended.set()

    async def serve(self) -> None:
        """Read and write until the link ends. Raises ``RefusedError`` if the other end errs."""
        try:
            await until_one_ends(self._read_loop(), self._write_loop(), self._ended.wait())
        finally:
            self.end()
        if self._fault:
            raise self._fault

    async def write(self, message: WireMessage) -> None:
        """Write a message to the stream at once. While ``serve`` runs, use ``send`` instead."""
        for chunk in codec.chunks(self._handler.run, message):
            await self._stream.write(chunk)

    async def _write_loop(self) -> None:
        """Write queued messages first, and pieces of data only when no message is waiting."""
        while True:
            await self._has_work.wait()
            if self._queue:
                await self._write_next_message()
            elif self._fetches_to_answer:
                await self._write_next_piece()
            else:
                self._has_work.clear()

    async def _write_next_message(self) -> None:
        # The message stays in the queue until it is written, so that `send` drops a repeat of it.
        queued = self._queue[0]
        message = queued if isinstance(queued, Fetch) else self._handler.transfers.outbound(queued)
        if message:
            await self.write(message)
        del self._queue[0]

    async def _write_next_piece(self) -> None:
        fetch = self._fetches_to_answer.popleft()
        piece = self._handler.transfers.piece(fetch)
        size = len(piece.data)
        if 0 < size < fetch.length:
            remainder = Fetch(fetch.name, fetch.offset + size, fetch.length - size)
            self._fetches_to_answer.appendleft(remainder)
        await self.write(piece)

    async def _read_loop(self) -> None:
        handler = self._handler
        while True:
            raw = await self._stream.read()
            if not isinstance(raw, bytes):  # the end of the stream
                return
            handler.limiter.charge(self.name, len(raw), time.monotonic())
            message, size = codec.read_header(handler.run, raw)
            match message:
                case Offer():
                    handler.limiter.require_allowed_size(message.message, message.size)
                    await handler.transfers.take_offer(self, message)
                case Fetch():
                    self._take_fetch(message)
                case Piece():
                    if handler.transfers.take_piece(self, message):
                        handler.limiter.refund(self.name, len(raw))
                case _:
                    received = await self._read_data(message, size) if size else message
                    if received:
                        await handler.receive(self.name, received)

    def _take_fetch(self, fetch: Fetch) -> None:
        """Queue a fetch. Unless it continues the last one queued, it replaces those queued."""
        if self._fetches_to_answer:
            last = self._fetches_to_answer[-1]
            if fetch.name != last.name or fetch.offset != last.offset + last.length:
                self._fetches_to_answer.clear()
        self._fetches_to_answer.append(fetch)
        self._has_work.set()

    async def _read_data(self, message: Message, size: int) -> Message | None:
        """Read the ``size`` bytes that follow a header, and return the whole message.

        Return None if the stream ends, or if the peer does not want the message. Unwanted data is
        still read, but is not kept.
        """
        limiter = self._handler.limiter
        deadline = limiter.open(self.name, message, size, time.monotonic())
        pieces = []
        remaining = size
        try:
            is_wanted = await self._handler.expects(message)
            async with asyncio.timeout(deadline - time.monotonic()):
                while remaining:
                    raw = await self._stream.read()
                    if not isinstance(raw, bytes):
                        return None
                    piece = codec.read_data(raw, remaining)
                    remaining -= len(piece)
                    if is_wanted:
                        pieces.append(piece)
        except TimeoutError:
            raise RefusedError("its data did not come in time") from None
        finally:
            limiter.close(self.name, deadline)
        return codec.with_pieces(message, pieces) if is_wanted else None
