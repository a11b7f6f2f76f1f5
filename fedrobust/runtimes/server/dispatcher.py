"""Carry a run's tasks and replies over the SuperLink, to and from the roster's nodes."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec

from fedrobust.errors import FedrobustError, RefusedError
from fedrobust.flower import fleet
from fedrobust.flower.superlink import SuperLink
from fedrobust.identity.keyring import link_key
from fedrobust.progress import Log
from fedrobust.runtimes import protocol
from fedrobust.runtimes.protocol import Kind, Problem
from fedrobust.runtimes.server.https import TokenBucket
from fedrobust.runtimes.server.objects import Objects
from fedrobust.runtimes.server.run import Run
from fedrobust.runtimes.transfers import INLINE_BYTES, Inbox, Reference, Transfer

SILENT_SECONDS = 45
"""A node is heard from every ten seconds, even while it trains. After this long it is away."""


@dataclass(eq=False)
class Node:
    """What the server knows of one member's node."""

    organisation: str
    number: int
    key: ec.EllipticCurvePublicKey

    id: int = 0
    """Its id on the SuperLink, or 0 if it must activate itself again."""
    credentials: dict[str, str] = field(default_factory=dict)
    """From its latest request. Those of a long upload would be too old by its end."""
    seen: float = -math.inf
    task: str | None = None
    """The id of the message that it has yet to answer."""
    kind: Kind = "train"
    version: int | None = None
    """The version of the model that it was last sent."""
    asked: float = -math.inf
    problem: Problem | None = None
    finished: bool = False
    offered: Reference | None = None
    """What its task refers to."""
    transfer: Transfer | None = None
    error: tuple[float, str] | None = None
    """The time and the text of the last thing that went wrong with it."""
    requests: TokenBucket = field(default_factory=TokenBucket)

    def __str__(self) -> str:
        return f"{self.organisation}'s node {self.number}"

    def failed(self, cause: object) -> None:
        self.error = time.time(), str(cause)

    def is_live(self, now: float) -> bool:
        return bool(self.id) and not self.problem and now - self.seen < SILENT_SECONDS


class StaleError(FedrobustError):
    """The node must activate itself again."""


class TaskDispatcher:
    """An organisation's nodes take turns at its one task, so more of them add no weight.

    The gateway's threads and the server's loop share it under ``lock``.
    """

    def __init__(self, run: Run, log: Log) -> None:
        self.run, self._log, self.objects = run, log, Objects(run.history.store)
        self.lock, self.changed = threading.RLock(), threading.Event()
        self.nodes: dict[str, Node] = {}
        """By the header in which Flower sends a node's key."""
        self.turned_away: Counter[str] = Counter()
        self.failure: Exception | None = None
        """What went wrong on one of the gateway's threads, for the server's loop to deal with."""
        self.ring: Callable[[Node], None] = lambda _: None
        self._link: SuperLink | None = None
        self._holders: dict[str, Node] = {}
        self._began = time.monotonic()

    @property
    def size_limit(self) -> int:
        """Of a reply."""
        return self.run.coordinator.size_limit + protocol.MAX_LINE

    def connect(self, link: SuperLink | None) -> None:
        """A new SuperLink knows no node and no task."""
        self._link, self._began = link, time.monotonic()
        for node in self.nodes.values():
            node.id, node.task = 0, None
            self.ring(node)

    def read_roster(self) -> None:
        nodes = {}
        for card in self.run.roster.latest.organisations:
            for number, keys in enumerate(card.nodes, 1):
                with suppress(ValueError):  # a key that is no point can never be presented
                    new = Node(card.name, number, link_key(keys))
                    old = self.nodes.get(header := fleet.key_header(new.key), new)
                    nodes[header] = old if old.organisation == card.name else new
        for node in {*self.nodes.values()} - {*nodes.values()}:
            node.id, node.task = 0, None
        self.nodes = nodes

    def expected(self, now: float) -> set[str]:
        """The organisations that are worth waiting for. After a start, all are for a while."""
        return {
            node.organisation
            for node in self.nodes.values()
            if not (node.problem or node.finished)
            and now - max(node.seen, self._began) < SILENT_SECONDS
        }

    def snapshot(self, now: float) -> dict[str, Any]:
        run, coordinator = self.run, self.run.coordinator
        nodes = [
            {
                "organisation": node.organisation,
                "node": node.number,
                "live": node.is_live(now),
                "state": node.problem or (node.kind if node.task else "idle"),
                "version": node.version,
                "staleness": coordinator.version - (node.version or 0) if node.task else None,
                "transfer": asdict(node.transfer) if node.task and node.transfer else None,
                "error": node.error and {"time": node.error[0], "message": node.error[1]},
            }
            for node in self.nodes.values()
        ]
        return {
            "phase": run.phase,
            "version": coordinator.version,
            "roster_version": run.roster.latest.number,
            "answers": coordinator.scheduler.count(coordinator.answered),
            "needed": coordinator.scheduler.needed,
            "nodes": nodes,
            "turned_away": dict(self.turned_away),
        }

    def dispatch(self, now: float) -> None:
        idle, phase = defaultdict(list), self.run.phase
        for node in self.nodes.values():
            if node.is_live(now) and not (node.task or node.finished):
                idle[node.organisation].append(node)
        for name, nodes in idle.items():
            holder = self._holders.get(name)
            if phase != "done":
                if not self.run.awaits(name) or (holder and holder.task and holder.is_live(now)):
                    continue
                nodes = [min(nodes, key=lambda node: node.asked)]
            for node in nodes:
                node.task = self._open().push(node.id, self._frame_for(node))
                node.kind, node.version, node.asked = phase, self.run.coordinator.version, now
                self._holders[name] = node
                self.ring(node)

    def inbox(self, node: Node) -> Inbox:
        """Only the node that holds its organisation's task may upload."""
        if not node.task or self._holders.get(node.organisation) is not node:
            raise StaleError
        return self.objects.inbox(node.organisation)

    def activate(self, node: Node) -> bytes:
        """A node that starts again has lost its task, and gets a new one."""
        with self.lock:
            self.deactivate(node, quietly=True)
            number = self._open().register(node.key)
            answer = self._forward(fleet.ACTIVATE, node)
            node.id, node.problem, node.finished = number, None, False
        self._log("joined", f"{node} joined.", organisation=node.organisation, node=node.number)
        self.changed.set()
        return answer

    def deactivate(self, node: Node, *, quietly: bool = False) -> bytes:
        with self.lock:
            if node.id:
                with suppress(httpx.HTTPStatusError):  # the SuperLink may have seen it go already
                    self._forward(fleet.DEACTIVATE, node)
                if node.task:
                    self._open().pull(node.task)
            node.id, node.task = 0, None
        if not quietly:
            self._log("left", f"{node} left.", organisation=node.organisation, node=node.number)
        return b""

    def heartbeat(self, node: Node) -> bytes:
        return self._forward(fleet.HEARTBEAT, node)

    def pull(self, node: Node) -> bytes:
        """The node's task. Any other message for it is dropped."""
        while sent := fleet.first_message(fleet.PULL, body := self._forward(fleet.PULL, node)):
            if sent.metadata.message_id == node.task:
                return body
        raise StaleError  # it was delivered before, so the answer that held it was lost

    def push(self, node: Node, body: bytes) -> bytes:
        """Only the frame goes on. The SuperLink would take any sender and any content on trust."""
        if (sent := fleet.first_message(fleet.PUSH, body)) is None:
            raise RefusedError("the body holds no message")
        with self.lock:
            if not (task := node.task) or task != sent.metadata.reply_to_message_id:
                raise StaleError
            link = self._open()
            rebuilt = fleet.reply(link.run, node.id, fleet.frame_of(sent), task)
            answer, frame = link.forward(fleet.PUSH, node.credentials, rebuilt), link.pull(task)
            node.task = None
            self.changed.set()
            if frame is None:  # the SuperLink had given the node up
                raise StaleError
            if reason := self._deliver(node, frame):
                raise RefusedError(reason)
        return answer

    def _frame_for(self, node: Node) -> bytes:
        line, body = self.run.task_parts(node.organisation)
        large = len(body) > INLINE_BYTES
        node.offered, node.transfer = self.objects.offer(body) if large else None, None
        self.objects.keep_only([each.offered for each in self.nodes.values() if each.offered])
        return line + (str(node.offered).encode() if large else body)

    def _deliver(self, node: Node, frame: bytes) -> str | None:
        inbox = self.objects.inbox(node.organisation)
        if reference := Reference.parse(frame):
            try:
                frame = inbox.read(reference)
            except RefusedError as refusal:  # a crash can spoil a file, so it may try again
                node.failed(refusal)
                raise StaleError from None
        reason = self._take(node, frame)
        if reference:
            inbox.discard(reference)
        return reason

    def _take(self, node: Node, frame: bytes) -> str | None:
        name = node.organisation
        node.problem, node.finished = protocol.open_reply(frame)[0].problem, node.kind == "done"
        if node.problem:
            message = f"{node} stopped ({node.problem}). Its own log has the cause."
            node.failed(f"it stopped ({node.problem})")
            self._log("stopped", message, organisation=name, problem=node.problem)
        elif self._holders.get(name) is node:
            return self.run.receive(name, node.kind, frame)
        elif not node.finished:
            return "the task had gone to another of the organisation's nodes"
        return None

    def _forward(self, route: str, node: Node) -> bytes:
        if not node.id and route != fleet.ACTIVATE:
            raise StaleError
        return self._open().forward(
            route, node.credentials, fleet.request(route, node.id, node.key)
        )

    def _open(self) -> SuperLink:
        if self._link is None:
            raise httpx.HTTPError("the SuperLink is starting")
        return self._link
