"""A node's connection to the coordinator. It only ever dials out."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from pydantic import ValidationError

from fedrobust.errors import FedrobustError, InputError, RefusedError
from fedrobust.flower import fleet
from fedrobust.identity.keyring import NodeKey
from fedrobust.progress import Progress, silent
from fedrobust.runtimes import https, protocol, sockets, versions
from fedrobust.runtimes.https import CutError, LostError
from fedrobust.runtimes.node.settings import MemberFile
from fedrobust.runtimes.transfers import (
    DOWNLOADING,
    INLINE_BYTES,
    STALL_SECONDS,
    UPLOADING,
    Inbox,
    Reference,
)

_HEARTBEAT_SECONDS = 10
_MERGE_SECONDS = 600
"""The answer to an activation or a reply can wait this long behind a large merge."""
_FIRST_PART, _LARGEST_PART, _PART_SECONDS = 1 << 19, 1 << 25, 2
_PAUSE_SECONDS = 0.5
_MOST_WEIGHINGS_BYTES = 4 << 20


class TooLargeError(RefusedError):
    """The coordinator, or a proxy before it, takes no request of that size."""


@dataclass(frozen=True)
class Delivery:
    """A task that a node has pulled."""

    run: int
    id: str
    frame: bytes


class Connection:
    """One node's requests to the coordinator's gateway. Downloads are kept in ``folder``."""

    def __init__(
        self, settings: MemberFile, key: NodeKey, folder: Path, progress: Progress = silent
    ) -> None:
        self._limit = settings.policy.max_megabytes << 20
        self._key, self._node = key.link, 0
        self._inbox, self._progress = Inbox(folder), progress
        self._part, self._largest_part = _FIRST_PART, _LARGEST_PART
        trust = sockets.client_context(settings.authority)
        self._client = https.Client(settings.coordinator, trust, settings.proxy)

    def activate(self) -> None:
        self._node = fleet.node_id(self.post(fleet.ACTIVATE))

    def pull(self) -> Delivery | None:
        """Waits some seconds for a task."""
        answer = self.post(fleet.PULL, seconds=STALL_SECONDS)
        if (sent := fleet.first_message(fleet.PULL, answer)) is None:
            return None
        line, body = protocol.split(fleet.frame_of(sent))
        if reference := Reference.parse(body):
            body = self._download(reference)
        return Delivery(sent.metadata.run_id, sent.metadata.message_id, line + body)

    def push(self, task: Delivery, frame: bytes) -> None:
        """Returns once the coordinator has stored it, or raises :class:`RefusedError`."""
        if len(frame) > INLINE_BYTES:
            frame = str(self._upload(frame)).encode()
        self.post(fleet.PUSH, fleet.reply(task.run, self._node, frame, task.id))

    def weighings(self, after: int) -> list[protocol.Weighing]:
        """What the merges after that one gave this organisation, if the coordinator says."""
        with suppress(LostError, RefusedError, ValidationError):
            with self._request("GET", protocol.WEIGHTS, params={"after": after}) as response:
                body = https.read(response, _MOST_WEIGHINGS_BYTES)
            return protocol.WEIGHINGS.validate_json(body)
        return []

    @contextmanager
    def beating(self, also: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Tell the coordinator that the node is there, whatever else it is doing."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                with suppress(FedrobustError):  # the next push or pull meets the same
                    also()
                    if self._node:
                        self.post(fleet.HEARTBEAT, seconds=_HEARTBEAT_SECONDS)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def close(self) -> None:
        if self._node:
            with suppress(FedrobustError):
                self.post(fleet.DEACTIVATE, seconds=3)

    def post(self, route: str, body: bytes | None = None, seconds: float = _MERGE_SECONDS) -> bytes:
        body = fleet.request(route, self._node, self._key.public_key()) if body is None else body
        with self._request("POST", route, fleet.MEDIA, seconds=seconds, content=body) as response:
            self._require_allowed(len(answer := https.read(response, self._limit)))
            return answer

    def _download(self, reference: Reference) -> bytes:
        """It stays on disk until the next, so a task that comes again costs nothing."""
        self._require_allowed(reference.size)
        have = partial(self._inbox.have, reference)
        try:
            _persist(partial(self._get, reference), have, reference.size)
            return self._inbox.read(reference)
        except RefusedError as refusal:
            self._inbox.discard(reference)
            raise LostError(f"a download failed, since {refusal}") from None

    def _get(self, reference: Reference) -> None:
        done = self._inbox.have(reference)
        headers = {"range": f"bytes={done}-"} if done else {}
        with self._request("GET", f"{protocol.OBJECTS}{reference}", headers) as response:
            if done and response.status_code != httpx.codes.PARTIAL_CONTENT:
                self._inbox.discard(reference)  # a proxy has dropped the range
            for chunk in response.iter_raw():
                self._inbox.append(reference, chunk)
                self._progress(DOWNLOADING, self._inbox.have(reference), reference.size)

    def _upload(self, frame: bytes) -> Reference:
        reference, done, known = Reference.to(frame), 0, False

        def put() -> None:
            """After a cut, a part with no bytes asks how much has come."""
            nonlocal done, known
            part, known = frame[done : done + self._part] if known else b"", False
            done, known = self._put(reference, done, part), True
            self._progress(UPLOADING, done, reference.size)

        _persist(put, lambda: done, reference.size)
        return reference

    def _put(self, reference: Reference, offset: int, part: bytes) -> int:
        """Parts grow while they are quick, and shrink to what a reverse proxy takes."""
        route, began = f"{protocol.OBJECTS}{reference}", time.monotonic()
        try:
            with self._request(
                "PUT", route, {protocol.OFFSET: str(offset)}, content=part
            ) as answer:
                https.read(answer, INLINE_BYTES)
        except (TooLargeError, CutError) as error:  # a proxy may close without saying why
            if isinstance(error, TooLargeError) and len(part) <= INLINE_BYTES:
                raise
            self._part = max(INLINE_BYTES, len(part) // 2) if part else self._part
            if isinstance(error, CutError):
                raise
            self._largest_part = self._part
            return offset
        if len(part) == self._part and time.monotonic() - began < _PART_SECONDS / 2:
            self._part = min(2 * self._part, self._largest_part)
        if not (stored := answer.headers.get(protocol.OFFSET, "")[:16]).isdecimal():
            raise LostError(f"the answer lacks the header {protocol.OFFSET}")
        return min(int(stored), reference.size)

    def _require_allowed(self, size: int) -> None:
        if size > self._limit:
            raise InputError("The task is over policy.max_megabytes. Raise it to go on.")

    @contextmanager
    def _request(
        self, method: str, route: str, headers: dict[str, str] | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        headers = (headers or {}) | versions.version_header() | fleet.credentials(self._key)
        with self._client.request(method, route, headers=headers, **options) as response:
            https.require_same_version(response)
            if not response.is_success:
                raise _failure(response, self._client.address)
            yield response


def _failure(response: httpx.Response, address: str) -> FedrobustError:
    status, cause = response.status_code, https.cause_in(response)
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        fix = " Ask for it to be admitted, and for the latest roster." * (status == 403)
        return InputError(f"{address} turned this node away: {cause}.{fix}")
    return {413: TooLargeError, 422: RefusedError}.get(status, LostError)(cause)


def _persist(attempt: Callable[[], None], done: Callable[[], int], size: int) -> None:
    """Try again after each cut, for as long as the transfer keeps moving."""
    furthest, moved = done(), time.monotonic()
    while done() < size:
        cause = "the transfer has stalled"
        try:
            attempt()
        except CutError as cut:
            cause = str(cut)
            time.sleep(_PAUSE_SECONDS)
        if done() > furthest:
            furthest, moved = done(), time.monotonic()
        elif time.monotonic() - moved > STALL_SECONDS:
            raise LostError(cause)
