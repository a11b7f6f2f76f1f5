"""The HTTPS client with which a member reaches the coordinator or the enrolment desk.

It uses the member's proxy and trusted authorities, and turns network failures into two errors
that callers can retry. The server is not trusted, so every body is read with a size limit.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from fedrobust.errors import FedrobustError, InputError, first_line
from fedrobust.runtimes import sockets, versions
from fedrobust.runtimes.transfers import STALL_SECONDS

_CONNECT_SECONDS = 15
_MAX_REASON_BYTES = 400
_PROXY_FAILURES = (httpx.codes.BAD_GATEWAY, httpx.codes.GATEWAY_TIMEOUT)


class LinkLostError(FedrobustError):
    """The coordinator is out of reach or has restarted. The node must activate itself again."""


class ConnectionCutError(LinkLostError):
    """The connection failed, or a proxy could not make one. The same request may yet succeed."""


class Client:
    """Sends requests to one ``HOST:PORT`` address."""

    def __init__(self, address: str, trust: ssl.SSLContext, proxy: str | None) -> None:
        self.address = address
        self._http = httpx.Client(
            base_url=f"https://{address}",
            verify=trust,
            proxy=sockets.proxy_for(address, proxy),
            trust_env=False,
            headers={"accept-encoding": "identity"},
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def request(
        self, method: str, route: str, seconds: float = STALL_SECONDS, **options: Any
    ) -> Iterator[httpx.Response]:
        """Send a request, and yield the response with its body still unread.

        The request times out when no byte has moved for ``seconds``. There is no limit on its
        whole duration. ``options`` are passed to ``httpx``.
        """
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        try:
            with self._http.stream(method, route, timeout=timeout, **options) as response:
                if response.status_code in _PROXY_FAILURES:
                    raise ConnectionCutError(f"a proxy answered {response.status_code}")
                yield response
        except httpx.HTTPError as error:
            certificate_error = sockets.explain_certificate_error(error, self.address)
            if certificate_error:
                raise certificate_error from None
            raise ConnectionCutError(first_line(error) or type(error).__name__) from None


def read_body(response: httpx.Response, limit: int) -> bytes:
    """Read a response's body, and stop at the first chunk that takes it over ``limit`` bytes.

    So a result that is longer than ``limit`` means that the body was too large.
    """
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body)


def failure_reason(response: httpx.Response) -> str:
    """Return why a request failed.

    The coordinator gives its reasons as plain text. Any other body, such as a proxy's error page,
    is described only by its status.
    """
    if response.headers.get("content-type", "").startswith("text/plain"):
        body = read_body(response, _MAX_REASON_BYTES)
        return body[:_MAX_REASON_BYTES].decode(errors="replace")
    return f"the answer was {response.status_code} {response.reason_phrase[:80]}"


def require_same_version(response: httpx.Response) -> None:
    """Raise ``InputError`` if the coordinator's gateway speaks another protocol version."""
    # An error that names no version may come from a proxy, or from a run that has not begun.
    # A success, or the 409 that asks a node to activate itself, is the gateway's own.
    is_from_gateway = (
        versions.VERSION_HEADER in response.headers
        or response.is_success
        or response.status_code == httpx.codes.CONFLICT
    )
    version = versions.version_in(response.headers)
    if is_from_gateway and version != versions.PROTOCOL_VERSION:
        raise InputError(
            versions.version_mismatch("the coordinator", version, local_party="this node")
        )
