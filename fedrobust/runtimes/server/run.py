"""A deployed run as a state machine: its phases, the tasks of each, and what survives a crash.

The phases are ``screen`` (only under ``defence.signatures``), then ``train`` and any ``review``
for each merge, then ``evaluate``, and ``done``. Its caller repeats three things:

    if run.awaits(name):
        frame = run.task_for(name)      # send it to one of that organisation's nodes
    run.receive(name, kind, reply)      # when a node answers
    run.advance(now, expected)          # merges, or ends a phase, if it is time

The merging itself is ``federation.Coordinator``'s, as in a simulation.
"""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from statistics import median

from fedrobust import files
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import RefusedError
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.outputs import adapter_hashes, write_outputs
from fedrobust.federation.pace import Pace
from fedrobust.hiding.merging import AnswerPendingError
from fedrobust.identity.roster import Roster
from fedrobust.identity.signing import Signer, digest, unframe
from fedrobust.ledger import retention
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Enrolment, Finish, Metrics, Round
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.tasks import Task
from fedrobust.progress import Log
from fedrobust.review.roles import ROLES, Capabilities
from fedrobust.runtimes import protocol
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.ledgers import merge_secret
from fedrobust.runtimes.protocol import EvalMetrics, Kind, Report, TaskHeader, Weighing
from fedrobust.runtimes.server.second_link import SecondServerLink
from fedrobust.runtimes.server.signature_exchange import SignatureExchange
from fedrobust.runtimes.task_bodies import Body

_MAX_WEIGHINGS = 500
"""How many merges a node is told of in one response."""
_MAX_REASON_CHARACTERS = 1000


class Run:
    """The coordinator's side of a run. It reads no clock and opens no socket.

    Args:
        now: The time, here and in the methods, as any steady count of seconds.
        train_reference: Trains on the coordinator's trusted rows, for a rule that needs that.
    """

    def __init__(
        self,
        job: Job,
        rule: Chain,
        history: History,
        key: Signer,
        log: Log,
        now: float,
        train_reference: Callable[[Task], Tensors] | None = None,
    ) -> None:
        assert history.roster is not None, "a deployment has a roster"
        self.history = history
        self.roster: Roster = history.roster
        self._job = job
        self._key = key
        self._log = log
        self._train_reference = train_reference
        self._plan = protocol.plan_of(job, history, rule)

        member_keys = self.roster.latest.keys()
        secret = merge_secret(key, history.start.run)
        self.second_link = SecondServerLink(lambda: self.roster)
        self.coordinator = Coordinator(
            history,
            job.schedule,
            rule,
            member_keys,
            secret,
            defence=job.defence,
            device="auto",
            ask_second_server=self.second_link.ask if job.privacy.hide_updates else None,
        )
        self._silent: list[str] | None = None
        """Who had not answered when the open round stopped waiting. None until it does."""
        self._hide_updates_of(member_keys)
        self._signatures = SignatureExchange(history.store.folder, enabled=job.defence.signatures)
        self._figures: dict[str, EvalMetrics | None] = {}
        """The scores of the current model from those who have answered. None if not shared."""

        self._now = now
        """The time of the last call to ``advance``."""
        self._run_started = now - (history.seconds or 0)
        """When the run would have begun, if it had never been stopped."""
        self._wait_started = now
        """When the current round or phase began. Its deadline counts from then."""
        self._asked_times: dict[str, float] = {}
        self._pace = Pace(job.schedule.deadline)

        self._admit_buffered_replies()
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
        if self.history.rounds_done < self._job.rounds:
            return "train"
        return "evaluate"

    def awaits(self, name: str) -> bool:
        """Whether the run is waiting for an answer from that organisation."""
        coordinator = self.coordinator
        if self.phase == "screen":
            return name not in self._signatures.claims
        if coordinator.round.session:
            return name in coordinator.round.session.waiting
        if self.phase == "train":
            if self._silent is not None:
                return False
            return coordinator.scheduler.waits_for(name) and not coordinator.has_answered(name)
        return name not in self._figures

    def task_for(self, name: str, held: str = "") -> bytes:
        """Return an organisation's task as one frame."""
        return b"".join(self.task_parts(name, held))

    def task_parts(self, name: str, held: str = "") -> tuple[bytes, bytes]:
        """Give an organisation the current phase's task. Return its signed line and its body.

        ``held`` is the hash of the version that its node says it holds.
        """
        history, coordinator = self.history, self.coordinator
        self._asked_times[name] = self._now
        review = coordinator.round.session
        if review:
            task = coordinator.latest_task
            body = Body(review.request(name).to_bytes())
        else:
            task = coordinator.ask(name)
            body = Body.for_node(history, task.model, held)

        confirmed = self._signatures.confirmed_for(name, coordinator.round.pipeline.rule.f or 0)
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
            model=digest(body.content),
            patch_sizes=body.patch_sizes,
        )
        return protocol.sign_header(header, self._key), body.content

    def receive(self, name: str, kind: Kind, frame: bytes) -> str | None:
        """Take the reply to a task of that ``kind``. Return why it was refused, if it was.

        An update that is accepted is on disk before this returns.
        """
        coordinator = self.coordinator
        review = coordinator.round.session
        if kind == "train" and name in self._asked_times:
            self._pace.note_answer(name, self._now - self._asked_times[name])
        if review and kind == "train" and self._job.schedule.mode == "async":
            if not coordinator.has_answered(name):  # it is admitted once this merge is stored
                files.write_bytes(self._buffer_path(name), frame)
            return None
        if kind != self.phase or (kind == "train" and self._silent is not None):
            return "late: its merge has closed" if kind == "train" else None

        report, body = protocol.open_reply(frame)
        if review:
            return review.receive(name, body)
        self._note_capabilities(name, report)
        if kind == "screen":
            return self._signatures.receive(name, body)
        if kind == "train" and coordinator.trains(name):
            refusal = coordinator.receive(name, body)
            if refusal:
                self._log("refused", f"Refused {name}'s update: {refusal}.", organisation=name)
                return refusal
            files.write_bytes(self._buffer_path(name), frame)
        self._figures[name] = report.figures
        return None

    def advance(self, now: float, expected: Collection[str]) -> None:
        """Merge, or end the phase, if it is time. ``expected`` are those who may yet answer."""
        self._now = now
        coordinator = self.coordinator
        if self.phase == "train":
            if self._silent is None and self._is_merge_due(now, expected):
                self._stop_waiting(expected)
            if self._silent is not None and not self.second_link.is_waiting:
                self._merge(now, expected, self._silent)
        elif coordinator.round.session:
            self._advance_review(now, expected)
        elif self.phase == "screen":
            has_quorum = len(self._signatures.claims) >= coordinator.scheduler.needed
            if has_quorum and self._has_waited_enough(now, expected):
                self._signatures.close()
                self._wait_started = now
        elif self.phase == "evaluate" and self._figures and self._has_waited_enough(now, expected):
            self._finish(now)

    def is_over(self, now: float, expected: Collection[str]) -> bool:
        """Whether the run is done, and the nodes that are there have had time to take the model."""
        return self.phase == "done" and (not expected or self._is_past_deadline(now))

    def enrol(self, roster: Roster) -> None:
        """Take up a roster's later versions. Raises ``RefusedError`` for a rollback or a fork."""
        for version in roster.versions_after(self.roster):
            if not self.history.finish:
                self.history.append(Enrolment(version=version), objects=[], key=self._key)
            self.roster = Roster(versions=roster.versions[: version.number])
            keys = version.keys()
            self._hide_updates_of(keys.keys() - self.coordinator.keys)
            self.coordinator.set_roster(keys)
            self._figures = {name: score for name, score in self._figures.items() if name in keys}
            message = f"Version {version.number} of the roster is in force."
            self._log("roster", message, version=version.number, organisations=list(keys))

        rule = self.coordinator.rule
        member_count = len(self.coordinator.keys)
        if not rule.serves(member_count, rule.tolerated(member_count)):
            message = "The roster is too small for the rule. Admit members, or lower defence.f."
            self._log("waiting", message)

    def weighings(self, name: str, after: int) -> list[Weighing]:
        """Return an organisation's weight in the merges after number ``after``, and no other's."""
        records = self.history.rounds[after : after + _MAX_WEIGHINGS]
        return [_weighing(record, name) for record in records]

    def _hide_updates_of(self, names: Iterable[str]) -> None:
        """Show these members' updates to nobody, until a reply of theirs allows it."""
        for name in names:
            self.coordinator.take_capabilities(name, Capabilities(shares_updates=False))

    def _note_capabilities(self, name: str, report: Report) -> None:
        """Note the roles that a member offers, whether it shares updates, and its speed."""
        roles = ROLES if report.roles is None else report.roles
        seconds = self._now - self._asked_times.get(name, self._now)
        capabilities = Capabilities(roles, shares_updates=not report.private, seconds=seconds)
        self.coordinator.take_capabilities(name, capabilities)

    def _is_past_deadline(self, now: float) -> bool:
        return now - self._wait_started > self._job.schedule.deadline

    def _is_merge_due(self, now: float, expected: Collection[str]) -> bool:
        coordinator = self.coordinator
        is_due = coordinator.scheduler.is_due(
            self._wait_started, now, coordinator.answered, expected
        )
        return is_due and not self._awaits_slow_member(now, expected)

    def _awaits_slow_member(self, now: float, expected: Collection[str]) -> bool:
        if not self._job.schedule.follows_pace:
            return False
        at_work = [name for name in expected if self.awaits(name)]
        return self._pace.waits_for_any(at_work, now - self._wait_started)

    def _has_waited_enough(self, now: float, expected: Collection[str]) -> bool:
        return self._is_past_deadline(now) or not any(self.awaits(name) for name in expected)

    def _stop_waiting(self, expected: Collection[str]) -> None:
        """Take no more updates in this round."""
        coordinator = self.coordinator
        silent = []
        if self._job.schedule.mode == "sync":
            silent = [name for name in coordinator.keys if self.awaits(name)]
        self._pace.note_missed(name for name in silent if name in expected)
        self._silent = silent
        if coordinator.round.hidden:
            self._log("unmasking", "The round's updates are in. Waiting for the second server.")

    def _merge(self, now: float, expected: Collection[str], silent: list[str]) -> None:
        """Merge the round's updates. Commit the merge, unless it needs a review."""
        coordinator = self.coordinator
        if self._train_reference:
            coordinator.round.pipeline.reference = self._train_reference(coordinator.latest_task)
        try:
            number = coordinator.close(silent).record.number
        except AnswerPendingError:  # ``advance`` tries again when the second server has answered
            return
        self._silent = None

        review = coordinator.round.session
        if review:
            self._log("reviewing", f"Merge {number} is under review.", asked=review.waiting)
            self._advance_review(now, expected)
        else:
            self._commit(now)

    def _advance_review(self, now: float, expected: Collection[str]) -> None:
        """Stop waiting for reviewers who are late or away. Commit once no verdict is due."""
        review = self.coordinator.round.session
        assert review is not None, "a merge is under review"
        away = self.coordinator.keys.keys() - set(expected)
        for name in review.wait(now, self._job.schedule.deadline, away):
            self._log("timed_out", f"{name} gave no verdict in time.", organisation=name)
        if self._job.schedule.mode == "async":  # a slow member may be in the middle of a turn
            review.excuse_stragglers()
        if not review.waiting:
            self._commit(now)

    def _commit(self, now: float) -> None:
        """Write the merge to the ledger, and open the next round."""
        coordinator = self.coordinator
        reported = self._median_figures(coordinator.round.updates)
        decision = coordinator.round.conclude()
        seconds = now - self._run_started
        record = coordinator.commit(decision, self._key, reported=reported, seconds=seconds)

        self._figures = {}
        self._wait_started = now
        self._admit_buffered_replies()
        waiting_updates = [envelope.payload for envelope in coordinator.round.updates.values()]
        retention.prune(
            self.history,
            self._key,
            self._job.server.keep,
            waiting_updates,
            staleness=coordinator.cut_off,
            audited=bool(coordinator.policy and self._job.defence.auditors),
        )

        progress = f"{self.history.rounds_done} of {self._job.rounds} rounds are done."
        message = record.kept or f"Merged {len(record.updates)} updates. {progress}"
        self._log(
            "merged", message, version=record.number, weights=record.weights, silent=record.silent
        )

    def _finish(self, now: float) -> None:
        """Write the ledger's last record, and the final adapter."""
        adapter = adapter_hashes(self.history)
        metrics = self._median_figures(self._figures) or Metrics()
        self.history.append(
            Finish(metrics=metrics, answers=[], adapter=adapter), objects=[], key=self._key
        )
        write_outputs(self.history)
        self._wait_started = now

    @property
    def _buffer_folder(self) -> Path:
        """Where replies wait for their merge, so that a restart loses none."""
        return self.history.store.folder / "buffer"

    def _buffer_path(self, name: str) -> Path:
        return self._buffer_folder / f"{name}.reply"

    def _admit_buffered_replies(self) -> None:
        """Admit the replies on disk to the open round, and delete those that it does not take.

        A reply that has been merged is not taken again, so none counts twice.
        """
        coordinator = self.coordinator
        for path in sorted(self._buffer_folder.glob("*.reply")):
            name = path.stem
            frame = path.read_bytes()
            with suppress(RefusedError):
                _, signed_update = protocol.open_reply(frame)
                envelope, _ = unframe(signed_update, coordinator.keys.get(name, ()))
                trained_from_version = envelope.sequence - 1
                if coordinator.restore_task(name, trained_from_version):
                    self.receive(name, "train", frame)
            if name not in coordinator.round.updates:
                path.unlink()

    def _median_figures(self, names: Iterable[str]) -> Metrics | None:
        """Return the medians of these members' scores, or None if ``f`` liars could set them."""
        reported = (self._figures.get(name) for name in names)
        scores = [score for score in reported if score]
        max_liars = self.coordinator.rule.tolerated(len(self.coordinator.keys))
        if len(scores) <= 2 * max_liars:  # a median is safe only with an honest majority
            return None
        loss = median(math.inf if score.loss is None else score.loss for score in scores)
        preference_accuracies = [
            score.preference_accuracy for score in scores if score.preference_accuracy is not None
        ]
        return Metrics(
            loss=loss if math.isfinite(loss) else None,
            accuracy=median(score.accuracy for score in scores),
            preference_accuracy=median(preference_accuracies) if preference_accuracies else None,
        )


def _weighing(record: Round, name: str) -> Weighing:
    """Return an organisation's weight in one merge, with the reason for it."""
    refusals = {refusal.member: refusal.reason for refusal in record.refusals}
    reasons = refusals | record.reasons | record.set_aside
    reason = reasons.get(name) or record.kept or ""
    if not reason and name not in record.updates:
        reason = "it had no update in this merge"
    return Weighing(
        merge=record.number,
        weight=record.weights.get(name, 0.0),
        even=1 / max(1, len(record.updates)),
        reason=reason[:_MAX_REASON_CHARACTERS],
    )
