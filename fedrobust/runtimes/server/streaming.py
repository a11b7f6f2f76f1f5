"""The gateway's long requests: a node downloads its task's body, or uploads its reply.

Both can resume from any offset, and neither holds the content in memory. A node has one transfer
at a time: ``node.transfer`` is its latest, and an earlier one ends when it sees that.
"""

import asyncio
import io
import re
import time
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fedrobust.runtimes import protocol
from fedrobust.runtimes.server import https
from fedrobust.runtimes.server.dispatcher import StaleError, TaskDispatcher
from fedrobust.runtimes.server.nodes import Node
from fedrobust.runtimes.transfers import STALL_SECONDS, Reference, Transfer

_CHUNK_BYTES = 1 << 18
_RANGE_PATTERN = re.compile(r"bytes=([0-9]{1,15})-")


def download(
    dispatcher: TaskDispatcher, node: Node, request: Request, reference: Reference
) -> Response:
    """Send content from the offset in the ``Range`` header. A node gets only its own task's."""
    if not node.task_id or reference != node.task_reference:
        raise StaleError
    requested_range = _RANGE_PATTERN.fullmatch(request.headers.get("range", ""))
    offset = int(requested_range[1]) if requested_range else 0
    try:
        file = dispatcher.objects.path_of(reference).open("rb")
    except FileNotFoundError:  # the version has been pruned, so the task is too old to count
        raise StaleError from None
    return _DownloadResponse(node, file, offset)


async def upload(
    dispatcher: TaskDispatcher, node: Node, request: Request, reference: Reference
) -> Response:
    """Append the request's body to an upload, if its offset is where the upload has got to.

    Either way, the response says how many bytes have arrived.
    """
    if reference.size > dispatcher.max_reply_bytes:
        raise https.oversize_error(dispatcher.max_reply_bytes)
    transfer = Transfer("upload", dispatcher.inbox(node).bytes_received(reference), reference.size)
    node.transfer = transfer
    if request.headers.get(protocol.OFFSET_HEADER) == str(transfer.done):
        async for chunk in https.body_chunks(request):
            if node.transfer is not transfer:
                raise StaleError
            dispatcher.inbox(node).append(reference, chunk)
            transfer.done += len(chunk)
            node.last_seen = time.monotonic()
    return Response(headers={protocol.OFFSET_HEADER: str(transfer.done)})


class _DownloadResponse(Response):
    """Sends a file from ``offset``, only as fast as the node reads it, and then closes the file."""

    def __init__(self, node: Node, file: BinaryIO, offset: int) -> None:
        size = file.seek(0, io.SEEK_END)
        start = file.seek(min(offset, size))
        self._node = node
        self._file = file
        self._transfer = Transfer("download", start, size)
        node.transfer = self._transfer

        headers = {"content-length": str(size - start), "cache-control": "no-store"}
        if offset:
            headers["content-range"] = f"bytes {offset}-{size - 1}/{size}"
        super().__init__(None, 206 if offset else 200, headers, "application/octet-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        node, transfer = self._node, self._transfer
        disconnection = asyncio.create_task(_wait_for_disconnection(receive))
        try:
            await send(
                {
                    "type": "http.response.start",
                    "status": self.status_code,
                    "headers": self.raw_headers,
                }
            )
            while node.transfer is transfer and not disconnection.done():
                chunk = self._file.read(_CHUNK_BYTES)
                if not chunk:  # the empty chunk ends the body, and this ends the loop
                    node.transfer = None
                message = {"type": "http.response.body", "body": chunk, "more_body": bool(chunk)}
                await asyncio.wait_for(send(message), STALL_SECONDS)
                transfer.done += len(chunk)
                node.last_seen = time.monotonic()
                await asyncio.sleep(0)  # sending to a closed connection would never yield
        except TimeoutError:
            pass  # the node has stopped reading, which is noted below
        finally:
            disconnection.cancel()
            self._file.close()
        if transfer.done < transfer.size:
            node.note_error("a download was cut")


async def _wait_for_disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
