"""The network checks of ``fedrobust doctor``: can this machine reach its federation?

Each public function tries the steps of a connection in order (DNS, TCP, any proxy's tunnel, TLS,
and then the credentials), and stops at the first that fails, so that it can be named.
"""

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from fedrobust.errors import FedrobustError, InputError, RefusedError, first_line
from fedrobust.flower import fleet
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import link_key, read_node_key
from fedrobust.runtimes import https, sockets, versions
from fedrobust.runtimes.enrolment.client import DeskClient, context_trusting, fetch_authorities
from fedrobust.runtimes.enrolment.invitations import Invitation
from fedrobust.runtimes.node.settings import MemberFile, PeerFile

_TIMEOUT_SECONDS = 10

Checks = dict[str, Callable[[], str]]
"""Checks in order, by step name. Each returns what it found, or raises ``FedrobustError``."""


@dataclass(frozen=True)
class Step:
    """The result of one step towards one address."""

    address: str
    step: str
    ok: bool
    detail: str


def check_invitation_route(invitation: Invitation, company: Path | None) -> Iterator[Step]:
    """Check the way to an invitation's desk, without using the invitation up.

    ``company`` is the certificate of a company that inspects TLS.
    """
    address = invitation.address

    def trusted_context() -> ssl.SSLContext:
        return context_trusting(fetch_authorities(invitation, company, proxy=None))

    def check_invitation() -> str:
        with closing(DeskClient(address, trusted_context(), proxy=None)) as desk:
            desk.ask(invitation)
        return f"it can be used, by {invitation.name}"

    checks = _route_checks(address, chosen_proxy=None)
    checks["TLS"] = lambda: _check_tls(address, trusted_context(), proxy=None)
    checks["Invitation"] = check_invitation
    return _run_checks(address, checks)


def check_member_route(settings: MemberFile) -> Iterator[Step]:
    """Check the way to a member's coordinator, without disturbing a node that is running."""
    address, proxy = settings.coordinator, settings.proxy
    trust = sockets.client_context(settings.authority)
    key = read_node_key(Path(settings.key))

    def check_credentials() -> str:
        headers = versions.version_header() | fleet.credentials(key.link)
        with (
            closing(https.Client(address, trust, proxy)) as client,
            client.request("POST", fleet.HEARTBEAT, _TIMEOUT_SECONDS, headers=headers) as response,
        ):
            https.require_same_version(response)
            # A conflict means that the credentials are good, and that the node is not running.
            if response.is_success or response.status_code == httpx.codes.CONFLICT:
                return f"the coordinator knows this node of {key.name}, and the clocks agree"
            raise RefusedError(https.failure_reason(response))

    checks = _route_checks(address, proxy)
    checks["TLS"] = lambda: _check_tls(address, trust, proxy)
    checks["Key and clock"] = check_credentials
    return _run_checks(address, checks)


def check_peer_route(settings: PeerFile) -> Iterator[Step]:
    """Check the way to each of the other peers that a peer's file lists."""
    from fedrobust.runtimes.gossip.transport import network  # gRPC is slow to import

    key = read_node_key(Path(settings.key))
    cards = read_roster(Path(settings.roster)).latest.organisations
    nodes_by_name = {card.name: card.nodes for card in cards}

    def check_mutual_tls(name: str, address: str) -> str:
        link_keys = [link_key(node) for node in nodes_by_name.get(name, [])]
        if not network.completes_handshake(
            address, link_keys, key, settings.proxy, _TIMEOUT_SECONDS
        ):
            raise RefusedError(
                f"no node of {name} completed mutual TLS. Compare rosters, and ask whether "
                "your company inspects TLS to that address"
            )
        return f"{name} answers, with a key that is in the roster"

    for name, address in settings.addresses():
        if name == key.name:
            continue
        checks = _route_checks(address, settings.proxy)
        checks["TLS"] = partial(check_mutual_tls, name, address)
        yield from _run_checks(address, checks)


def _run_checks(address: str, checks: Checks) -> Iterator[Step]:
    """Run the checks in order, up to and including the first that fails."""
    for name, check in checks.items():
        try:
            yield Step(address, name, ok=True, detail=check())
        except FedrobustError as error:
            yield Step(address, name, ok=False, detail=str(error).rstrip("."))
            return


def _route_checks(address: str, chosen_proxy: str | None) -> Checks:
    """Return the checks that come before TLS. Behind a proxy, only the proxy is dialled."""
    proxy = sockets.proxy_for(address, chosen_proxy)
    if not proxy:
        host, port = sockets.split_address(address)
        fix = "Ask whether it is running, and whether this network needs HTTPS_PROXY"
        return {"DNS": lambda: _check_dns(host), "TCP": lambda: _check_tcp(host, port, fix)}
    proxy_url = urlsplit(proxy)
    host = proxy_url.hostname or ""
    port = proxy_url.port or (443 if proxy_url.scheme == "https" else 80)
    return {
        "Proxy's DNS": lambda: _check_dns(host),
        "Proxy's TCP": lambda: _check_tcp(host, port, "Check proxy or HTTPS_PROXY"),
        "Proxy's tunnel": lambda: _check_tunnel(address, proxy),
    }


def _check_dns(host: str) -> str:
    try:
        *_, socket_address = socket.getaddrinfo(host, None)[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"{host} was not found ({first_line(error)}). Check the name") from None
    return f"{host} is {socket_address[0]}"


def _check_tcp(host: str, port: int, fix: str) -> str:
    try:
        socket.create_connection((host, port), _TIMEOUT_SECONDS).close()
    except OSError as error:
        raise InputError(f"port {port} of {host}: {first_line(error)}. {fix}") from None
    return f"port {port} is open"


def _check_tunnel(address: str, proxy: str) -> str:
    try:
        httpx.head(f"https://{address}", proxy=proxy, timeout=_TIMEOUT_SECONDS, trust_env=False)
    except httpx.ProxyError as error:
        raise InputError(
            f"the proxy answered {first_line(error)}. Check its password, and ask that it allow "
            f"CONNECT to {address}"
        ) from None
    except httpx.HTTPError:
        pass  # the tunnel was made, and the TLS step reports what fails beyond it
    return "the proxy passes the connection on"


def _check_tls(address: str, trust: ssl.SSLContext, proxy: str | None) -> str:
    with (
        closing(https.Client(address, trust, proxy)) as client,
        client.request("GET", "/", _TIMEOUT_SECONDS),
    ):
        return "the certificate is trusted"
