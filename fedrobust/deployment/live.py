"""What a running server or peer is doing, for ``fedrobust status``: its folder's ``live.json``."""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedrobust.deployment.switchboard import Switchboard
    from fedrobust.gossip.peer import Peer

FILE = "live.json"
EVERY_SECONDS = 2

_FRESH_SECONDS = 300  # a large merge holds the server up


def snapshot(board: "Switchboard", now: float) -> dict[str, Any]:
    run, coordinator = board.run, board.run.coordinator
    nodes = [
        {
            "organisation": node.organisation,
            "node": node.number,
            "live": node.is_live(now),
            "state": node.problem or (node.kind if node.task else "idle"),
            "version": node.version,
            "staleness": coordinator.version - (node.version or 0) if node.task else None,
        }
        for node in board.nodes.values()
    ]
    return {
        "format": 1,
        "time": time.time(),
        "phase": run.phase,
        "version": coordinator.version,
        "roster_version": run.roster.latest.number,
        "answers": coordinator.answers,
        "needed": coordinator.needed,
        "nodes": nodes,
        "turned_away": dict(board.turned_away),
    }


def peer_snapshot(
    peer: "Peer", linked: Collection[str], turned_away: dict[str, int]
) -> dict[str, Any]:
    neighbours = [
        {"organisation": name, "linked": name in linked, "step": peer.shelf.step_of(name) or None}
        for name in peer.step.neighbours
    ]
    waiting = "training" if peer.step.trained is None else "waiting for neighbours"
    return {
        "format": 1,
        "time": time.time(),
        "phase": "done" if peer.agreement.done else "agreeing" if peer.closing else waiting,
        "step": peer.step.number,
        "roster_version": peer.register.directory.version,
        "neighbours": neighbours,
        "turned_away": turned_away,
    }


def read(folder: Path) -> dict[str, Any] | None:
    """None unless a server or a peer has written it lately."""
    try:
        live = json.loads((folder / FILE).read_bytes())
        return live if time.time() - live["time"] < _FRESH_SECONDS else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
