"""Hold a Flower grid's nodes to a roster, so that each organisation has one voice.

Flower knows only node ids, and one party can start any number of nodes. So before a node is sent a
model, it must sign with a key that the roster lists. Only one node of each organisation is then
asked in a round. Other nodes cannot crowd a sample, outvote the rest, or make a round wait for
their training::

    roll_call.take(grid, needed)
    messages = ...                      # for the nodes of roll_call.one_of_each(round)
    roll_call.challenge(messages)
    contents = roll_call.accept(grid.send_and_receive(messages))
"""

import logging
import math
import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedrobust.errors import RefusedError
from fedrobust.flower.signing import Challenge
from fedrobust.identity.roster import Roster

_LOG = logging.getLogger("flwr")

GRACE_SECONDS = 60.0
"""Once enough organisations are there, a round waits this much longer for new nodes, which may be
the others'. A slower node takes part from a later round on."""
_POLL_SECONDS = 1.0


class RollCall:
    """What the server has learnt in one run about which node is whose."""

    def __init__(self, roster: Roster) -> None:
        keys = roster.latest.keys()
        self.organisations = list(keys)
        self.present: dict[int, str] = {}
        """The organisation of each node that was connected at the last roll call."""
        self.strangers: dict[int, str] = {}
        """The nodes whose latest reply had no valid signature, each with what was wrong."""
        self._owner_of_key = {key: name for name in keys for key in keys[name]}
        self._owner_of_node: dict[int, str] = {}

        self._called_at: dict[int, float] = {}
        self._unanswered: dict[str, tuple[int, Challenge]] = {}
        """The node and the challenge of each call that has had no reply, by its message's id."""

        # Set by ``challenge`` for the messages that are under way.
        self._challenge = Challenge()
        self._asked: dict[int, str] = {}

    def take(self, grid: Grid, needed: int) -> None:
        """Ask each connected node for its organisation, until ``needed`` organisations are here."""
        began, deadline = time.monotonic(), math.inf
        reported: list[str] = []
        while True:
            connected = list(grid.get_node_ids())
            self._call(grid, connected)
            self._read_answers(grid)
            owners = self._owner_of_node
            self.present = {node: owners[node] for node in connected if node in owners}

            absent = self._absent()
            if not absent:
                return
            if len(self.organisations) - len(absent) >= needed:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                called_at = [self._called_at[node] for node, _ in self._unanswered.values()]
                expects_answers = any(moment >= began for moment in called_at)
                if not expects_answers or time.monotonic() >= deadline:
                    return
            if absent != reported:
                _LOG.info("Waiting for a node of: %s", ", ".join(absent))
                reported = absent
            time.sleep(_POLL_SECONDS)

    def one_of_each(self, server_round: int) -> list[int]:
        """One node of each organisation that is present. An organisation's nodes take turns."""
        nodes_by_name: dict[str, list[int]] = {}
        for node, name in sorted(self.present.items()):
            nodes_by_name.setdefault(name, []).append(node)
        return [nodes[server_round % len(nodes)] for nodes in nodes_by_name.values()]

    def challenge(self, messages: Iterable[Message]) -> list[str]:
        """Ask for signed replies to these messages. Return the organisations that they go to."""
        self._challenge = Challenge()
        self._asked = {}
        for message in messages:
            self._challenge.add_to(message)
            node = message.metadata.dst_node_id
            self._asked[node] = self.present[node]
        return [name for name in self.organisations if name in self._asked.values()]

    def accept(self, replies: Iterable[Message]) -> dict[str, RecordDict]:
        """Return the first reply that each organisation has signed for the last challenge.

        Anybody could have sent any other reply. So it counts as silence, and not as a fault of the
        organisation, which would lower ``f``.
        """
        contents: dict[str, RecordDict] = {}
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                name, content = self._open(reply, self._challenge)
                if name != self._asked.get(node):
                    raise RefusedError(f"it signs for {name}, and was not asked to")
            except RefusedError as refusal:
                self._turn_away(node, str(refusal))
            else:
                self.strangers.pop(node, None)
                contents.setdefault(name, content)
        return contents

    def _absent(self) -> list[str]:
        names = set(self.present.values())
        return [name for name in self.organisations if name not in names]

    def _call(self, grid: Grid, connected: list[int]) -> None:
        """Ask each unknown node to sign."""
        now = time.monotonic()
        awaited = {node for node, _ in self._unanswered.values()}
        for node in connected:
            if node in self._owner_of_node or node in awaited:
                continue
            if node in self._called_at:
                # It may be an absent organisation's node, whose key has been put right since.
                is_due = self._absent() and now > self._called_at[node] + GRACE_SECONDS
                if not is_due:
                    continue
            self._called_at[node] = now
            challenge = Challenge()
            for message_id in grid.push_messages([challenge.roll_call(node)]):
                if message_id:  # Flower gives None for a message that it could not store
                    self._unanswered[message_id] = node, challenge

    def _read_answers(self, grid: Grid) -> None:
        for message_id, (node, challenge) in list(self._unanswered.items()):
            for reply in grid.pull_messages([message_id]):
                self._unanswered.pop(message_id, None)
                try:
                    self._owner_of_node[node], _ = self._open(reply, challenge)
                except RefusedError as refusal:
                    fix = "It needs SigningMod() as its first mod, with a roster's node key"
                    self._turn_away(node, f"{refusal}. {fix}")
                else:
                    self.strangers.pop(node, None)

    def _open(self, reply: Message, challenge: Challenge) -> tuple[str, RecordDict]:
        """Return the organisation that has signed ``reply``, and what it has signed."""
        if reply.has_error():  # its text is not used, since that can quote the node's data
            raise RefusedError(f"it failed, with code {reply.error.code}")
        key, content = challenge.open(reply)
        if key not in self._owner_of_key:
            raise RefusedError("its key is not in the roster")
        return self._owner_of_key[key], content

    def _turn_away(self, node: int, reason: str) -> None:
        if self.strangers.get(node) != reason:
            _LOG.warning("Node %d does not count: %s.", node, reason)
        self.strangers[node] = reason
