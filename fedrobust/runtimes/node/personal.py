"""A node's or a peer's ``personal/`` folder: when it is due, and how it is replaced."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedrobust.data.samples import fingerprint
from fedrobust.errors import InputError
from fedrobust.ledger.verification import PERSONAL
from fedrobust.lora.folder import WEIGHTS
from fedrobust.progress import Log
from fedrobust.runtimes.node.rows import OwnRows
from fedrobust.runtimes.node.settings import NodeFile
from fedrobust.runtimes.node.store import State


def has_personal(folder: Path) -> bool:
    return (folder / PERSONAL / WEIGHTS).exists()


def teaching_files(rows: OwnRows) -> dict[str, str]:
    """A hash of the member's traffic and of its spot checks, by key, if it has them."""
    given = {
        "data.unanswered": rows.unanswered,
        "data.checked": [check.row for check in rows.checked],
    }
    return {name: fingerprint(samples) for name, samples in given.items() if samples}


def is_personal_due(settings: NodeFile, rows: OwnRows, state: State, folder: Path) -> bool:
    """Whether ``personal/`` is missing, or has not been taught by a file that the member gives.

    A forgotten option must not undo spot checks, so a new one is never made from fewer files.
    """
    if not settings.defence.writes_personal:
        return False
    if not has_personal(folder):
        return True
    if settings.defence.distil is False:
        return False
    given = teaching_files(rows)
    if given.items() <= state.taught_by.items():
        return False
    if forgotten := sorted(state.taught_by.keys() - given.keys()):
        raise InputError(
            f"{folder / PERSONAL} was made with {forgotten[0]}, which is not given now. Set that "
            "key too, best in your own file. To go without it, first move that folder away."
        )
    return True


@contextmanager
def replacing_personal(folder: Path, log: Log) -> Iterator[Path]:
    """A folder to fill, which then becomes ``personal/`` whole. An earlier one is moved aside."""
    staged, personal = folder / f".{PERSONAL}.partial", folder / PERSONAL
    shutil.rmtree(staged, ignore_errors=True)
    yield staged
    if personal.exists():
        names = (folder / f"{PERSONAL}-earlier-{number}" for number in itertools.count(1))
        earlier = personal.rename(next(path for path in names if not path.exists()))
        log("data", f"The earlier adapter is now in {earlier}.")
    staged.rename(personal)
