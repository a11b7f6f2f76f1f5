"""The enrolment desk: the HTTPS routes by which invited organisations apply, and members sign.

``enrolment/messages.py`` defines the requests, and ``enrolment/register.py`` acts on them. The
desk shares the members' port with the gateway.
"""

import json
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedrobust.errors import FedrobustError, InputError, RefusedError
from fedrobust.identity.signing import digest, is_signed
from fedrobust.lora.folder import CONFIG, WEIGHTS
from fedrobust.progress import Log
from fedrobust.runtimes.enrolment import messages
from fedrobust.runtimes.enrolment.messages import Application, Signature, Standing, Terms
from fedrobust.runtimes.enrolment.register import Register
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.plans import plan_job
from fedrobust.runtimes.server import https
from fedrobust.runtimes.server.https import TokenBucket, TurnedAwayError
from fedrobust.runtimes.server.second_link import SecondServerLink
from fedrobust.settings import explicit_settings

_MAX_BODY_BYTES = 1 << 18
_MAX_CLOCK_SKEW_SECONDS = 300
_MAX_TIME_DIGITS = 12
_SCHEMES_BY_ROUTE = {
    ("GET", messages.ROOT): (messages.BY_INVITATION, messages.BY_KEY),
    ("POST", messages.APPLICATION): (messages.BY_INVITATION,),
    ("POST", messages.SIGNATURE): (messages.BY_KEY,),
    ("GET", messages.SECOND_SERVER): (messages.BY_KEY,),
    ("POST", messages.SECOND_SERVER): (messages.BY_KEY,),
    **{("GET", route): (messages.BY_KEY,) for route in messages.ADAPTER_FILES},
}
"""The ways in which a caller may prove who it is, for each route."""


class Desk:
    """The ASGI application on the members' port. It passes other routes on to ``gateway``.

    Args:
        revision: The base model's commit or hash, which applicants are told.
        min_founders: The fewest organisations that the run can begin with.
    """

    def __init__(self, job: Job, revision: str, min_founders: int, log: Log) -> None:
        self.register = Register(job)
        self.gateway: ASGIApp = _answer_not_begun
        """The server sets this when the run begins."""
        self.version_in_run: Callable[[], int | None] = lambda: None
        """Gives the roster version that the run has taken up. The server sets this too."""
        self.second_link: SecondServerLink | None = None
        """The server sets this too, if the run hides its updates."""
        self._job = job
        self._revision = revision
        self._min_founders = min_founders
        self._log = log
        self._rate_limit = TokenBucket()
        # A coordinator sends its plan and its adapter in each task. Peers get theirs from the desk.
        self._is_gossip = job.schedule.mode == "gossip"
        self._adapter_files = _read_start_adapter(job) if self._is_gossip else {}
        self._adapter_hashes = {name: digest(file) for name, file in self._adapter_files.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith(messages.ROOT):
            await self.gateway(scope, receive, send)
            return
        try:
            response = await self._answer(Request(scope, receive))
        except TurnedAwayError as refusal:
            response = refusal.response()
        except RefusedError as refusal:
            response = TurnedAwayError(403, "refused", str(refusal)).response()
        except (ValidationError, ClientDisconnect, TimeoutError):
            response = PlainTextResponse("the request is not one of format 1", 422)
        except FedrobustError as error:
            self._log("desk", str(error))
            response = PlainTextResponse("the host cannot use its files, and its log says why", 500)
        response.headers["cache-control"] = "no-store"
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        path = request.scope["path"]
        route = (request.method, path)
        # The limit comes before authentication, since strangers too can make the desk read files.
        if not self._rate_limit.allows(time.monotonic()):
            raise TurnedAwayError(429, "rate", "too many requests")
        if route == ("GET", messages.AUTHORITY):
            return Response(self.register.authority(), media_type="application/x-pem-file")

        scheme, _, proof = request.headers.get("authorization", "").partition(" ")
        if scheme not in _SCHEMES_BY_ROUTE.get(route, ()):
            raise TurnedAwayError(404, "route", "this port serves only the roster's nodes")
        name = await run_in_threadpool(self._authenticate, scheme, proof)
        if path == messages.SECOND_SERVER:
            return await self._serve_second_server(name, request)
        if path in messages.ADAPTER_FILES:
            return await run_in_threadpool(self._adapter_file, name, messages.ADAPTER_FILES[path])
        body = await https.read_body(request, _MAX_BODY_BYTES)
        standing = await run_in_threadpool(self._handle, path, name, proof, body)
        return Response(standing.model_dump_json(), media_type="application/json")

    async def _serve_second_server(self, name: str, request: Request) -> Response:
        card = await run_in_threadpool(self.register.second_server)
        if not card or card.name != name:
            raise RefusedError("the key is not the second server's")
        if not self.second_link:
            raise TurnedAwayError(503, "not begun", "the run has not begun")
        return await self.second_link.respond(request)

    def _authenticate(self, scheme: str, proof: str) -> str:
        """Return the name of the calling organisation, or raise."""
        if scheme == messages.BY_INVITATION:
            return self.register.check_invitation(proof).name

        claim, _, signature = proof.rpartition(" ")
        name, _, signed_time = claim.partition(" ")
        card = self.register.card_of(name)
        if not card or not is_signed(card.key, messages.SIGNING_PURPOSE, claim, signature):
            raise RefusedError("the key is not a member's or an applicant's")
        if not _is_current(signed_time):
            raise TurnedAwayError(401, "signature", "this machine's clock is out. Set it by NTP")
        return name

    def _adapter_file(self, organisation: str, file_name: str) -> Response:
        """Send a file of the adapter, which can reveal earlier rows, to a member alone."""
        if not self.register.is_member(organisation) or file_name not in self._adapter_files:
            raise RefusedError("there is no adapter here for this organisation")
        return Response(self._adapter_files[file_name], media_type="application/octet-stream")

    def _handle(self, path: str, name: str, proof: str, body: bytes) -> Standing:
        """Record an application or a signature, and return the state of enrolment."""
        register = self.register
        if path == messages.APPLICATION:
            register.apply(proof, Application.model_validate_json(body))
            self._log("applied", f"{name} has applied.", organisation=name)
        elif path == messages.SIGNATURE:
            register.sign(name, Signature.model_validate_json(body))
            self._log("signed", f"{name} has signed the roster.", organisation=name)

        entries = register.entries()
        if entries:
            self._propose_applicants()
        addresses = {
            entry.name: entry.application.address
            for entry in entries
            if entry.application and entry.application.address
        }
        roster = register.roster
        return Standing(
            terms=self._terms(is_founded=bool(roster and roster.versions)),
            roster=roster,
            applicants=[card.name for card in register.applicants(roster)],
            awaited=register.awaited(),
            second_server=register.invited_second_server(),
            addresses=addresses,
            version_in_run=self.version_in_run(),
        )

    def _propose_applicants(self) -> None:
        for card in self.register.propose(self._min_founders):
            message = (
                f"{card.name}, with fingerprint {card.fingerprint}, awaits the members' signatures."
            )
            self._log("proposed", message, organisation=card.name, fingerprint=card.fingerprint)

    def _terms(self, *, is_founded: bool) -> Terms:
        """Return the job as applicants see it, without the host's paths and ports."""
        model = self._job.model
        hidden = ("server.", "model.name", "model.revision")
        keys = {
            key: value
            for key, value in explicit_settings(self._job).items()
            if not key.startswith(hidden)
        }
        if model.adapter:
            keys["model.adapter"] = Path(model.adapter).name
        return Terms(
            model=model.public_name,
            revision=self._revision,
            keys=keys,
            plan=self._founders_plan if self._is_gossip and is_founded else {},
            adapter=self._adapter_hashes,
        )

    @cached_property
    def _founders_plan(self) -> dict[str, Any]:
        """The plan for the founders' rows. A newcomer gets the same one, as all peers must."""
        roster = self.register.roster
        assert roster is not None, "the federation is founded"
        summaries = self.register.summaries(roster.versions[0])
        return plan_job(self._job, summaries) if summaries else {}


def _read_start_adapter(job: Job) -> dict[str, bytes]:
    """Return the files of ``model.adapter``, if there is one, without the host's paths."""
    if not job.model.adapter:
        return {}
    from fedrobust.training.lora import read_checked_start_adapter  # transformers is slow to import

    adapter = read_checked_start_adapter(job.model.adapter, job.model.name, job.model.revision)
    weights_path = Path(job.model.adapter) / WEIGHTS
    if not weights_path.is_file():
        raise InputError(f"{job.model.adapter} has no {WEIGHTS} to give to peers. Save it as that.")
    config = {**adapter.config, "base_model_name_or_path": job.model.public_name}
    return {CONFIG: json.dumps(config).encode(), WEIGHTS: weights_path.read_bytes()}


def _is_current(unix_time: str) -> bool:
    """Whether a time that a caller has signed, in whole seconds, is close to this machine's."""
    digits = unix_time[:_MAX_TIME_DIGITS]
    return digits.isdecimal() and abs(time.time() - int(digits)) <= _MAX_CLOCK_SKEW_SECONDS


async def _answer_not_begun(scope: Scope, receive: Receive, send: Send) -> None:
    await PlainTextResponse("the run has not begun", 503)(scope, receive, send)
