"""The second server's process, for a federation that hides its updates. ``join`` runs it.

It fetches each request from the coordinator's desk, has ``hiding/second_server.py`` answer or
refuse it, and posts the result. It serves every run of its federation, until it is stopped.
"""

import time
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Literal, NoReturn

from pydantic import Field, ValidationError

from fedrobust import files
from fedrobust.errors import InputError, RefusedError
from fedrobust.hiding.second_server import Request, SecondServer
from fedrobust.identity import documents, keyring
from fedrobust.identity.roster import Document, Roster
from fedrobust.identity.signing import digest
from fedrobust.progress import Log
from fedrobust.runtimes import sockets
from fedrobust.runtimes.enrolment import messages
from fedrobust.runtimes.enrolment.client import DeskClient
from fedrobust.runtimes.https import LinkLostError
from fedrobust.runtimes.node.settings import SecondServerFile

LONG_POLL_SECONDS = 10
"""How long the desk holds a request for an errand open, if there is none yet."""
ANSWER, REFUSAL = "answer", "refusal"
"""The kinds of reply. An answer is safetensors, and a refusal is its reason."""

_RECORDS = "requests"
_RETRY_SECONDS = 2.0


class Errand(Document):
    """A request to the second server, with the roster by which to judge it."""

    format: Literal[1] = 1
    roster: Roster
    request: Request = Field(discriminator="kind")

    @cached_property
    def id(self) -> str:
        return digest(self.request.model_dump_json().encode())


class SecondServerProcess:
    """Checks the files in ``folder`` when it is made. ``serve`` then answers the coordinator."""

    def __init__(self, settings: SecondServerFile, folder: Path, log: Log) -> None:
        self._settings = settings
        self._folder = folder
        self._log = log
        self._roster = documents.read_roster(Path(settings.roster))
        self._key = keyring.read_organisation_key(Path(settings.key).parent)
        node_key = keyring.read_node_key(Path(settings.key))
        card = self._roster.latest.second_server
        if not card or card.nodes[0] != node_key.public:
            raise InputError(
                f"{settings.roster} does not name {settings.key} as its second server's key. Get "
                "the federation's roster."
            )
        self._server = SecondServer(node_key.link, folder / _RECORDS)

    def serve(self) -> NoReturn:
        address = self._settings.coordinator
        trust = sockets.client_context(self._settings.authority)
        with ExitStack() as stack:
            stack.callback(files.lock_folder(self._folder).release)
            desk = stack.enter_context(closing(DeskClient(address, trust, self._settings.proxy)))
            self._log(
                "ready", f"{self._key.name} is the second server of {address}, until stopped."
            )
            was_linked = True
            while True:
                try:
                    self.run_errand(desk)
                    was_linked = True
                except LinkLostError as error:
                    if was_linked:
                        hint = "That is usual once a run has ended. It keeps trying."
                        self._log("retry", f"No link to {address} ({error}). {hint}")
                    was_linked = False
                    time.sleep(_RETRY_SECONDS)
                except RefusedError as refusal:
                    raise InputError(
                        f"{address} turned this server away: {refusal}. Ask its host."
                    ) from None

    def run_errand(self, desk: DeskClient) -> None:
        """Wait a while for an errand, and reply to it."""
        text = desk.fetch(self._key, messages.SECOND_SERVER, limit=documents.MAX_BYTES)
        if not text:
            return
        try:
            errand = Errand.model_validate_json(text)
        except ValidationError:
            raise LinkLostError("its request is not of format 1") from None

        request = errand.request
        subject = f"the {request.kind} for round {request.turn.round}"
        try:
            self._take_up(errand.roster)
            kind, content = ANSWER, self._server.answer(request, self._roster.latest.keys())
            self._log("answered", f"Gave {subject}.", kind=request.kind, round=request.turn.round)
        except RefusedError as refusal:
            kind, content = REFUSAL, str(refusal).encode()
            self._log("refused", f"Refused {subject}: {refusal}. Tell the members.")
        route = f"{messages.SECOND_SERVER}?errand={errand.id}&kind={kind}"
        desk.fetch(self._key, route, content, limit=0)

    def _take_up(self, roster: Roster) -> None:
        """Follow the roster's changes. Raises ``RefusedError`` for a rollback or a fork."""
        if not roster.versions:
            raise RefusedError("it came with no roster")
        roster.check()
        if roster.versions_after(self._roster):
            self._roster = Roster(versions=roster.versions)
            documents.write(Path(self._settings.roster), self._roster)
