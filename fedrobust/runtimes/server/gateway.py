"""The gateway: what the roster's nodes may ask of the coordinator.

It passes five routes to the SuperLink. That serves administration beside them with no
authentication, so it stays on loopback.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import httpx
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from fedrobust.errors import FedrobustError, RefusedError
from fedrobust.flower import fleet
from fedrobust.runtimes import protocol, versions
from fedrobust.runtimes.server import https, streaming
from fedrobust.runtimes.server.dispatcher import Node, StaleError, TaskDispatcher
from fedrobust.runtimes.server.https import TurnedAwayError
from fedrobust.runtimes.transfers import INLINE_BYTES, Reference

_HELD_SECONDS = 10
_CREDENTIALS = (fleet.KEY, fleet.TIMESTAMP, fleet.SIGNATURE)
_FLEET = (fleet.ACTIVATE, fleet.DEACTIVATE, fleet.HEARTBEAT, fleet.PULL, fleet.PUSH)
_ROUTES = {*(("POST", route) for route in _FLEET), ("GET", protocol.WEIGHTS)}


class Gateway:
    """The ASGI application in front of the SuperLink."""

    def __init__(self, dispatcher: TaskDispatcher) -> None:
        self._dispatcher, self._busy = dispatcher, set[Node]()
        self._bells: WeakKeyDictionary[Node, asyncio.Event] = WeakKeyDictionary()
        self._loop: asyncio.AbstractEventLoop | None = None
        dispatcher.ring = self._ring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop, request = asyncio.get_running_loop(), Request(scope, receive)
        try:
            response = await self._serve(request, self._caller(request))
        except TurnedAwayError as refusal:
            self._dispatcher.turned_away[refusal.cause] += 1
            response = refusal.response()
        response.headers.update(versions.version_header())
        await response(scope, receive, send)

    def _caller(self, request: Request) -> Node:
        """No byte of a body is read until this has passed."""
        moving = _reference_in(request)
        if not (moving or (request.method, request.scope["path"]) in _ROUTES):
            raise TurnedAwayError(404, "route", "this port serves only the roster's nodes")
        if (node := self._dispatcher.nodes.get(request.headers.get(fleet.KEY, ""))) is None:
            version = self._dispatcher.run.roster.latest.number
            message = f"this node's key is not in version {version} of the coordinator's roster"
            raise TurnedAwayError(403, "unknown key", message)
        try:
            fleet.check_credentials(request.headers, node.key)
        except RefusedError as refusal:
            node.failed(refusal)
            raise TurnedAwayError(401, "signature", str(refusal)) from None
        version = versions.version_in(request.headers)
        if version != versions.PROTOCOL_VERSION:
            message = versions.version_mismatch(str(node), version, local_party="the coordinator")
            node.failed(message)
            raise TurnedAwayError(401, "version", message.removesuffix("."))
        node.credentials = {key: request.headers[key] for key in _CREDENTIALS}
        node.seen = time.monotonic()
        if not (
            moving or node.requests.allows(node.seen)
        ):  # a node has only one transfer at a time
            raise TurnedAwayError(429, "rate", "too many requests")
        return node

    async def _serve(self, request: Request, node: Node) -> Response:
        try:
            return await self._answer(request, node)
        except TurnedAwayError as refusal:
            node.failed(refusal)
            raise
        except RefusedError as refusal:
            node.failed(refusal)
            return PlainTextResponse(str(refusal), 422)
        except (ClientDisconnect, TimeoutError):
            node.failed("an upload was cut")
            return PlainTextResponse("the upload stalled", 408)
        except StaleError:
            return PlainTextResponse("activate the node again", 409)
        except httpx.HTTPError:  # the server's loop notices by itself if the SuperLink is down
            return PlainTextResponse("the SuperLink is restarting", 503)
        except FedrobustError as error:
            self._dispatcher.failure = error
            return PlainTextResponse("the coordinator is stopping", 503)

    async def _answer(self, request: Request, node: Node) -> Response:
        dispatcher, media = self._dispatcher, fleet.MEDIA["content-type"]
        if reference := _reference_in(request):
            if request.method == "GET":
                return streaming.download(dispatcher, node, request, reference)
            return await streaming.upload(dispatcher, node, request, reference)
        if request.scope["path"] == protocol.WEIGHTS:
            after = request.query_params.get("after", "")[:9]
            found = dispatcher.run.weighings(
                node.organisation, int(after) if after.isdecimal() else 0
            )
            return Response(protocol.WEIGHINGS.dump_json(found), media_type="application/json")
        return Response(await self._forward(request, node), media_type=media)

    async def _forward(self, request: Request, node: Node) -> bytes:
        dispatcher, route = self._dispatcher, request.scope["path"]
        if route == fleet.PULL and node.id and not node.task:
            bell = self._bells.setdefault(node, asyncio.Event())
            bell.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), _HELD_SECONDS)
            if await request.is_disconnected() or (node.id and not node.task):
                return b""
        if route == fleet.HEARTBEAT:
            return await run_in_threadpool(dispatcher.heartbeat, node)
        if node in self._busy:  # or one node could hold every thread, or many uploads
            raise TurnedAwayError(429, "rate", "one request at a time")
        self._busy.add(node)
        try:
            if route == fleet.PUSH:
                body = await https.body_of(request, 2 * INLINE_BYTES)
                return await run_in_threadpool(dispatcher.push, node, body)
            calls = {
                fleet.ACTIVATE: dispatcher.activate,
                fleet.DEACTIVATE: partial(dispatcher.deactivate, quietly=False),
            }
            return await run_in_threadpool(calls.get(route, dispatcher.pull), node)
        finally:
            self._busy.discard(node)

    def _ring(self, node: Node) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(
                lambda: self._bells.setdefault(node, asyncio.Event()).set()
            )


def _reference_in(request: Request) -> Reference | None:
    """What a download or an upload is of."""
    path = request.scope["path"]
    if request.method in ("GET", "PUT") and path.startswith(protocol.OBJECTS):
        return Reference.parse(path.removeprefix(protocol.OBJECTS).encode(errors="replace"))
    return None
