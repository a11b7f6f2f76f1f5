"""Carry a run's tasks to the roster's nodes, and their replies back, over Flower's SuperLink.

The dispatcher has two kinds of caller. The server's loop calls ``dispatch``, which gives tasks to
idle nodes. The gateway calls ``activate``, ``deactivate``, ``heartbeat``, ``pull`` and ``push``
for a node's requests, and sends the node what they return.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from fedrobust.errors import FedrobustError, RefusedError
from fedrobust.flower import fleet
from fedrobust.flower.superlink import SuperLink
from fedrobust.identity.keyring import link_key
from fedrobust.progress import Log
from fedrobust.runtimes import protocol
from fedrobust.runtimes.server.nodes import SILENT_SECONDS, Node
from fedrobust.runtimes.server.objects import Objects
from fedrobust.runtimes.server.run import Run
from fedrobust.runtimes.transfers import INLINE_BYTES, Inbox, Reference


class StaleError(FedrobustError):
    """The node's request does not fit what the server knows. It must activate itself again."""


class TaskDispatcher:
    """Gives each organisation one task at a time.

    An organisation's nodes take turns at its task, so more of them add no weight. The gateway's
    threads and the server's loop share this object under ``lock``.
    """

    def __init__(self, run: Run, log: Log) -> None:
        self.run = run
        self.objects = Objects(run.history.store)
        self.lock = threading.RLock()
        self.changed = threading.Event()
        """Wakes the server's loop, when a node has joined or replied."""
        self.wake_node: Callable[[Node], None] = lambda _: None
        """Ends a node's wait for a task. The gateway sets it."""
        self.nodes: dict[str, Node] = {}
        """The roster's nodes, by public key, spelt as in Flower's request header."""
        self.turned_away: Counter[str] = Counter()
        """How many requests the gateway has refused, by cause."""
        self.failure: Exception | None = None
        """What went wrong on one of the gateway's threads, for the server's loop to raise."""
        self._log = log
        self._link: SuperLink | None = None
        self._link_started = time.monotonic()
        self._task_holders: dict[str, Node] = {}
        """For each organisation, the node that was last given its task."""

    @property
    def max_reply_bytes(self) -> int:
        return self.run.coordinator.size_limit + protocol.MAX_LINE_BYTES

    # What the server's loop calls, with the lock held.

    def connect(self, link: SuperLink | None) -> None:
        """Switch to a new SuperLink, or to none. A new one knows no node and no task."""
        self._link = link
        self._link_started = time.monotonic()
        for node in self.nodes.values():
            node.reset_link()
            self.wake_node(node)

    def update_nodes(self) -> None:
        """Match ``nodes`` to the run's roster. A node that stays in it keeps its state."""
        nodes = {}
        for card in self.run.roster.latest.organisations:
            for number, node_keys in enumerate(card.nodes, 1):
                try:
                    key = link_key(node_keys)
                except ValueError:  # it is no point on the curve, so nobody can present it
                    continue
                key_header = fleet.key_header(key)
                known = self.nodes.get(key_header)
                if known and known.organisation == card.name:
                    nodes[key_header] = known
                else:
                    nodes[key_header] = Node(card.name, number, key)
        for removed in set(self.nodes.values()) - set(nodes.values()):
            removed.reset_link()
        self.nodes = nodes

    def expected(self, now: float) -> set[str]:
        """Return the organisations that are worth waiting for.

        After a start, every node gets ``SILENT_SECONDS`` in which to connect.
        """
        return {
            node.organisation
            for node in self.nodes.values()
            if not (node.problem or node.finished)
            and now - max(node.last_seen, self._link_started) < SILENT_SECONDS
        }

    def snapshot(self, now: float) -> dict[str, Any]:
        """Return the server's state, for ``live.json`` and for Prometheus."""
        coordinator = self.run.coordinator
        return {
            "phase": self.run.phase,
            "version": coordinator.version,
            "roster_version": self.run.roster.latest.number,
            "answers": coordinator.scheduler.count(coordinator.answered),
            "needed": coordinator.scheduler.needed,
            "awaits_second_server": self.run.second_link.is_waiting,
            "nodes": [node.status(now, coordinator.version) for node in self.nodes.values()],
            "turned_away": dict(self.turned_away),
        }

    def dispatch(self, now: float) -> None:
        """Give a task to an idle node of each organisation that the run is waiting for."""
        idle_nodes = defaultdict(list)
        for node in self.nodes.values():
            if node.is_live(now) and not node.task_id and not node.finished:
                idle_nodes[node.organisation].append(node)

        for name, nodes in idle_nodes.items():
            if self.run.phase == "done":  # every node gets the final model
                for node in nodes:
                    self._send_task(node, now)
            elif self.run.awaits(name) and not self._is_working(name, now):
                longest_idle = min(nodes, key=lambda node: node.last_asked)
                self._send_task(longest_idle, now)

    # What the gateway calls. The bytes that these return are the body of its response.

    def activate(self, node: Node) -> bytes:
        """Let a node take tasks. One that starts again has lost its task, and gets a new one."""
        with self.lock:
            self._drop_from_link(node)
            link_id = self._require_link().register(node.key)
            response = self._forward(fleet.ACTIVATE, node)
            node.link_id = link_id
            node.problem = None
            node.finished = False
        self._log("joined", f"{node} joined.", organisation=node.organisation, node=node.number)
        self.changed.set()
        return response

    def deactivate(self, node: Node) -> bytes:
        with self.lock:
            self._drop_from_link(node)
        self._log("left", f"{node} left.", organisation=node.organisation, node=node.number)
        return b""

    def heartbeat(self, node: Node) -> bytes:
        return self._forward(fleet.HEARTBEAT, node)

    def pull(self, node: Node) -> bytes:
        """Return the message that holds the node's task. Any other message for it is dropped."""
        while True:
            response = self._forward(fleet.PULL, node)
            message = fleet.first_message(fleet.PULL, response)
            if message is None:  # the task was delivered before, in a response that was lost
                raise StaleError
            if message.metadata.message_id == node.task_id:
                return response

    def push(self, node: Node, body: bytes) -> bytes:
        """Take a node's reply. Raises ``RefusedError`` if the run refuses it."""
        message = fleet.first_message(fleet.PUSH, body)
        if message is None:
            raise RefusedError("the body holds no message")
        with self.lock:
            task_id = node.task_id
            if not task_id or task_id != message.metadata.reply_to_message_id:
                raise StaleError
            link = self._require_link()
            # The SuperLink would take any sender and any content on trust. So the message is
            # rebuilt here, and only the node's frame is kept.
            rebuilt = fleet.reply_body(link.run, node.link_id, fleet.frame_of(message), task_id)
            response = link.forward(fleet.PUSH, node.credentials, rebuilt)
            frame = link.pull(task_id)
            node.task_id = None
            self.changed.set()
            if frame is None:  # the SuperLink had given the node up
                raise StaleError
            refusal = self._receive_frame(node, frame)
            if refusal:
                raise RefusedError(refusal)
        return response

    def inbox(self, node: Node) -> Inbox:
        """Return where a node's upload goes. Only the node that holds a task may upload."""
        if not node.task_id or not self._is_task_holder(node):
            raise StaleError
        return self.objects.inbox(node.organisation)

    def _is_task_holder(self, node: Node) -> bool:
        return self._task_holders.get(node.organisation) is node

    def _is_working(self, organisation: str, now: float) -> bool:
        """Whether a live node of the organisation has yet to answer its task."""
        holder = self._task_holders.get(organisation)
        return holder is not None and bool(holder.task_id) and holder.is_live(now)

    def _send_task(self, node: Node, now: float) -> None:
        node.task_id = self._require_link().push(node.link_id, self._task_frame(node))
        node.task_kind = self.run.phase
        node.task_version = self.run.coordinator.version
        node.last_asked = now
        self._task_holders[node.organisation] = node
        self.wake_node(node)

    def _task_frame(self, node: Node) -> bytes:
        """Make a node's task. A large body is offered for download, and sent by reference."""
        line, body = self.run.task_parts(node.organisation, node.held_version)
        node.transfer = None
        if len(body) > INLINE_BYTES:
            node.task_reference = self.objects.offer(body)
            body = str(node.task_reference).encode()
        else:
            node.task_reference = None
        in_use = [other.task_reference for other in self.nodes.values() if other.task_reference]
        self.objects.keep_only(in_use)
        return line + body

    def _receive_frame(self, node: Node, frame: bytes) -> str | None:
        """Take a reply, or a reference to an uploaded one. Return why it was refused, if it was."""
        reference = Reference.parse(frame)
        if reference is None:
            return self._receive_reply(node, frame)

        inbox = self.objects.inbox(node.organisation)
        try:
            reply = inbox.read(reference)
        except RefusedError as error:  # a crash can spoil a file, so the node may try again
            node.note_error(error)
            raise StaleError from None
        refusal = self._receive_reply(node, reply)
        inbox.discard(reference)
        return refusal

    def _receive_reply(self, node: Node, reply: bytes) -> str | None:
        """Pass a whole reply on to the run. Return why it was refused, if it was."""
        report, _ = protocol.open_reply(reply)
        node.problem = report.problem
        node.finished = node.task_kind == "done"
        if node.problem:
            node.note_error(f"it stopped ({node.problem})")
            message = f"{node} stopped ({node.problem}). Its own log has the cause."
            self._log("stopped", message, organisation=node.organisation, problem=node.problem)
            return None
        if self._is_task_holder(node):
            return self.run.receive(node.organisation, node.task_kind, reply)
        if node.finished:
            return None
        return "the task had gone to another of the organisation's nodes"

    def _drop_from_link(self, node: Node) -> None:
        """Make the SuperLink forget a node and its task."""
        if node.link_id:
            with suppress(httpx.HTTPStatusError):  # the SuperLink may have seen it go already
                self._forward(fleet.DEACTIVATE, node)
            if node.task_id:
                self._require_link().pull(node.task_id)
        node.reset_link()

    def _forward(self, route: str, node: Node) -> bytes:
        """Make a request to the SuperLink in a node's name, and return the response's body."""
        if not node.link_id and route != fleet.ACTIVATE:
            raise StaleError
        body = fleet.request_body(route, node.link_id, node.key)
        return self._require_link().forward(route, node.credentials, body)

    def _require_link(self) -> SuperLink:
        if self._link is None:
            raise httpx.HTTPError("the SuperLink is starting")
        return self._link
