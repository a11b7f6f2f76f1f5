"""A member's side of HTTPS: its proxy, its authorities, and limits on what it reads."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from fedrobust.errors import FedrobustError, InputError, first_line
from fedrobust.runtimes import sockets, versions
from fedrobust.runtimes.transfers import STALL_SECONDS

_CONNECT_SECONDS = 15
_MOST_CAUSE_BYTES = 400


class LostError(FedrobustError):
    """The coordinator is out of reach or has restarted. Activate the node again."""


class CutError(LostError):
    """The connection failed, or a proxy could not make one. The same request may yet succeed."""


class Client:
    """Requests to one address. A time-out is on progress, and never on a whole request."""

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
        """The response, with its body still to be read."""
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        try:
            with self._http.stream(method, route, timeout=timeout, **options) as response:
                if response.status_code in (httpx.codes.BAD_GATEWAY, httpx.codes.GATEWAY_TIMEOUT):
                    raise CutError(f"a proxy answered {response.status_code}")
                yield response
        except httpx.HTTPError as error:
            cause = first_line(error) or type(error).__name__
            raise sockets.distrust(error, self.address) or CutError(cause) from None


def read(response: httpx.Response, limit: int) -> bytes:
    """The body, cut short once it is over ``limit``."""
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body)


def require_same_version(response: httpx.Response) -> None:
    """Raise ``InputError`` if a response of the gateway is of another protocol version."""
    # An error that names no version may come from a proxy, or from a run that has not begun.
    from_gateway = (
        versions.VERSION_HEADER in response.headers
        or response.is_success
        or response.status_code == httpx.codes.CONFLICT
    )
    version = versions.version_in(response.headers)
    if from_gateway and version != versions.PROTOCOL_VERSION:
        raise InputError(
            versions.version_mismatch("the coordinator", version, local_party="this node")
        )


def cause_in(response: httpx.Response) -> str:
    """Why a request failed. A proxy's page is known by its status alone."""
    if response.headers.get("content-type", "").startswith("text/plain"):
        return read(response, _MOST_CAUSE_BYTES)[:_MOST_CAUSE_BYTES].decode(errors="replace")
    return f"the answer was {response.status_code} {response.reason_phrase[:80]}"
