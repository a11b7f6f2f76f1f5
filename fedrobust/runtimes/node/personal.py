"""A member's ``personal/`` folder: when it must be written, and how it is replaced.

The folder holds the adapter that the member trains at home, after the run. A member can run the
same command again later with traffic or spot checks, to have that adapter made anew from them.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedrobust.data.samples import fingerprint
from fedrobust.errors import InputError
from fedrobust.ledger.verification import PERSONAL
from fedrobust.lora.folder import WEIGHTS
from fedrobust.progress import Log
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.node.store import NodeState


def has_personal(folder: Path) -> bool:
    """Whether the run folder holds a personal adapter."""
    return (folder / PERSONAL / WEIGHTS).exists()


def teaching_hashes(rows: MemberRows) -> dict[str, str]:
    """Hash the member's traffic and its spot checks. Return those that it has, by setting."""
    hashes = {}
    if rows.unanswered:
        hashes["data.unanswered"] = fingerprint(rows.unanswered)
    if rows.checked:
        hashes["data.checked"] = fingerprint([check.row for check in rows.checked])
    return hashes


def is_personal_due(settings: NodeFile, rows: MemberRows, state: NodeState, folder: Path) -> bool:
    """Whether ``personal/`` is missing, or the member gives new traffic or spot checks for it.

    A forgotten option must not undo spot checks. So this raises ``InputError`` if a new adapter
    would be made without a file that the present one was made with.
    """
    if not settings.defence.writes_personal:
        return False
    if not has_personal(folder):
        return True
    if settings.defence.distil is False:
        return False

    hashes = teaching_hashes(rows)
    if all(state.taught_by.get(key) == value for key, value in hashes.items()):
        return False
    forgotten = sorted(state.taught_by.keys() - hashes.keys())
    if forgotten:
        raise InputError(
            f"{folder / PERSONAL} was made with {forgotten[0]}, which is not given now. Set that "
            "key too, best in your own file. To go without it, first move that folder away."
        )
    return True


@contextmanager
def replacing_personal(folder: Path, log: Log) -> Iterator[Path]:
    """Yield a folder to fill, which then becomes ``personal/``. An earlier one is moved aside."""
    personal = folder / PERSONAL
    staged = folder / f".{PERSONAL}.partial"
    shutil.rmtree(staged, ignore_errors=True)
    yield staged
    if personal.exists():
        earlier = personal.rename(_unused_backup_path(folder))
        log("data", f"The earlier adapter is now in {earlier}.")
    staged.rename(personal)


def _unused_backup_path(folder: Path) -> Path:
    number = 1
    while (folder / f"{PERSONAL}-earlier-{number}").exists():
        number += 1
    return folder / f"{PERSONAL}-earlier-{number}"
