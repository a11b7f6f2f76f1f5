"""``VirtualGrid``: a Flower grid whose nodes are functions in this process, on a virtual clock."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedrobust.flower.internals import Run, deserialise, serialise, set_message_id


@dataclass(frozen=True)
class Node:
    """A simulated Flower node."""

    handle: Callable[[Message], Message | None]
    """Returns the reply, or None never to reply."""
    seconds: float = 1.0
    """How long a reply takes on the virtual clock."""


class _Reply(NamedTuple):
    """A serialised reply that is under way."""

    arrival: float
    message_number: int
    data: bytes


class VirtualGrid(Grid):
    """Messages are serialised as Flower sends them, and waiting takes no real time.

    A node handles a message as soon as it is pushed. Its reply can be pulled once the clock,
    ``now``, has reached the reply's time of arrival.
    """

    def __init__(self, nodes: Mapping[int, Node]) -> None:
        self.now = 0.0
        self._nodes = nodes
        self._run = Run.create_empty(1)
        self._message_numbers = itertools.count()
        self._in_flight: list[_Reply] = []
        self._arrived: dict[str, bytes] = {}

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            number = next(self._message_numbers)
            node = self._nodes[message.metadata.dst_node_id]
            set_message_id(message, str(number))
            reply = node.handle(deserialise(serialise(message)))
            if reply is not None:
                arrival = self.now + node.seconds
                heapq.heappush(self._in_flight, _Reply(arrival, number, serialise(reply)))
            message_ids.append(str(number))
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        while self._in_flight and self._in_flight[0].arrival <= self.now:
            reply = heapq.heappop(self._in_flight)
            self._arrived[str(reply.message_number)] = reply.data
        return [
            deserialise(self._arrived.pop(message_id))
            for message_id in message_ids
            if message_id in self._arrived
        ]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Wait for the last reply or the time-out. With no time-out, silence is not waited for."""
        message_ids = self.push_messages(messages)
        awaited = set(message_ids)
        arrivals = [
            reply.arrival for reply in self._in_flight if str(reply.message_number) in awaited
        ]
        end = max(arrivals, default=self.now)
        if timeout is not None:
            if len(arrivals) < len(message_ids):  # some node will never reply
                end = math.inf
            end = min(self.now + timeout, end)
        self.now = end
        return self.pull_messages(message_ids)
