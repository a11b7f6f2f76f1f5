"""The protocol between the coordinator and a node, format 1.

A task is the coordinator's signature, a space, one line of JSON, and the model's safetensors.
A reply is one line of JSON, and then the signed update, if there is one. In a review, a request
takes the model's place and a verdict the update's. In screening, signatures take the update's.

A large task's model, or a whole large reply, is replaced by a ``Reference`` to it. The node gets or
puts that content under ``OBJECTS``, from any offset. It may also read its ``WEIGHTS``.
"""

from typing import Literal

from pydantic import Field, TypeAdapter, ValidationError

from fedrobust.aggregation.chain import Chain
from fedrobust.errors import InputError, RefusedError
from fedrobust.identity.signing import Signer, digest, is_signed
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import TransportName
from fedrobust.member.tasks import Task
from fedrobust.review.roles import Role
from fedrobust.runtimes.job import Job
from fedrobust.settings import Settings
from fedrobust.training.settings import LoraSettings, TrainSettings

MAX_LINE = 1 << 16
_OMITTED_DEFAULTS = (("objective", "auto"), ("beta1", 0.9))

OBJECTS, WEIGHTS = "/v1/objects/", "/v1/weights"
OFFSET = "upload-offset"
"""The header that says where a part of an upload begins, and in an answer, how much has come."""

Kind = Literal["screen", "train", "review", "evaluate", "done"]
Problem = Literal["policy", "model", "memory", "ledger", "other"]
"""All that a node ever says about a failure. An exception's text could hold a row."""


class DeclinedError(InputError):
    """The node stops. The coordinator is told ``problem``, and never the message."""

    def __init__(self, problem: Problem, message: str) -> None:
        super().__init__(message)
        self.problem = problem


class Plan(Settings):
    """What stays the same in all of an organisation's tasks, once training has begun."""

    run: str = Field(max_length=64)
    roster: str
    model: str
    revision: str
    max_length: int = Field(ge=16)
    from_adapter: bool
    seed: int = Field(ge=0)
    rounds: int = Field(ge=1)
    lora: LoraSettings
    train: TrainSettings
    screen: bool
    flat: bool
    transport: TransportName
    signatures: list[tuple[str, str]] = Field(default_factory=list, exclude_if=lambda own: not own)
    """The triggers and payloads that screening has confirmed for this organisation."""


class TaskHeader(Settings):
    """The part of a task that the coordinator signs."""

    format: Literal[1] = 1
    kind: Kind
    organisation: str
    plan: Plan
    roster_version: int
    records: int
    head: str
    """The ledger's head after that many records."""
    round: int = Field(ge=1)
    turn: int = Field(ge=1, lt=1 << 31)
    stage: int = Field(ge=1)
    base: str = Field(max_length=64)
    model: str
    """The hash of the bytes that follow."""

    def task(self, model: bytes) -> Task:
        plan, stage = self.plan, min(self.stage, self.plan.rounds)
        return Task(
            plan.run, self.round, self.base, model, plan.flat, self.turn, stage, plan.transport
        )


class EvalMetrics(Settings):
    """What a node measured on its held-out rows."""

    loss: float | None = Field(ge=0)
    accuracy: float = Field(ge=0, le=1)
    preference_accuracy: float | None = Field(None, ge=0, le=1)


class Report(Settings):
    """What a node says beside its update."""

    format: Literal[1] = 1
    figures: EvalMetrics | None = None
    problem: Problem | None = None
    roles: list[Role] | None = Field(None, max_length=3)
    """What the node offers, if not everything."""
    private: bool = False
    """Whether it forbids other members to see its updates."""


class Weighing(Settings):
    """What one merge gave one organisation."""

    merge: int = Field(ge=1)
    weight: float
    even: float
    """The weight that each would have had in a mean."""
    reason: str = Field("", max_length=1000)


WEIGHINGS = TypeAdapter(list[Weighing])


def plan_of(job: Job, history: History, rule: Chain) -> Plan:
    assert history.start.roster is not None, "a deployment has a roster"
    return Plan(
        run=history.start.run,
        roster=history.start.roster.id,
        model=job.model.public_name,
        revision=history.start.identity["model.revision"],
        max_length=job.model.max_length,
        from_adapter=job.model.adapter is not None,
        seed=job.seed,
        rounds=job.rounds,
        lora=job.lora,
        train=job.train,
        screen=job.defence.screen,
        flat=rule.flat,
        transport=job.schedule.transport,
    )


def signed_line(header: TaskHeader, key: Signer) -> bytes:
    omitted = {key for key, value in header.plan.train if (key, value) in _OMITTED_DEFAULTS}
    text = header.model_dump_json(exclude={"plan": {"train": omitted}})
    return f"{key.sign('task', text)} {text}\n".encode()


def header_in(line: bytes, coordinator: str) -> TaskHeader:
    signature, _, text = line.decode(errors="replace").strip().partition(" ")
    if not is_signed(coordinator, "task", text, signature):
        raise RefusedError("it is not signed by the coordinator that the roster names")
    try:
        return TaskHeader.model_validate_json(text)
    except ValidationError:
        raise RefusedError("it is not a task of format 1, so upgrade fedrobust") from None


def open_task(frame: bytes, coordinator: str) -> tuple[TaskHeader, bytes, bytes]:
    """The header, its signed line, and the model."""
    line, model = split(frame)
    if (header := header_in(line, coordinator)).model != digest(model):
        raise RefusedError("its model is not the one that was signed")
    return header, line, model


def reply(report: Report, update: bytes = b"") -> bytes:
    return f"{report.model_dump_json()}\n".encode() + update


def open_reply(frame: bytes) -> tuple[Report, bytes]:
    """A report that cannot be read allows nobody to see the update, which is judged by itself."""
    line, update = split(frame)
    try:
        return Report.model_validate_json(line), update
    except ValidationError:
        return Report(private=True), update


def split(frame: bytes) -> tuple[bytes, bytes]:
    """The first line, and the rest."""
    end = frame.find(b"\n", 0, MAX_LINE) + 1
    return frame[:end], frame[end:]
