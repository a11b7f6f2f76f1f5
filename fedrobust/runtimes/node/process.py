"""``join``: check everything, then take tasks until the run ends."""

import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.errors import FedrobustError, InputError, RefusedError
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import read_node_key
from fedrobust.ledger.verification import ADAPTER
from fedrobust.lora.folder import read_folder
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Log, Progress, silent
from fedrobust.runtimes import protocol
from fedrobust.runtimes.https import LostError
from fedrobust.runtimes.node.activity import Activity, read_record
from fedrobust.runtimes.node.connection import Connection, Delivery
from fedrobust.runtimes.node.personal import is_personal_due
from fedrobust.runtimes.node.rows import OwnRows
from fedrobust.runtimes.node.settings import MemberFile
from fedrobust.runtimes.node.store import MemberStore, State
from fedrobust.runtimes.protocol import DeclinedError, Report

if TYPE_CHECKING:
    from fedrobust.runtimes.node.worker import Worker

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_DOWNLOADS = "incoming"


class Membership:
    """A node runs no code but its own: a task is only numbers and tensors."""

    def __init__(
        self, settings: MemberFile, folder: Path, log: Log, progress: Progress = silent
    ) -> None:
        self._settings, self._folder = settings, folder
        self._activity = Activity(folder, log, progress)
        self._log = self._activity.log
        self._roster = read_roster(Path(settings.roster))
        self._key = read_node_key(Path(settings.key))
        cards = (card for card in self._roster.latest.organisations if card.name == self._key.name)
        if not any(self._key.public in card.nodes for card in cards):
            raise InputError(
                f"{settings.roster} does not list {settings.key} among the nodes of "
                f"{self._key.name}. Get the latest roster, or ask for your card to be admitted."
            )
        self._rows = OwnRows.for_run(settings, folder, log)
        self._connection = Connection(
            settings, self._key, folder / _DOWNLOADS, self._activity.progress
        )
        self._weighed = max(read_record(folder).weighed, default=0)

    def run(self, make: "Callable[..., Worker] | None" = None, *, dry: bool = False) -> State:
        with closing(MemberStore(self._folder)) as store, closing(self._activity):
            is_due = is_personal_due(self._settings, self._rows, store.state, self._folder)
            if store.state.finished and not (dry or (is_due and store.state.plan)):
                return store.state
            # transformers takes seconds to import
            from fedrobust.runtimes.node.worker import Worker

            worker = (make or Worker)(self._settings, self._key, self._rows, store, self._log)
            worker.progress = self._activity.progress
            rows = (
                f"{len(self._rows.train):,} rows to train on and {len(self._rows.test):,} held out"
            )
            if count := len(self._rows.environments):
                rows = f"{count} environment(s)" + f", {rows}" * bool(self._rows.train)
            message = f"{self._key.name} has {rows}, and the model at {worker.revision}."
            self._log(
                "ready", message, organisation=self._key.name, model=self._settings.model.name
            )
            if not dry:
                with closing(self._connection), self._connection.beating(self._activity.publish):
                    self._take_tasks(worker, store)
                shutil.rmtree(self._folder / _DOWNLOADS, ignore_errors=True)
            if is_due and not dry:
                assert store.state.plan is not None, "the last task stored it"
                worker.write_personal(store.state.plan, self._shared(), self._folder)
            return store.state

    def _shared(self) -> Tensors:
        try:
            return read_folder(self._folder / ADAPTER).tensors
        except RefusedError as refusal:
            raise InputError(
                f"{self._folder / ADAPTER} cannot be used: {refusal}. Copy the coordinator's there."
            ) from None

    def _take_tasks(self, worker: "Worker", store: MemberStore) -> None:
        pause = _FIRST_PAUSE
        while not store.state.finished:
            try:
                self._connection.activate()
                self._log("connected", f"Connected to {self._settings.coordinator}.")
                while not store.state.finished:
                    if delivery := self._connection.pull():
                        self._take(delivery, worker, store)
                    pause = _FIRST_PAUSE
            except LostError as error:
                self._log("retry", f"No link to {self._settings.coordinator} ({error}).")
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _take(self, delivery: Delivery, worker: "Worker", store: MemberStore) -> None:
        try:
            header, model = self._checked(delivery.frame, store)
            self._learn_weights(header)
            reply = worker.answer(header, model)
        except Exception as error:
            problem = error.problem if isinstance(error, DeclinedError) else "other"
            with suppress(FedrobustError):
                self._connection.push(delivery, protocol.reply(Report(problem=problem)))
            raise
        try:
            self._connection.push(delivery, reply)
        except RefusedError as refusal:
            self._log("refused", f"The coordinator refused the update: {refusal}.")
        else:
            if header.kind == "train":
                message = f"The update from version {header.round - 1} is stored."
                self._log("acknowledged", message, round=header.round)

    def _learn_weights(self, header: protocol.TaskHeader) -> None:
        behind = self._weighed < header.round - 1
        for each in self._connection.weighings(self._weighed) if behind else ():
            because = f": {each.reason.rstrip('.')}" * bool(each.reason)
            message = f"Its weight in merge {each.merge} was {each.weight:.2f}{because}."
            self._log("weighed", message, **each.model_dump())
            self._weighed = each.merge

    def _checked(self, frame: bytes, store: MemberStore) -> tuple[protocol.TaskHeader, bytes]:
        roster = self._roster
        try:
            header, line, model = protocol.open_task(frame, roster.latest.coordinator_key or "")
            if (header.plan.roster, header.organisation) != (roster.id, self._key.name):
                raise RefusedError("it is for another federation or organisation")
            if header.roster_version < roster.latest.number:
                raise RefusedError(f"the coordinator still uses version {header.roster_version}")
        except RefusedError as refusal:
            raise DeclinedError(
                "ledger",
                f"A task does not agree with {self._settings.roster}: {refusal}. Make sure that "
                "you and the coordinator have the same roster.",
            ) from None
        store.record_head(header, line)
        return header, model
