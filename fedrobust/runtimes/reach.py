"""The steps of reaching a federation, tried in turn, so that the first to fail can be named."""

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from fedrobust.errors import FedrobustError, InputError, RefusedError, first_line
from fedrobust.flower import fleet
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import link_key, read_node_key
from fedrobust.runtimes import https, sockets, versions
from fedrobust.runtimes.enrolment.client import DeskClient, authorities, trusting
from fedrobust.runtimes.enrolment.invitations import Invitation
from fedrobust.runtimes.node.settings import MemberFile, PeerFile

_SECONDS = 10

Check = tuple[str, Callable[[], str]]
"""A step's name, and a call that says what it found, or raises ``FedrobustError``."""


@dataclass(frozen=True)
class Step:
    """What one step towards one address found."""

    address: str
    step: str
    ok: bool
    detail: str


def by_invitation(invitation: Invitation, company: Path | None) -> Iterator[Step]:
    """It does not use the invitation up."""
    address, proxy = invitation.address, None

    def trust() -> ssl.SSLContext:
        return trusting(authorities(invitation, company, proxy))

    def invited() -> str:
        with closing(DeskClient(address, trust(), proxy)) as desk:
            desk.ask(invitation)
        return f"it can be used, by {invitation.name}"

    secure = "TLS", lambda: _handshake(address, trust(), proxy)
    return _tried(address, [*_route(address, proxy), secure, ("Invitation", invited)])


def as_member(settings: MemberFile) -> Iterator[Step]:
    """It does not disturb a node that is running."""
    address, proxy = settings.coordinator, settings.proxy
    trust, key = sockets.client_context(settings.authority), read_node_key(Path(settings.key))

    def admitted() -> str:
        headers = versions.version_header() | fleet.credentials(key.link)
        with (
            closing(https.Client(address, trust, proxy)) as client,
            client.request("POST", fleet.HEARTBEAT, _SECONDS, headers=headers) as response,
        ):
            https.require_same_version(response)
            if response.is_success or response.status_code == httpx.codes.CONFLICT:
                return f"the coordinator knows this node of {key.name}, and the clocks agree"
            raise RefusedError(https.cause_in(response))

    secure = "TLS", lambda: _handshake(address, trust, proxy)
    return _tried(address, [*_route(address, proxy), secure, ("Key and clock", admitted)])


def as_peer(settings: PeerFile) -> Iterator[Step]:
    from fedrobust.runtimes.gossip.transport import network  # gRPC is slow to import

    key, cards = read_node_key(Path(settings.key)), read_roster(Path(settings.roster)).latest

    def greeted(name: str, address: str) -> Check:
        keys = [
            link_key(n) for card in cards.organisations if card.name == name for n in card.nodes
        ]

        def check() -> str:
            if not network.answers(address, keys, key, settings.proxy, _SECONDS):
                raise RefusedError(
                    f"no node of {name} completed mutual TLS. Compare rosters, and ask whether "
                    "your company inspects TLS to that address"
                )
            return f"{name} answers, with a key that is in the roster"

        return "TLS", check

    for name, address in (pair for pair in settings.addresses() if pair[0] != key.name):
        yield from _tried(address, [*_route(address, settings.proxy), greeted(name, address)])


def _tried(address: str, checks: list[Check]) -> Iterator[Step]:
    for name, check in checks:
        try:
            yield Step(address, name, True, check())
        except FedrobustError as error:
            yield Step(address, name, False, str(error).rstrip("."))
            return


def _route(address: str, chosen: str | None) -> list[Check]:
    """Behind a proxy, this machine looks up and dials only the proxy."""
    if not (proxy := sockets.proxy_for(address, chosen)):
        host, port = sockets.split(address)
        fix = "Ask whether it is running, and whether this network needs HTTPS_PROXY"
        return [("DNS", lambda: _looked_up(host)), ("TCP", lambda: _dialled(host, port, fix))]
    parts = urlsplit(proxy)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    return [
        ("Proxy's DNS", lambda: _looked_up(host)),
        ("Proxy's TCP", lambda: _dialled(host, port, "Check proxy or HTTPS_PROXY")),
        ("Proxy's tunnel", lambda: _tunnelled(address, proxy)),
    ]


def _looked_up(host: str) -> str:
    try:
        return f"{host} is {socket.getaddrinfo(host, None)[0][4][0]}"
    except (OSError, UnicodeError) as error:
        raise InputError(f"{host} was not found ({first_line(error)}). Check the name") from None


def _dialled(host: str, port: int, fix: str) -> str:
    try:
        socket.create_connection((host, port), _SECONDS).close()
    except OSError as error:
        raise InputError(f"port {port} of {host}: {first_line(error)}. {fix}") from None
    return f"port {port} is open"


def _tunnelled(address: str, proxy: str) -> str:
    try:
        httpx.head(f"https://{address}", proxy=proxy, timeout=_SECONDS, trust_env=False)
    except httpx.ProxyError as error:
        raise InputError(
            f"the proxy answered {first_line(error)}. Check its password, and ask that it allow "
            f"CONNECT to {address}"
        ) from None
    except httpx.HTTPError:
        pass  # the next step judges what lies beyond it
    return "the proxy passes the connection on"


def _handshake(address: str, trust: ssl.SSLContext, proxy: str | None) -> str:
    with (
        closing(https.Client(address, trust, proxy)) as client,
        client.request("GET", "/", _SECONDS),
    ):
        return "the certificate is trusted"
