"""A coordinator's run from start to finish. ``serve`` shows its stages in order."""

import ssl
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from secrets import token_hex

from fedrobust import files
from fedrobust.aggregation import chain
from fedrobust.data.reader import read_samples
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError, RefusedError
from fedrobust.hiding.space import can_hide, require_hideable
from fedrobust.identity import documents
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import read_organisation_key
from fedrobust.identity.roster import Roster
from fedrobust.ledger.history import History
from fedrobust.ledger.store import DATABASE
from fedrobust.ledger.summary_warnings import NO_DEFENCE
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.tasks import Task
from fedrobust.progress import Log
from fedrobust.runtimes import sockets, status
from fedrobust.runtimes.enrolment.register import Register
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.ledgers import complete_job, open_ledger
from fedrobust.runtimes.prometheus import MetricsServer
from fedrobust.runtimes.server.desk import Desk
from fedrobust.runtimes.server.dispatcher import TaskDispatcher
from fedrobust.runtimes.server.gateway import Gateway
from fedrobust.runtimes.server.https import HttpsServer
from fedrobust.runtimes.server.loop import ServerLoop
from fedrobust.runtimes.server.metrics import coordinator_metrics
from fedrobust.runtimes.server.run import Run
from fedrobust.runtimes.status import FileWatch
from fedrobust.tracking.tracker import Tracker
from fedrobust.training.revisions import revision_of
from fedrobust.training.settings import ModelSettings

_ROSTER_IN_FORCE = "roster-in-force.json"
_MAX_FOUNDERS = 1000


def serve(job: Job, folder: Path, log: Log, earlier: History | None = None) -> None:
    """Coordinate a run in ``folder``, or resume it at the stage that it had reached.

    This returns when the run has finished, and the nodes that are there have the final model.
    Members then do their work at home, and the command writes the report from the ledger.
    ``earlier`` is the ledger of the run that this one follows, whose plan it keeps.
    """
    settings = job.server
    with ExitStack() as stack:
        # Read the certificate, and take the folder and the port.
        tls, certificate_watch = _load_certificate(job, log)
        stack.callback(files.lock_folder(folder).release)
        tracker = stack.enter_context(closing(Tracker(job.tracking, folder)))
        stack.callback((folder / status.STATUS_FILE).unlink, missing_ok=True)
        listener = stack.enter_context(sockets.listen(settings.listen, "server.listen"))

        # Plan the run. A new federation that invites its members must first enrol them.
        if settings.address is not None and not (folder / DATABASE).exists():
            revision = revision_of(job.model.name, job.model.revision)
            _require_rule_suits_hiding(job, _min_founders(job))  # before anybody joins in vain
            desk = Desk(job, revision, _min_founders(job), log)
            stack.enter_context(closing(HttpsServer(desk, listener, tls)))
            _wait_for_founders(job, desk, folder, certificate_watch, log)
            run = open_run(job, folder, log, earlier)
        else:
            run = open_run(job, folder, log, earlier)
            revision = run.history.start.identity["model.revision"]
            desk = Desk(job, revision, min_founders=0, log=log)
            stack.enter_context(closing(HttpsServer(desk, listener, tls)))

        # Let the roster's nodes connect.
        dispatcher = TaskDispatcher(run, log)
        roster_watch = _load_roster(Path(settings.roster), dispatcher, log)
        tracker.follow(run.history)
        if settings.metrics:
            own_metrics = partial(coordinator_metrics, dispatcher)
            metrics = MetricsServer(settings.metrics, "server.metrics", tracker, own_metrics)
            stack.callback(metrics.close)
        desk.gateway = Gateway(dispatcher)
        desk.second_link = run.second_link
        desk.version_in_run = lambda: run.roster.latest.number
        loop = ServerLoop(dispatcher, [roster_watch, certificate_watch], settings.listen, log)
        stack.callback(loop.close)

        # Collect what members' screening has found, if the job asks for that.
        loop.run_while(lambda: run.phase == "screen")

        # The rounds: members train, their updates are merged, and some merges are reviewed.
        loop.run_while(lambda: run.phase in ("train", "review"))

        # Members score the final adapter. The run then closes its ledger, and writes the adapter.
        loop.run_while(lambda: run.phase == "evaluate")

        # Hand the final adapter to the nodes that are there.
        loop.run_while(lambda: not _is_over(dispatcher))
        dispatcher.objects.clear()


def open_run(job: Job, folder: Path, log: Log, earlier: History | None = None) -> Run:
    """Check the job against the roster and the key, and begin or resume the run in ``folder``."""
    roster = read_roster(Path(job.server.roster))
    key = read_organisation_key(Path(job.server.key))
    coordinator = roster.latest.coordinator
    if job.schedule.mode == "gossip" or not coordinator:
        raise InputError(
            "The schedule is gossip, or the roster names no coordinator, so there is nothing to "
            "serve. Each member runs `fedrobust peer`."
        )
    if key.signer.public != coordinator.key:
        raise InputError(
            f"{job.server.roster} names {coordinator.name} as its coordinator, and "
            f"{job.server.key} is not their key. Check server.key and server.roster."
        )

    _require_hiding_as_agreed(job, roster)
    if earlier and earlier.roster and not (folder / DATABASE).exists():
        _require_same_federation(job, roster, earlier.roster)

    job, planned = complete_job(job, folder, log, Register(job).summaries(roster.latest), earlier)
    rule = chain.rule(job.defence.rule, f=job.defence.f)
    trusted_rows: list[Sample] = []
    if rule.needs_reference:
        if not job.server.root:
            raise InputError(
                f"{rule} needs data that the coordinator trusts. Name a file in server.root."
            )
        trusted_rows = list(read_samples(job.server.root, preferences=True))
    member_count = len(roster.latest.organisations)
    if not (folder / DATABASE).exists():  # a roster that has shrunk since must not block a resume
        job.schedule.require(rule, member_count)
        _require_rule_suits_hiding(job, member_count)

    history = open_ledger(job, folder, roster, key.signer, run=token_hex(16), planned=planned)
    if not rule.tolerated(member_count):
        log("warning", NO_DEFENCE)
    train_reference = None
    if trusted_rows and not history.finish:
        train_reference = _reference_trainer(job, history, trusted_rows)
    return Run(job, rule, history, key.signer, log, time.monotonic(), train_reference)


def _require_hiding_as_agreed(job: Job, roster: Roster) -> None:
    """Members hide their updates if, and only if, their roster has a second server."""
    if job.privacy.hide_updates and not roster.latest.second_server:
        raise InputError(
            f"privacy.hide_updates needs a second server, and {job.server.roster} has none. Found "
            "a new federation with one, or leave the key out."
        )
    if roster.latest.second_server and not job.privacy.hide_updates:
        raise InputError(
            f"{job.server.roster} has a second server, so members hide their updates. Set "
            "privacy.hide_updates = true."
        )


def _require_same_federation(job: Job, roster: Roster, earlier: Roster) -> None:
    """Refuse a roster that is older than the last run's, as it could let a removed member in."""
    try:
        roster.versions_after(earlier)
    except RefusedError as refusal:
        raise InputError(
            f"{job.server.roster} does not follow the last run's roster: {refusal}. Get the latest."
        ) from None


def _load_certificate(job: Job, log: Log) -> tuple[ssl.SSLContext, FileWatch]:
    """Return the server's TLS context, and a watch that loads a renewed certificate into it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate = Path(job.server.certificate)
    private_key = Path(job.server.private_key)

    def load() -> None:
        sockets.load_certificate(context, certificate, private_key, log)

    watch = FileWatch([certificate, private_key], load, log)
    load()
    return context, watch


def _load_roster(path: Path, dispatcher: TaskDispatcher, log: Log) -> FileWatch:
    """Bring the run up to the roster in ``path``. Return a watch that does so after each change."""
    run = dispatcher.run

    def load() -> None:
        try:
            run.enrol(read_roster(path))
        except RefusedError as refusal:
            in_force = run.history.store.folder / _ROSTER_IN_FORCE
            documents.write(in_force, run.roster)
            raise InputError(
                f"{path} cannot be used: {refusal}. No change in it has any effect. The "
                f"roster in force is {in_force}: copy it there, and propose again on it."
            ) from None
        dispatcher.update_nodes()

    watch = FileWatch([path], load, log)
    load()
    return watch


def _min_founders(job: Job) -> int:
    """Return the fewest organisations that the job's rule can work with, or 0 if none can."""
    rule = chain.rule(job.defence.rule, f=job.defence.f)
    for count in range(2, _MAX_FOUNDERS):
        f = rule.tolerated(count)
        if rule.serves(count, f) and (can_hide(count, f) or not job.privacy.hide_updates):
            return count
    return 0


def _require_rule_suits_hiding(job: Job, member_count: int) -> None:
    if job.privacy.hide_updates:
        rule = chain.rule(job.defence.rule, f=job.defence.f)
        require_hideable(job.defence.for_roster(rule, member_count).rule, member_count)


def _wait_for_founders(
    job: Job, desk: Desk, folder: Path, certificate_watch: FileWatch, log: Log
) -> None:
    """Wait until the first roster is in force.

    In gossip this never returns, since the host has nothing to do but keep the desk open.
    """
    log("enrolling", f"Taking applications on {job.server.listen}.")
    invited_count = sum(not entry.second_server for entry in desk.register.entries())
    if invited_count < _min_founders(job):
        log("waiting", f"The run needs {_min_founders(job)} members or more. Invite them.")
    if job.privacy.hide_updates and not desk.register.invited_second_server():
        log("waiting", "It needs a second server too: `fedrobust invite NAME --second-server`.")
    while job.schedule.mode == "gossip" or not desk.register.is_founded():
        standings = desk.register.standings()
        status.write_status(folder, {"phase": "enrolling", "organisations": standings})
        time.sleep(status.STATUS_INTERVAL_SECONDS)
        certificate_watch.poll()


def _is_over(dispatcher: TaskDispatcher) -> bool:
    now = time.monotonic()
    return dispatcher.run.is_over(now, dispatcher.expected(now))


def _reference_trainer(job: Job, history: History, rows: list[Sample]) -> Callable[[Task], Tensors]:
    """Return a function that trains a task's adapter on the coordinator's trusted rows.

    This is the coordinator's only use for the base model's weights.
    """
    from fedrobust.training.learner import Learner  # transformers takes seconds to import
    from fedrobust.training.local import LocalTraining

    model_keys = job.model.model_dump()
    if not Path(job.model.name).is_dir():
        model_keys["revision"] = history.start.identity["model.revision"]
    learner = Learner(ModelSettings(**model_keys), job.lora)
    frozen = learner.frozen(job.seed)
    settings = job.train.with_fixed_steps()
    training = LocalTraining(learner, rows, settings, job.rounds, job.seed, frozen)
    return lambda task: training(task.start, task.round, stage=task.stage)
