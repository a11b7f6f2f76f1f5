"""``Network``: a peer's gRPC server, its calls to other peers, and the links that result.

A *link* is an open connection to another peer's node. Either side may dial, and a link carries
messages both ways. A link opens in two stages. Mutual TLS shows that the other node's TLS key is in
the roster. Then each side reads the other's protocol version from the call's metadata. A node with
another version is refused, and so counts as absent.

Every key in this file is a TLS key. The roster and the key files store it in a field named
``link``, so ``node.link`` and ``key.link`` are keys, and not connections.
"""

import asyncio
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or each stranger's handshake is a line of log

import grpc

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity.keyring import NodeKey, link_key
from fedrobust.identity.roster import Version as RosterVersion
from fedrobust.progress import Log
from fedrobust.runtimes import sockets
from fedrobust.runtimes.gossip.messages import Message, Status
from fedrobust.runtimes.gossip.transport import codec, tls
from fedrobust.runtimes.gossip.transport.link import InboundHandler, Link
from fedrobust.runtimes.versions import PROTOCOL_VERSION, UNNAMED_VERSION, version_mismatch

SERVICE = "fedrobust.gossip.v1.Gossip"
"""The same in every protocol version, so that any two peers can learn each other's version."""
METHOD = "Link"
VERSION_KEY = "protocol-version"
"""The key under which each side puts its protocol version in the call's metadata."""

LINKED_NODES = 4
"""Only this many of an organisation's nodes, the first on its card, may open links. Otherwise an
organisation could list many nodes, and make every peer hold a key and a link for each."""

_LINKS_PER_NODE = 2
_PAUSE_SECONDS = 1.0
"""The wait before dialling again, and the time that a link is given to close."""
_OPTIONS = [
    ("grpc.max_receive_message_length", codec.MAX_HEADER_BYTES),
    ("grpc.max_concurrent_streams", 2),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 10_000),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.so_reuseport", 0),
]
_VERSION_METADATA = (VERSION_KEY, str(PROTOCOL_VERSION))
_OTHER_VERSION = "it speaks another protocol version"
_NOT_IN_ROSTER = "its key is not in the roster"


class Network:
    """A peer's links to the others. Call ``trust`` first, and then ``listen``, ``dial`` or both."""

    def __init__(
        self, key: NodeKey, handler: InboundHandler, log: Log, proxy: str | None = None
    ) -> None:
        self._own_key = key.public.link
        self._identity = tls.identity(key.link)
        self._handler = handler
        self._log = log
        self._proxy = proxy

        self.links: list[Link] = []
        """The open links, oldest first."""
        self.turned_away = Counter[str]()
        """The number of links that were refused, by cause."""
        self._logged: set[tuple[str, str]] = set()

        self._owners: dict[str, str] = {}
        """The organisation of each trusted TLS key. The keys are in hex, as in the roster."""
        self._public_keys: dict[str, list[Any]] = {}
        """The same keys, decoded, by organisation."""
        self._roots = b""
        self._server: Any = None
        self._listen_address = ""

    async def trust(self, roster: RosterVersion, evicted: Collection[str]) -> None:
        """Allow links with the roster's nodes, except those of ``evicted``, and end all others.

        If there are new keys, the server starts again. gRPC can swap a server's root certificates
        while it runs, but then crashes under many handshakes.
        """
        previous_keys = set(self._owners)
        self._owners = {}
        self._public_keys = {}
        for card in roster.organisations:
            if card.name in evicted:
                continue
            for node in card.nodes[:LINKED_NODES]:
                with suppress(ValueError):  # a key that is not on the curve can never be presented
                    self._public_keys.setdefault(card.name, []).append(link_key(node))
                    self._owners[node.link] = card.name
        all_keys = [key for keys in self._public_keys.values() for key in keys]
        if len(all_keys) > tls.MAX_ROOTS:
            raise InputError(f"The roster has over {tls.MAX_ROOTS:,} nodes that link. List fewer.")
        self._roots = tls.roots(all_keys)

        for link in self.links:
            if self._owners.get(link.key) != link.name:
                link.end()
        if self._server and self._owners.keys() - previous_keys:
            await self._server.stop(grace=0)
            await self.listen(self._listen_address)

    def send(self, name: str, message: Message) -> None:
        """Queue a message on the newest link to each of the organisation's nodes."""
        newest_by_node = {link.key: link for link in self.links if link.name == name}
        for link in newest_by_node.values():
            link.send(message)

    async def listen(self, address: str) -> None:
        """Start the server that accepts links at ``address``."""
        methods = {METHOD: grpc.stream_stream_rpc_method_handler(self._accept)}
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)], options=_OPTIONS
        )
        self._listen_address = address
        credentials = grpc.ssl_server_credentials(
            [self._identity], self._roots, require_client_auth=True
        )
        self._server.add_secure_port(address, credentials)
        await self._server.start()

    async def dial(self, name: str, address: str) -> None:
        """Keep a link open to the node of ``name`` at ``address``. This runs until cancelled."""
        while True:
            keys = self._public_keys.get(name)
            if keys:
                await self._dial_once(name, address, tls.roots(keys))
            await asyncio.sleep(_PAUSE_SECONDS)

    async def close(self) -> None:
        for link in self.links:
            link.end()
        if self._server:
            await self._server.stop(_PAUSE_SECONDS)
        # gRPC prints a traceback for each of its own tasks that is cancelled when the loop ends.
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        if other_tasks:
            await asyncio.wait(other_tasks, timeout=_PAUSE_SECONDS)

    async def _dial_once(self, name: str, address: str, roots: bytes) -> None:
        async with channel(address, roots, self._identity, self._proxy) as connection:
            call = connection.stream_stream(f"/{SERVICE}/{METHOD}")(metadata=[_VERSION_METADATA])
            with suppress(grpc.RpcError):
                metadata = dict(await call.initial_metadata())
                # TLS has proved the organisation, so it can claim only another of its own nodes.
                key = metadata.get("node", "")
                if self._owners.get(key) == name:
                    await self._serve(key, call, metadata)

    async def _accept(self, _requests: object, context: Any) -> None:
        """Handle a call from another peer."""
        key = tls.key_in_certificate(context.auth_context()["x509_pem_cert"][0])
        if key not in self._owners or key == self._own_key:
            self.turned_away[_NOT_IN_ROSTER] += 1
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "not in the roster")
        await context.send_initial_metadata([("node", self._own_key), _VERSION_METADATA])
        await self._serve(key, context, dict(context.invocation_metadata()))

    async def _serve(self, key: str, stream: Any, metadata: Mapping[str, str]) -> None:
        """Run a link to the node that holds ``key``, until it ends or is refused."""
        if key not in self._owners:  # ``trust`` has removed it while the link was opening
            self.turned_away[_NOT_IN_ROSTER] += 1
            return
        link = Link(self._owners[key], key, stream, self._handler)
        try:
            # Opening a link costs one credit, as an empty message does. That limits redialling.
            now = asyncio.get_running_loop().time()
            self._handler.limiter.charge(link.name, header_bytes=0, now=now)
            version = _protocol_version(metadata)
            if version == PROTOCOL_VERSION:
                await self._carry_messages(link)
            else:
                await self._refuse_version(link, version)
        except RefusedError as refusal:
            self.turned_away[str(refusal)] += 1
            message = f"{link.name} was refused: {refusal}."
            if isinstance(refusal, codec.OtherRunError):
                message += " Compare your job files."
            self._log_once(link.name, str(refusal), "refused", message)
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # the other end has gone, which is an ordinary thing

    async def _carry_messages(self, link: Link) -> None:
        # The node's oldest link makes way, since after a restart that one may be dead unnoticed.
        links_to_node = [other for other in self.links if other.key == link.key]
        while len(links_to_node) >= _LINKS_PER_NODE:
            links_to_node.pop(0).end()
        self.links.append(link)
        try:
            self._log_once(link.name, "linked", "linked", f"{link.name} linked.")
            await link.serve()
        finally:
            self.links.remove(link)

    async def _refuse_version(self, link: Link, version: int) -> None:
        """Log which side must upgrade. Nothing that the other side sends is read."""
        self.turned_away[_OTHER_VERSION] += 1
        message = version_mismatch(f"the peer {link.name}", version)
        self._log_once(link.name, _OTHER_VERSION, "refused", message)
        # Every header names its version too. This one lets a peer that does not read the metadata
        # log why it is refused.
        with suppress(TimeoutError):
            async with asyncio.timeout(_PAUSE_SECONDS):
                await link.write(Status())

    def _log_once(self, name: str, topic: str, event: str, message: str) -> None:
        """Log each topic once for each organisation, so that nobody can fill the log."""
        if (name, topic) not in self._logged:
            self._logged.add((name, topic))
            self._log(event, message, organisation=name)


def _protocol_version(metadata: Mapping[str, str]) -> int:
    """Read the other side's version from untrusted metadata. Garbage counts as naming none."""
    text = metadata.get(VERSION_KEY, "")
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else UNNAMED_VERSION


def channel(
    address: str, roots: bytes, identity: tuple[bytes, bytes], proxy: str | None = None
) -> Any:
    """Return a gRPC channel with mutual TLS. ``roots`` and ``identity`` come from ``tls.py``."""
    options = [
        *_OPTIONS,
        ("grpc.ssl_target_name_override", tls.HOST),
        ("grpc.use_local_subchannel_pool", 1),  # or the back-off from a failure would be kept
    ]
    proxy_url = sockets.proxy_for(address, proxy)
    if proxy_url:
        options.append(("grpc.http_proxy", proxy_url))
    else:
        options.append(("grpc.enable_http_proxy", 0))
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(roots, *identity), options)


def completes_handshake(
    address: str, keys: Sequence[Any], own_key: NodeKey, proxy: str | None, seconds: float
) -> bool:
    """Return whether the holder of one of ``keys`` completes mutual TLS at ``address``.

    This calls a method that does not exist, so no link is opened. A server can say that the method
    is unimplemented only after the handshake has succeeded.
    """

    async def call_absent_method() -> bool:
        identity = tls.identity(own_key.link)
        async with channel(address, tls.roots(keys), identity, proxy) as connection:
            try:
                await connection.unary_unary(f"/{SERVICE}/Absent")(b"", timeout=seconds)
            except grpc.aio.AioRpcError as error:
                return bool(error.code() == grpc.StatusCode.UNIMPLEMENTED)
        return False

    return asyncio.run(call_absent_method())
