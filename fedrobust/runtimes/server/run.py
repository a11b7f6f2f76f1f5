"""``Run``: a deployed run's phases, the tasks of each, and what must survive a crash."""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import median

from fedrobust import files
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import RefusedError
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.outputs import adapter_hashes, write_outputs
from fedrobust.identity.roster import Roster
from fedrobust.identity.signing import Signer, digest, unframe
from fedrobust.ledger import retention
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Enrolment, Finish, Metrics
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.tasks import Task
from fedrobust.progress import Log
from fedrobust.review.roles import ROLES, Capabilities
from fedrobust.runtimes import protocol
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.ledgers import merge_secret
from fedrobust.runtimes.protocol import EvalMetrics, Kind, TaskHeader, Weighing
from fedrobust.screening import signatures

_MOST_CHARACTERS = 6000
"""Of the signatures for one member, which must fit in a task's header."""
_MOST_WEIGHINGS = 500


class SignatureExchange:
    """Each member's signatures are a file in ``signatures/``, which appears once they are in."""

    def __init__(self, run: Path, *, wanted: bool) -> None:
        self._folder, self._partial = run / "signatures", run / "signatures.partial"
        self.is_open = wanted and not self._folder.exists()
        stored = (self._partial if self.is_open else self._folder).glob("*.json")
        self.claims = {path.stem: signatures.read(path) for path in stored}
        self.confirmed = lru_cache(None)(self._confirmed)

    def receive(self, name: str, data: bytes) -> str | None:
        """Returns why they were refused, if they were. That member then has none."""
        try:
            self.claims[name], reason = signatures.decode(data), None
        except RefusedError as refusal:
            self.claims[name], reason = {}, str(refusal)
        files.write_bytes(self._partial / f"{name}.json", signatures.encode(self.claims[name]))
        return reason

    def close(self) -> None:
        self._partial.replace(self._folder)
        self.is_open = False
        self.confirmed.cache_clear()

    def _confirmed(self, name: str, f: int) -> list[tuple[str, str]]:
        found = [] if self.is_open else signatures.confirmed_for(name, self.claims, f)
        while sum(len(trigger + payload) + 8 for trigger, payload in found) > _MOST_CHARACTERS:
            found.pop()
        return found


class Run:
    """It reads no clock and opens no socket. ``now`` is any steady count of seconds.

    ``reference`` trains on the coordinator's own rows, for a rule that needs that.
    """

    def __init__(
        self,
        job: Job,
        rule: Chain,
        history: History,
        key: Signer,
        log: Log,
        now: float,
        reference: Callable[[Task], Tensors] | None = None,
    ) -> None:
        assert history.roster is not None, "a deployment has a roster"
        self._job, self._key, self._log, self.history = job, key, log, history
        self.roster: Roster = history.roster
        secret, keys = merge_secret(key, history.start.run), self.roster.latest.keys()
        self._reference = reference
        self.coordinator = Coordinator(
            history, job.schedule, rule, keys, secret, defence=job.defence
        )
        # Until a member has said otherwise since this start, its updates are shown to nobody.
        for name in keys:
            self.coordinator.take_capabilities(name, Capabilities(shares=False))
        self._signatures = SignatureExchange(history.store.folder, wanted=job.defence.signatures)
        self._asked: dict[str, float] = {}
        self._figures: dict[str, EvalMetrics | None] = {}
        self._now, self._opened, self._epoch = now, now, now - (history.seconds or 0)
        self._buffer = history.store.folder / "buffer"
        self._plan = protocol.plan_of(job, history, rule)
        self._restore()
        if history.finish:
            write_outputs(history)

    @property
    def phase(self) -> Kind:
        if self.history.finish:
            return "done"
        if self._signatures.is_open:
            return "screen"
        if self.coordinator.round.session:
            return "review"
        return "train" if self.history.rounds_done < self._job.rounds else "evaluate"

    def awaits(self, name: str) -> bool:
        coordinator = self.coordinator
        if self.phase == "screen":
            return name not in self._signatures.claims
        if session := coordinator.round.session:
            return name in session.waiting
        if self.phase == "train":
            return coordinator.scheduler.asks(name) and not coordinator.has_answered(name)
        return name not in self._figures

    def task_for(self, name: str) -> bytes:
        return b"".join(self.task_parts(name))

    def task_parts(self, name: str) -> tuple[bytes, bytes]:
        """The signed line, and what follows it."""
        history = self.history
        session = self.coordinator.round.session
        self._asked[name] = self._now
        task = self.coordinator.current if session else self.coordinator.ask(name)
        model = history.store.get(history.model) if history.finish else task.model
        model = session.request(name).to_bytes() if session else model
        confirmed = self._signatures.confirmed(name, self.coordinator.round.pipeline.rule.f or 0)
        header = TaskHeader(
            kind=self.phase,
            organisation=name,
            plan=self._plan.model_copy(update={"signatures": confirmed}),
            roster_version=self.roster.latest.number,
            records=len(history.heads),
            head=history.heads[-1],
            round=task.round,
            turn=task.turn,
            stage=task.stage,
            base=task.base,
            model=digest(model),
        )
        return protocol.signed_line(header, self._key), model

    def receive(self, name: str, kind: Kind, frame: bytes) -> str | None:
        """Returns why an update was refused. An admitted one is on disk before this returns."""
        (report, update), coordinator = protocol.open_reply(frame), self.coordinator
        session, path = coordinator.round.session, self._buffer / f"{name}.reply"
        if session and kind == "train" and self._job.schedule.mode == "async":
            if not coordinator.has_answered(name):  # it is admitted once this merge is stored
                files.write_bytes(path, frame)
            return None
        if kind != self.phase:
            return "late: its merge has closed" if kind == "train" else None
        if session:
            return session.receive(name, update)
        roles = ROLES if report.roles is None else report.roles
        seconds = self._now - self._asked.get(name, self._now)
        coordinator.take_capabilities(name, Capabilities(roles, not report.private, seconds))
        if kind == "screen":
            return self._signatures.receive(name, update)
        if kind == "train" and coordinator.trains(name):
            if reason := coordinator.receive(name, update):
                self._log("refused", f"Refused {name}'s update: {reason}.", organisation=name)
                return reason
            files.write_bytes(path, frame)
        self._figures[name] = report.figures
        return None

    def weighings(self, name: str, after: int) -> list[Weighing]:
        """What the merges after that one gave ``name``. Nobody learns another's."""
        found = []
        for record in self.history.rounds[after : after + _MOST_WEIGHINGS]:
            reasons = {each.member: each.reason for each in record.refusals}
            reasons |= record.reasons | record.set_aside
            absent = "" if name in record.updates else "it had no update in this merge"
            reason = reasons.get(name) or record.kept or absent
            weight, even = record.weights.get(name, 0.0), 1 / max(1, len(record.updates))
            found.append(
                Weighing(merge=record.number, weight=weight, even=even, reason=reason[:1000])
            )
        return found

    def advance(self, now: float, expected: Collection[str]) -> None:
        """Merge or finish, if it is time. ``expected`` are those who may yet answer."""
        coordinator, deadline, self._now = self.coordinator, self._job.schedule.deadline, now
        closing = now - self._opened > deadline or not any(map(self.awaits, expected))
        if self.phase == "train":
            if coordinator.scheduler.is_due(self._opened, now, coordinator.answered, expected):
                self._merge(now, expected)
        elif session := coordinator.round.session:
            for name in session.wait(now, deadline, coordinator.keys.keys() - set(expected)):
                self._log("timed_out", f"{name} gave no verdict in time.", organisation=name)
            if not session.waiting:
                self._commit(now)
        elif self.phase == "screen" and closing:
            if len(self._signatures.claims) >= coordinator.scheduler.needed:
                self._signatures.close()
                self._opened = now
        elif self.phase == "evaluate" and closing and self._figures:
            adapter, metrics = adapter_hashes(self.history), self._combined(self._figures)
            finish = Finish(metrics=metrics or Metrics(), answers=[], adapter=adapter)
            self.history.append(finish, [], self._key)
            write_outputs(self.history)
            self._opened = now

    def is_over(self, now: float, expected: Collection[str]) -> bool:
        """Whether it has finished, and those who are there have had time to take the model."""
        waited = not expected or now - self._opened > self._job.schedule.deadline
        return self.phase == "done" and waited

    def enrol(self, roster: Roster) -> None:
        """Take up a later roster. Raises :class:`RefusedError` for any other."""
        for version in roster.after(self.roster):
            if not self.history.finish:
                self.history.append(Enrolment(version=version), [], self._key)
            self.roster = Roster(versions=roster.versions[: version.number])
            keys = version.keys()
            for name in keys.keys() - self.coordinator.keys:
                self.coordinator.take_capabilities(name, Capabilities(shares=False))
            self.coordinator.enrol(keys)
            self._figures = {name: own for name, own in self._figures.items() if name in keys}
            message = f"Version {version.number} of the roster is in force."
            self._log("roster", message, version=version.number, organisations=list(keys))
        if not (rule := self.coordinator.rule).serves(
            n := len(self.coordinator.keys), rule.tolerated(n)
        ):
            message = "The roster is too small for the rule. Admit members, or lower defence.f."
            self._log("waiting", message)

    def _merge(self, now: float, expected: Collection[str]) -> None:
        coordinator, synchronous = self.coordinator, self._job.schedule.mode == "sync"
        silent = [name for name in coordinator.keys if synchronous and self.awaits(name)]
        if self._reference:
            coordinator.round.pipeline.reference = self._reference(coordinator.current)
        number = coordinator.close(silent).record.number
        if session := coordinator.round.session:
            self._log("reviewing", f"Merge {number} is under review.", asked=session.waiting)
            self.advance(now, expected)
        else:
            self._commit(now)

    def _commit(self, now: float) -> None:
        coordinator, reported = self.coordinator, self._combined(self.coordinator.round.updates)
        decision, seconds = coordinator.round.conclude(), now - self._epoch
        record = coordinator.commit(decision, self._key, reported=reported, seconds=seconds)
        self._figures, self._opened, silent = {}, now, record.silent
        self._restore()
        retention.prune(
            self.history,
            self._key,
            self._job.server.keep,
            [envelope.payload for envelope in coordinator.round.updates.values()],
            staleness=coordinator.cut_off,
            audited=bool(coordinator.policy and self._job.defence.auditors),
        )
        done = f"{self.history.rounds_done} of {self._job.rounds} rounds are done."
        message = record.kept or f"Merged {len(record.updates)} updates. {done}"
        self._log("merged", message, version=record.number, weights=record.weights, silent=silent)

    def _restore(self) -> None:
        """Admit the replies on disk. One that has been merged is deleted, so none counts twice."""
        coordinator = self.coordinator
        for path in sorted(self._buffer.glob("*.reply")):
            name, frame = path.stem, path.read_bytes()
            with suppress(RefusedError):
                envelope, _ = unframe(protocol.open_reply(frame)[1], coordinator.keys.get(name, ()))
                if coordinator.recall(name, envelope.sequence - 1):
                    self.receive(name, "train", frame)
            if name not in coordinator.round.updates:
                path.unlink()

    def _combined(self, names: Iterable[str]) -> Metrics | None:
        """The medians, if there are so many figures that ``f`` liars cannot set them."""
        figures = [own for name in names if (own := self._figures.get(name))]
        if len(figures) <= 2 * self.coordinator.rule.tolerated(len(self.coordinator.keys)):
            return None
        loss = median(math.inf if own.loss is None else own.loss for own in figures)
        accuracy = median(own.accuracy for own in figures)
        agreed = [own.preference_accuracy for own in figures if own.preference_accuracy is not None]
        return Metrics(
            loss=loss if math.isfinite(loss) else None,
            accuracy=accuracy,
            preference_accuracy=median(agreed) if agreed else None,
        )
