"""A node's own folder: its last update, what it has spent, and the ledger heads that it saw."""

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

HEADS, STATE = "heads.txt", "node.json"


class Content(Document):
    """What a data file holds."""

    rows: int
    fingerprint: str


class State(Document):
    """The content of ``node.json``."""

    format: Literal[1] = 1
    run: str | None = None
    roster_version: int = 0
    records: int = 0
    head: str = ""
    updates: int = 0
    releases: dict[float, int] = Field(default_factory=dict)
    """How many updates were sent at each level of noise. Level 0 is none."""
    private_updates: int = 0
    """How many were trained by DP-SGD."""
    finished: bool = False
    validates: bool | None = None
    """Whether it holds validation rows out of its training. None before it has decided."""
    plan: Plan | None = None
    """A finished run's, so that the node can choose its own adapter with no coordinator."""
    taught_by: dict[str, str] = Field(default_factory=dict)
    """Hashes of the traffic and the spot checks that ``personal/`` was made with."""
    reading: Literal[1, 2, 3] | None = None
    """Its ``data.reading``, from its first update on."""
    contents: dict[str, Content] = Field(default_factory=dict)
    """By key, what its data files held when it made its first update."""


def read_state(folder: Path) -> State:
    known = (folder / STATE).exists()
    return documents.read(State, folder / STATE, "a node's state") if known else State()


class MemberStore:
    """A node's folder, held for writing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, files.lock_folder(folder)
        self.state = read_state(folder)

    def close(self) -> None:
        self._lock.release()

    def update(self, **changes: object) -> None:
        self.state = self.state.model_copy(update=changes)
        documents.write(self.folder / STATE, self.state)

    def record_head(self, header: TaskHeader, line: bytes) -> None:
        """Keep the signed head. Refuse a ledger or a roster that has gone back."""
        state = self.state
        if state.run not in (None, header.plan.run):
            raise InputError(
                f"{self.folder} belongs to another run. Name a new folder for this one."
            )
        same = (header.records, header.head) == (state.records, state.head)
        if (
            not (same or header.records > state.records)
            or header.roster_version < state.roster_version
        ):
            raise InputError(
                f"The coordinator's ledger has gone back or changed since record {state.records}. "
                f"Ask why. {self.folder / HEADS} is the proof; to go on anyway, name a new folder."
            )
        if not same:
            files.append(self.folder / HEADS, line)
            seen = {"records": header.records, "head": header.head}
            self.update(run=header.plan.run, roster_version=header.roster_version, **seen)

    def keep(self, start: bytes, reply: bytes) -> None:
        """Store a reply before it is sent, with the model that it started from."""
        files.write_bytes(self.folder / "last.bin", len(start).to_bytes(8) + start + reply)

    def last(self) -> tuple[bytes, bytes] | None:
        if not (path := self.folder / "last.bin").exists():
            return None
        content = path.read_bytes()
        end = 8 + int.from_bytes(content[:8])
        return content[8:end], content[end:]


def head_problems(history: History, path: Path) -> Iterator[str]:
    """Whether the ledger still holds every head that the coordinator signed for a node."""
    path = path / HEADS if path.is_dir() else path
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    checked = 0
    for line in lines:
        try:
            header = protocol.header_in(line, history.start.coordinator)
        except RefusedError:  # a crash can leave half a line
            continue
        checked += 1
        if history.heads[header.records - 1 : header.records] != [header.head]:
            yield f"The coordinator signed another record {header.records} than this ledger has."
    if not checked:
        yield f"{path} holds no head that this ledger's coordinator signed."
