"""What a node remembers between restarts, in its folder.

``node.json`` is its state. ``heads.txt`` has the signed header of each task that named a new head
of the coordinator's ledger. With those, a member can prove that a ledger was rewritten later.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedrobust import files
from fedrobust.errors import InputError, RefusedError
from fedrobust.identity import documents
from fedrobust.identity.roster import Document
from fedrobust.ledger.history import History
from fedrobust.runtimes import protocol
from fedrobust.runtimes.protocol import Plan, TaskHeader

STATE_FILE = "node.json"
HEADS = "heads.txt"


class Content(Document):
    """A summary of a data file's rows, by which a change is noticed."""

    rows: int
    fingerprint: str


class NodeState(Document):
    """The content of ``node.json``."""

    format: Literal[1] = 1
    run: str | None = None
    """The run's id, from the first task on."""
    roster_version: int = 0
    records: int = 0
    """The length of the coordinator's ledger, in the latest task."""
    head: str = ""
    """The ledger's head at that length."""
    updates: int = 0
    """How many updates the node has made."""
    releases: dict[float, int] = Field(default_factory=dict)
    """How many of them had each level of ``privacy.noise``. Level 0 is no noise."""
    private_updates: int = 0
    """How many of them were trained by DP-SGD."""
    finished: bool = False
    """Whether the node has the final shared adapter."""
    validates: bool | None = None
    """Whether it holds validation rows out of its training. None before it has decided."""
    plan: Plan | None = None
    """A finished run's plan, so that the node can work at home with no coordinator."""
    taught_by: dict[str, str] = Field(default_factory=dict)
    """Hashes of the traffic and the spot checks that ``personal/`` was made with."""
    reading: Literal[1, 2, 3] | None = None
    """Its ``data.reading``, from its first update on."""
    contents: dict[str, Content] = Field(default_factory=dict)
    """By setting, what its data files held when it made its first update."""


def read_state(folder: Path) -> NodeState:
    """Read a node's state, without locking its folder. A new folder has the empty state."""
    path = folder / STATE_FILE
    if not path.exists():
        return NodeState()
    return documents.read(NodeState, path, "a node's state")


class MemberStore:
    """A node's folder, which is locked against other processes until ``close``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = files.lock_folder(folder)
        self.state = read_state(folder)

    def close(self) -> None:
        self._lock.release()

    def update(self, **changes: object) -> None:
        """Change these fields of the state, and write it to disk."""
        self.state = self.state.model_copy(update=changes)
        documents.write(self.folder / STATE_FILE, self.state)

    def record_head(self, header: TaskHeader, line: bytes) -> None:
        """Keep a task's signed ``line``, if it names a new head of the ledger.

        Raises ``InputError`` if the task is of another run, or if the coordinator's ledger or
        roster has gone back since an earlier task.
        """
        state = self.state
        if state.run not in (None, header.plan.run):
            raise InputError(
                f"{self.folder} belongs to another run. For the coordinator's present run, name a "
                "new folder with --out, and add --next to go on from your last adapter."
            )
        is_same_head = header.records == state.records and header.head == state.head
        has_grown = header.records > state.records
        if not (is_same_head or has_grown) or header.roster_version < state.roster_version:
            raise InputError(
                f"The coordinator's ledger has gone back or changed since record {state.records}. "
                f"Ask why. {self.folder / HEADS} is the proof; to go on anyway, name a new folder."
            )
        if has_grown:
            files.append(self.folder / HEADS, line)
            self.update(
                run=header.plan.run,
                roster_version=header.roster_version,
                records=header.records,
                head=header.head,
            )


def head_problems(history: History, path: Path) -> Iterator[str]:
    """Yield a problem for each head that the coordinator signed for a node, and its ledger lacks.

    ``path`` is the node's folder, or its ``heads.txt``.
    """
    if path.is_dir():
        path = path / HEADS
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    has_signed_head = False
    for line in lines:
        try:
            header = protocol.verify_header(line, history.start.coordinator)
        except RefusedError:  # a crash can leave half a line
            continue
        has_signed_head = True
        is_in_ledger = 1 <= header.records <= len(history.heads)
        if not is_in_ledger or history.heads[header.records - 1] != header.head:
            yield f"The coordinator signed another record {header.records} than this ledger has."
    if not has_signed_head:
        yield f"{path} holds no head that this ledger's coordinator signed."
