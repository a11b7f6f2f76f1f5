"""The Flower app's member: ``train`` answers each round's message, and ``finish`` the last one.

A stock SuperNode starts a new process for every message. So each answer reads the member's files
and loads its model again, and all that must last is in the run's folder, beside the member's file.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict

from fedrobust.agents.settings import with_absolute_sources
from fedrobust.data.samples import Sample, fingerprint
from fedrobust.errors import FedrobustError, InputError
from fedrobust.flower.internals import APP_FAILED
from fedrobust.flower.records import reply_tensors
from fedrobust.identity.documents import read_roster
from fedrobust.identity.keyring import read_node_key
from fedrobust.identity.signing import digest, unframe
from fedrobust.lora.state_dicts import decode, encode
from fedrobust.member.checkpoints import CHECKPOINTS, Checkpoints
from fedrobust.member.tasks import Task
from fedrobust.progress import silent
from fedrobust.runtimes.flower_app import PLAN, ROUND, run_name
from fedrobust.runtimes.node.activity import Activity, tracking
from fedrobust.runtimes.node.personal import is_personal_due
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.settings import (
    KEYS,
    MEMBER_FILE,
    PATHS,
    ROSTER,
    NodeFile,
    find_settings_file,
)
from fedrobust.runtimes.node.store import MemberStore
from fedrobust.runtimes.protocol import DeclinedError, Plan, Report, open_reply
from fedrobust.runtimes.sockets import Address
from fedrobust.settings import load

if TYPE_CHECKING:
    from fedrobust.runtimes.node.worker import Worker
    from fedrobust.training.learner import Learner

_LOG = logging.getLogger("flwr")

_SET_UP_EVENTS = ("data", "workload")
"""What a node tells its operator as it starts. That is logged only for a run's first message."""

_Handler = Callable[[Message, Context], Message]


def _keeping_errors_private(handle: _Handler) -> _Handler:
    """Log an error at the node. Flower would send the server its text, which could hold a row."""

    @wraps(handle)
    def guarded(message: Message, context: Context) -> Message:
        try:
            return handle(message, context)
        except Exception as error:  # noqa: BLE001
            _LOG.error("%s", error, exc_info=not isinstance(error, FedrobustError))
            problem = error.problem if isinstance(error, DeclinedError) else "other"
            return Message(Error(APP_FAILED, problem), reply_to=message)

    return guarded


@_keeping_errors_private
def train(message: Message, context: Context) -> Message:
    """Score the round's adapter on held-out rows, train it, and reply with the result."""
    plan, task = _read_task(message, context)
    with _open_node(context) as node:
        report, signed_update = open_reply(node.worker.perform("train", plan, task))

    member = node.worker.member
    content = RecordDict({"metrics": _metrics(report)})
    if not signed_update:  # its policy does not let it train
        content["metrics"] = MetricRecord({"num-examples": 0})
        return Message(content, reply_to=message)
    _, update = unframe(signed_update, [member.key.public])
    content["arrays"] = ArrayRecord(decode(update))
    if node.settings.shares_figures and member.training.samples:  # for FedAvg, which needs it
        content.metric_records["metrics"]["num-examples"] = len(member.training.samples)
    return Message(content, reply_to=message)


@_keeping_errors_private
def finish(message: Message, context: Context) -> Message:
    """Score the final adapter and write it to ``adapter/``. Then distil it into ``personal/``."""
    plan, task = _read_task(message, context)
    with _open_node(context) as node:
        report, _ = open_reply(node.worker.perform("evaluate", plan, task))
        node.worker.perform("done", plan, task)
        if is_personal_due(node.settings, node.rows, node.store.state, node.store.folder):
            node.worker.write_personal(plan, task.start, node.store.folder)
    return Message(RecordDict({"metrics": _metrics(report)}), reply_to=message)


def key_path(context: Context) -> str:
    """The node's key file, for ``SigningMod``."""
    return _load_settings(_find_file(context)).key


class _MemberFile(NodeFile):
    """A member's file. It may be the one that ``fedrobust join`` reads."""

    coordinator: Address | None = None
    """Not used, since the SuperNode connects."""


class _RowsScreenedOnce(MemberRows):
    """Rows whose screening is stored, since it can take longer than a round's training."""

    checkpoints: Checkpoints

    def screen(
        self,
        name: str,
        learner: "Learner",
        confirmed: Sequence[tuple[str, str]],
        *,
        shares_signatures: bool,
    ) -> list[Sample]:
        def indices_kept() -> list[int]:
            kept = MemberRows.screen(self, name, learner, confirmed, shares_signatures=False)
            kept_ids = {id(row) for row in kept}
            return [index for index, row in enumerate(self.train) if id(row) in kept_ids]

        inputs = [fingerprint(self.train), learner.revision, self.allowed, confirmed]
        indices = self.checkpoints.value("screened", inputs, list[int], indices_kept)
        return [self.train[index] for index in indices]


@dataclass(frozen=True)
class _Node:
    """A member that has been set up for one message."""

    settings: NodeFile
    rows: MemberRows
    store: MemberStore
    worker: "Worker"


@contextmanager
def _open_node(context: Context) -> Iterator[_Node]:
    """Read the member's files, and lock its folder for this run."""
    from fedrobust.runtimes.node.worker import Worker  # a roll call need not import transformers

    file = _find_file(context)
    settings = _load_settings(file)
    key = read_node_key(Path(settings.key))
    run = run_name(context.run_id)
    folder = file.parent / run
    is_first_message = not folder.exists()

    def log(event: str, message: str, **fields: object) -> None:
        if is_first_message or event not in _SET_UP_EVENTS:
            _LOG.info("%s: %s", key.name, message)

    activity = Activity(folder, log, silent)
    rows = _RowsScreenedOnce.for_run(settings, folder, activity.log)
    rows.checkpoints = Checkpoints(folder / CHECKPOINTS)
    with (
        closing(MemberStore(folder)) as store,
        closing(activity),
        tracking(settings, folder) as activity.tracker,
    ):
        worker = Worker(settings, key, rows, store, activity.log)
        if store.state.run is None:
            store.update(run=run)
            message = f"This run's folder is {folder}."
            activity.log("ready", message, organisation=key.name, model=settings.model.name)
        yield _Node(settings, rows, store, worker)


def _find_file(context: Context) -> Path:
    """The member's file that the SuperNode names, or that a simulated node is dealt."""
    if "member" in context.node_config:
        return find_settings_file(Path(str(context.node_config["member"])).expanduser())
    members = context.run_config.get("members")
    if not (members and "partition-id" in context.node_config):
        raise InputError(
            "This node names no member. Start its SuperNode with --node-config "
            "'member=\"/path/to/folder\"'. In a simulation, set `members` in --run-config."
        )
    files = sorted(Path(str(members)).glob(f"*/{MEMBER_FILE}"))
    index = int(context.node_config["partition-id"])
    if index >= len(files):
        raise InputError(
            f"{members} has {len(files)} folders with a {MEMBER_FILE}. Check its full path, and "
            "set num-supernodes to that number."
        )
    return files[index]


def _load_settings(file: Path) -> NodeFile:
    default_paths = {"key": f"{KEYS}/node-1.key", "roster": ROSTER}
    settings = load(_MemberFile, file, {}, PATHS, default_paths, with_absolute_sources)
    roster_path = Path(settings.roster)
    if roster_path.exists() and read_roster(roster_path).latest.second_server:
        raise InputError(
            "This member's federation hides its updates, and the Flower app would send them in "
            "the clear. Use `fedrobust join`."
        )
    return settings


def _read_task(message: Message, context: Context) -> tuple[Plan, Task]:
    config = message.content.config_records["config"]
    # The run's name is also its entry in the privacy account, so it must be the folder's own.
    fixed = {"run": run_name(context.run_id), "transport": "float32"}
    plan = Plan.model_validate_json(str(config[PLAN])).model_copy(update=fixed)
    number = int(str(config[ROUND]))
    model = encode(reply_tensors(message.content))
    stage = max(1, min(number, plan.rounds))
    task = Task(plan.run, number, digest(model), model, plan.flat, number, stage, plan.transport)
    return plan, replace(task, takes_notes=False)


def _metrics(report: Report) -> MetricRecord:
    """The member's scores for the adapter that it was sent, if it shares them."""
    return MetricRecord(report.figures.model_dump(exclude_none=True) if report.figures else {})
