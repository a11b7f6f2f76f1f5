"""A node's run from start to finish. ``Membership.run`` shows its stages in order."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import NodeKey, read_node_key
from fedrobust.identity.roster import Roster
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.folder import read_folder
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Log, Progress, silent
from fedrobust.runtimes.node.activity import Activity, tracking
from fedrobust.runtimes.node.connection import Connection
from fedrobust.runtimes.node.personal import is_personal_due
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.settings import MemberFile
from fedrobust.runtimes.node.store import MemberStore, NodeState, read_state
from fedrobust.runtimes.node.task_loop import TaskLoop

if TYPE_CHECKING:
    from fedrobust.runtimes.node.worker import Worker

_DOWNLOADS = "incoming"


class MemberNode:
    """One node's part in one run, which it keeps in ``folder``.

    A node runs no code but its own: a task is only numbers and tensors.

    Args:
        earlier: The folders of the member's earlier runs, if this run goes on from them.
        personal_from: The run whose personal adapter the member trains further.
    """

    def __init__(
        self,
        settings: MemberFile,
        folder: Path,
        log: Log,
        progress: Progress = silent,
        earlier: Sequence[Path] = (),
        personal_from: Path | None = None,
    ) -> None:
        self._earlier = earlier
        self._personal_from = personal_from
        self._settings = settings
        self._folder = folder
        self._activity = Activity(folder, log, progress)

    def run(
        self, make_worker: "Callable[..., Worker] | None" = None, *, check_only: bool = False
    ) -> NodeState:
        """Take part in the run, or resume it, and return the node's final state.

        The command then writes the member's report, from what was recorded in the folder.

        Args:
            make_worker: A stand-in for ``Worker``, such as a rehearsal's attacker.
            check_only: Stop before connecting, once the member's files have been checked.
        """
        settings, folder, activity = self._settings, self._folder, self._activity

        # Read the member's files.
        roster = read_roster(Path(settings.roster))
        key = read_node_key(Path(settings.key))
        _require_in_roster(settings, key, roster)
        rows = MemberRows.for_run(settings, folder, activity.log)
        connection = Connection(settings, key, folder / _DOWNLOADS, activity.progress)

        with (
            closing(MemberStore(folder)) as store,
            closing(activity),
            tracking(settings, folder) as activity.tracker,
        ):
            # See what is left to do.
            needs_personal = is_personal_due(settings, rows, store.state, folder)
            has_work_at_home = needs_personal and store.state.plan is not None
            if store.state.finished and not has_work_at_home and not check_only:
                return store.state

            # Check the base model. Its weights are loaded with the first task.
            from fedrobust.runtimes.node.worker import Worker  # transformers is slow to import

            worker = (make_worker or Worker)(
                settings,
                key,
                rows,
                store,
                activity.log,
                second_server=roster.latest.second_server_key,
            )
            worker.progress = activity.progress
            message = f"{key.name} has {_describe(rows)}, and the model at {worker.revision}."
            activity.log("ready", message, organisation=key.name, model=settings.model.name)
            if check_only:
                return store.state

            # Connect, and take part in the rounds. The last task brings the final shared adapter.
            earlier_runs = {read_state(path).run: path for path in self._earlier}
            tasks = TaskLoop(
                settings, key.name, roster, connection, worker, store, activity.log, earlier_runs
            )
            with closing(connection), connection.heartbeats(on_beat=activity.publish):
                tasks.run_until_finished()
            shutil.rmtree(folder / _DOWNLOADS, ignore_errors=True)

            # Work at home: train candidates for a personal adapter, score them, and keep one.
            if needs_personal:
                assert store.state.plan is not None, "the last task stored it"
                shared = _read_shared_adapter(folder)
                worker.write_personal(store.state.plan, shared, folder, self._personal_from)
            return store.state


def _require_in_roster(settings: MemberFile, key: NodeKey, roster: Roster) -> None:
    cards = roster.latest.organisations
    if not any(card.name == key.name and key.public in card.nodes for card in cards):
        raise InputError(
            f"{settings.roster} does not list {settings.key} among the nodes of "
            f"{key.name}. Get the latest roster, or ask for your card to be admitted."
        )


def _describe(rows: MemberRows) -> str:
    """Say what the node has to learn from."""
    row_counts = f"{len(rows.train):,} rows to train on and {len(rows.test):,} held out"
    if not rows.environments:
        return row_counts
    environments = f"{len(rows.environments)} environment(s)"
    return f"{environments}, {row_counts}" if rows.train else environments


def _read_shared_adapter(folder: Path) -> Tensors:
    try:
        return read_folder(folder / ADAPTER).tensors
    except RefusedError as refusal:
        raise InputError(
            f"{folder / ADAPTER} cannot be used: {refusal}. Copy the coordinator's there."
        ) from None
