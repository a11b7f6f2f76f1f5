"""``serve``: check everything, start the SuperLink and the gateway, and keep the run going."""

import ssl
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from secrets import token_hex

import httpx

from fedrobust import files
from fedrobust.aggregation import chain
from fedrobust.data.reader import read_samples
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, RefusedError, first_line
from fedrobust.flower.superlink import SuperLink
from fedrobust.identity import documents
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import read_organisation_key
from fedrobust.ledger.history import History
from fedrobust.ledger.outcomes import NO_DEFENCE
from fedrobust.ledger.store import DATABASE
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.tasks import Task
from fedrobust.progress import Log
from fedrobust.runtimes import sockets, status
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.ledgers import open_ledger, with_plan
from fedrobust.runtimes.server.desk import Desk
from fedrobust.runtimes.server.dispatcher import TaskDispatcher
from fedrobust.runtimes.server.gateway import Gateway
from fedrobust.runtimes.server.https import HttpsServer
from fedrobust.runtimes.server.run import Run
from fedrobust.runtimes.status import Watch
from fedrobust.training.revisions import revision_of
from fedrobust.training.settings import ModelSettings

_TICK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 5
_IN_FORCE = "roster-in-force.json"
_MOST_FOUNDERS = 1000


def serve(job: Job, folder: Path, log: Log) -> None:
    """Returns when the run has finished, and the nodes that are there have the final model.

    Until a roster is in force, and always for gossip, it serves only the enrolment desk.
    """
    settings, context = job.server, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls = [Path(settings.certificate), Path(settings.private_key)]
    load = partial(sockets.load_certificate, context, tls[0], tls[1], log)
    renewal = Watch(tls, load, log)
    inviting, gossip = settings.address is not None, job.schedule.mode == "gossip"
    load()
    with ExitStack() as stack:
        stack.callback(files.lock_folder(folder).release)
        stack.callback((folder / status.FILE).unlink, missing_ok=True)
        listener = stack.enter_context(sockets.listen(settings.listen, "server.listen"))
        run = None if inviting and not (folder / DATABASE).exists() else open_run(job, folder, log)
        desk = _open_desk(job, run, log)
        stack.enter_context(closing(HttpsServer(desk, listener, context)))
        if run is None:
            log("enrolling", f"Taking applications on {settings.listen}.")
            while gossip or not _is_founded(desk):
                standings = desk.register.standings()
                status.write_status(folder, {"phase": "enrolling", "organisations": standings})
                time.sleep(status.EVERY_SECONDS)
                renewal.poll()
        dispatcher = TaskDispatcher(run or open_run(job, folder, log), log)
        _coordinate(job, dispatcher, desk, renewal, log)


def _open_desk(job: Job, run: Run | None, log: Log) -> Desk:
    if run:
        return Desk(job, run.history.start.identity["model.revision"], 0, log)
    rule = chain.rule(job.defence.rule, f=job.defence.f)
    sizes = (n for n in range(2, _MOST_FOUNDERS) if rule.serves(n, rule.tolerated(n)))
    return Desk(job, revision_of(job.model.name, job.model.revision), next(sizes, 0), log)


def _is_founded(desk: Desk) -> bool:
    return bool((roster := desk.register.roster) and roster.versions)


def _coordinate(job: Job, dispatcher: TaskDispatcher, desk: Desk, renewal: Watch, log: Log) -> None:
    settings, folder = job.server, dispatcher.run.history.store.folder
    roster_path = Path(settings.roster)

    def load_roster() -> None:
        try:
            dispatcher.run.enrol(read_roster(roster_path))
        except RefusedError as refusal:
            documents.write(folder / _IN_FORCE, dispatcher.run.roster)
            raise InputError(
                f"{roster_path} cannot be used: {refusal}. No change in it has any effect. The "
                f"roster in force is {folder / _IN_FORCE}: copy it there, and propose again on it."
            ) from None
        dispatcher.read_roster()

    with ExitStack() as stack:
        watches = [Watch([roster_path], load_roster, log), renewal]
        load_roster()
        if settings.metrics:
            from fedrobust.runtimes.server.metrics import Metrics

            stack.enter_context(closing(Metrics(dispatcher, settings.metrics)))
        desk.gateway = Gateway(dispatcher)
        while True:
            try:
                with closing(SuperLink(folder / "superlink")) as link:
                    link.open_run()
                    with dispatcher.lock:
                        dispatcher.connect(link)
                    log("serving", f"Serving on {settings.listen}.", superlink=link.process.pid)
                    _drive(dispatcher, link, watches)
                    dispatcher.objects.clear()
                    return
            except httpx.HTTPError as error:
                log("restart", f"The SuperLink failed ({first_line(error)}). Starting another.")
                time.sleep(1)


def open_run(job: Job, folder: Path, log: Log) -> Run:
    roster, key = read_roster(Path(job.server.roster)), read_organisation_key(Path(job.server.key))
    if job.schedule.mode == "gossip" or not roster.latest.coordinator:
        raise InputError(
            "The schedule is gossip, or the roster names no coordinator, so there is nothing to "
            "serve. Each member runs `fedrobust peer`."
        )
    if key.signer.public != roster.latest.coordinator.key:
        raise InputError(
            f"{job.server.roster} names {roster.latest.coordinator.name} as its coordinator, and "
            f"{job.server.key} is not their key. Check server.key and server.roster."
        )
    job, planned = with_plan(job, folder, log)
    rule = chain.rule(job.defence.rule, f=job.defence.f)
    if rule.needs_reference and not job.server.root:
        raise InputError(
            f"{rule} needs data that the coordinator trusts. Name a file in server.root."
        )
    root = job.server.root if rule.needs_reference else None
    rows = list(read_samples(root, preferences=True)) if root else []
    if not (folder / DATABASE).exists():  # a roster that has shrunk since must not block a resume
        job.schedule.require(rule, len(roster.latest.organisations))
    history = open_ledger(job, folder, roster, key.signer, run=token_hex(16), planned=planned)
    if not rule.tolerated(len(roster.latest.organisations)):
        log("warning", NO_DEFENCE)
    reference = _reference(job, history, rows) if rows and not history.finish else None
    return Run(job, rule, history, key.signer, log, time.monotonic(), reference)


def _reference(job: Job, history: History, rows: list[Sample]) -> Callable[[Task], Tensors]:
    """Training on the coordinator's own rows, which is its only use for the model's weights."""
    from fedrobust.training.learner import Learner  # transformers takes seconds to import
    from fedrobust.training.local import LocalTraining

    pinned = (
        {}
        if Path(job.model.name).is_dir()
        else {"revision": history.start.identity["model.revision"]}
    )
    learner = Learner(ModelSettings(**job.model.model_dump() | pinned), job.lora)
    root = LocalTraining(learner, rows, job.train, job.rounds, job.seed, learner.frozen(job.seed))
    return lambda task: root(task.start, task.round, stage=task.stage)


def _drive(dispatcher: TaskDispatcher, link: SuperLink, watches: list[Watch]) -> None:
    run, written = dispatcher.run, 0.0
    beating = threading.Thread(target=_beat, args=[link, dispatcher], daemon=True)
    beating.start()
    try:
        while not run.is_over(time.monotonic(), dispatcher.expected(time.monotonic())):
            dispatcher.changed.wait(_TICK_SECONDS)
            dispatcher.changed.clear()
            if dispatcher.failure:
                raise dispatcher.failure
            if link.process.poll() is not None or not beating.is_alive():
                raise httpx.HTTPError("it has ended")
            with dispatcher.lock:
                for watch in watches:
                    watch.poll()
                run.advance(now := time.monotonic(), dispatcher.expected(now))
                dispatcher.dispatch(now := time.monotonic())
                if now - written > status.EVERY_SECONDS:
                    status.write_status(run.history.store.folder, dispatcher.snapshot(now))
                    written = now
    finally:
        with dispatcher.lock:
            dispatcher.connect(None)


def _beat(link: SuperLink, dispatcher: TaskDispatcher) -> None:
    """On its own thread, since the SuperLink ends a run that is quiet for a long merge."""
    with suppress(httpx.HTTPError):
        while True:
            link.heartbeat()
            time.sleep(_HEARTBEAT_SECONDS)
    dispatcher.changed.set()
