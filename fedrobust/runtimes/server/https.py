"""The HTTPS server on the members' port, and the limits that the desk and the gateway share.

Anyone can reach that port, so the number of connections, the rate of requests, and each body's
size and pace are all bounded.
"""

import asyncio
import math
import socket
import ssl
import threading
from collections.abc import AsyncIterator

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from fedrobust.runtimes.transfers import STALL_SECONDS

MAX_CONNECTIONS = 4096
REQUESTS_PER_SECOND = 10
MAX_BURST = 50

_CLOSE_SECONDS = 5


class TokenBucket:
    """Allows ``REQUESTS_PER_SECOND`` on average, and up to ``MAX_BURST`` requests at once."""

    def __init__(self) -> None:
        self._tokens = float(MAX_BURST)
        self._last_refill = -math.inf

    def allows(self, now: float) -> bool:
        """Take a token for one request. Return False if there is none."""
        earned = (now - self._last_refill) * REQUESTS_PER_SECOND
        self._tokens = min(MAX_BURST, self._tokens + earned)
        self._last_refill = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class TurnedAwayError(Exception):
    """A request is refused, and its connection closed.

    ``cause`` is one of a few fixed words, by which refusals are counted. ``message`` is for the
    caller.
    """

    def __init__(self, status: int, cause: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.cause = cause

    def response(self) -> Response:
        return PlainTextResponse(str(self), self.status, {"connection": "close"})


class HttpsServer:
    """Serves ``app`` on a thread of its own, from construction until ``close``."""

    def __init__(self, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http="h11",  # this parser bounds the size of the headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=STALL_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = tls  # the caller's context, into which it can load a renewed certificate
        self._server = uvicorn.Server(config)
        event_loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=event_loop.run_until_complete, args=[self._server.serve([listener])], daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(_CLOSE_SECONDS)


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    """Yield a request's body as it arrives. Raises ``TimeoutError`` if it stalls."""
    stream = request.stream()
    while chunk := await asyncio.wait_for(anext(stream, b""), STALL_SECONDS):
        yield chunk


async def read_body(request: Request, limit: int) -> bytes:
    """Return a request's whole body. The request is turned away once it passes ``limit`` bytes."""
    body = bytearray()
    async for chunk in body_chunks(request):
        if len(body) + len(chunk) > limit:
            raise oversize_error(limit)
        body += chunk
    return bytes(body)


def oversize_error(limit: int) -> TurnedAwayError:
    return TurnedAwayError(413, "oversize", f"oversize: the limit is {limit:,} bytes")
