"""``join``: check everything, then take tasks until the run ends."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust.adapters.folder import read_folder
from fedrobust.adapters.payload import Tensors
from fedrobust.deployment import tickets
from fedrobust.deployment.connection import Connection, Delivery, LostError
from fedrobust.deployment.locker import Locker, State
from fedrobust.deployment.log import Log
from fedrobust.deployment.member_settings import MemberFile, is_choosing
from fedrobust.deployment.own_rows import OwnRows
from fedrobust.deployment.policy import DeclinedError
from fedrobust.deployment.tickets import Report
from fedrobust.errors import FedrobustError, InputError, RefusedError
from fedrobust.ledger.verification import ADAPTER
from fedrobust.membership.documents import read_roster
from fedrobust.membership.keyring import read_node_key

if TYPE_CHECKING:
    from fedrobust.deployment.worker import Worker

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0


class Membership:
    """A node runs no code but its own: a task is only numbers and tensors."""

    def __init__(self, settings: MemberFile, folder: Path, log: Log) -> None:
        self._settings, self._folder, self._log = settings, folder, log
        self._roster, self._key = (
            read_roster(Path(settings.roster)),
            read_node_key(Path(settings.key)),
        )
        cards = (card for card in self._roster.latest.organisations if card.name == self._key.name)
        if not any(self._key.public in card.nodes for card in cards):
            raise InputError(
                f"{settings.roster} does not list {settings.key} among the nodes of "
                f"{self._key.name}. Get the latest roster, or ask for your card to be admitted."
            )
        self._rows = OwnRows(settings.data, log, settings.agent.environments)
        self._connection = Connection(settings, self._key)

    def run(self, make: "Callable[..., Worker] | None" = None, *, dry: bool = False) -> State:
        with closing(Locker(self._folder)) as locker:
            choosing = locker.state.plan and is_choosing(self._settings, self._folder)
            if locker.state.finished and not (dry or choosing):
                return locker.state
            from fedrobust.deployment.worker import Worker  # transformers takes seconds to import

            worker = (make or Worker)(self._settings, self._key, self._rows, locker, self._log)
            rows = (
                f"{len(self._rows.train):,} rows to train on and {len(self._rows.test):,} held out"
            )
            if count := len(self._rows.environments):
                rows = f"{count} environment(s)" + f", {rows}" * bool(self._rows.train)
            self._log("ready", f"{self._key.name} has {rows}, and the model at {worker.revision}.")
            if not dry:
                with closing(self._connection), self._connection.beating():
                    self._take_tasks(worker, locker)
                assert locker.state.plan is not None, "the last task stored it"
                worker.keep_best(locker.state.plan, self._shared(), self._folder)
            return locker.state

    def _shared(self) -> Tensors:
        try:
            return read_folder(self._folder / ADAPTER).tensors
        except RefusedError as refusal:
            raise InputError(
                f"{self._folder / ADAPTER} cannot be used: {refusal}. Copy the coordinator's there."
            ) from None

    def _take_tasks(self, worker: "Worker", locker: Locker) -> None:
        pause = _FIRST_PAUSE
        while not locker.state.finished:
            try:
                self._connection.activate()
                self._log("connected", f"Connected to {self._settings.coordinator}.")
                while not locker.state.finished:
                    if delivery := self._connection.pull():
                        self._take(delivery, worker, locker)
                    pause = _FIRST_PAUSE
            except LostError as error:
                self._log("retry", f"No link to {self._settings.coordinator} ({error}).")
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _take(self, delivery: Delivery, worker: "Worker", locker: Locker) -> None:
        try:
            ticket, model = self._checked(delivery.frame, locker)
            reply = worker.answer(ticket, model)
        except Exception as error:
            problem = error.problem if isinstance(error, DeclinedError) else "other"
            with suppress(FedrobustError):
                self._connection.push(delivery, tickets.reply(Report(problem=problem)))
            raise
        try:
            self._connection.push(delivery, reply)
        except RefusedError as refusal:
            self._log("refused", f"The coordinator refused the update: {refusal}.")
        else:
            if ticket.kind == "train":
                message = f"The update from version {ticket.round - 1} is stored."
                self._log("acknowledged", message, round=ticket.round)

    def _checked(self, frame: bytes, locker: Locker) -> tuple[tickets.Ticket, bytes]:
        roster = self._roster
        try:
            ticket, line, model = tickets.open_task(frame, roster.latest.coordinator_key or "")
            if (ticket.plan.roster, ticket.organisation) != (roster.id, self._key.name):
                raise RefusedError("it is for another federation or organisation")
            if ticket.roster_version < roster.latest.number:
                raise RefusedError(f"the coordinator still uses version {ticket.roster_version}")
        except RefusedError as refusal:
            raise DeclinedError(
                "ledger",
                f"A task does not agree with {self._settings.roster}: {refusal}. Make sure that "
                "you and the coordinator have the same roster.",
            ) from None
        locker.witness(ticket, line)
        return ticket, model
