"""``Coordinator``: a server's part in a run. It hands out tasks, checks replies and stores merges.

It opens no socket and reads no clock. For each merge, a runtime calls it like this:

    task = coordinator.ask(name)                # for each member
    coordinator.receive(name, signed_update)    # until coordinator.scheduler.is_due(...)
    coordinator.close()                         # merges, and may open a review
    ...                                         # carry the messages of coordinator.round.session
    coordinator.commit(coordinator.round.conclude(), key)

An organisation may run several nodes, but it has one task at a time, and one update in a merge.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fedrobust import memory, seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import RefusedError, TooFewError
from fedrobust.federation.defence import NO_REVIEW, Defence
from fedrobust.federation.review_policy import ReviewPolicy
from fedrobust.federation.rounds import Decision, RecordedRound, method_of, reply_at
from fedrobust.federation.sampling import for_sample, sample_size
from fedrobust.federation.scheduler import Scheduler
from fedrobust.federation.settings import Schedule
from fedrobust.hiding.merging import AskSecondServer
from fedrobust.identity.signing import MAX_ENVELOPE_BYTES, Envelope, Signer, unframe
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Refusal, Round
from fedrobust.lora.state_dicts import encode
from fedrobust.member.tasks import Task
from fedrobust.review.roles import Capabilities
from fedrobust.training import devices

Keys = Mapping[str, Sequence[str]]
"""The public keys of each organisation's nodes, by the organisation's name."""


class Coordinator:
    """The server's state between one merge and the next.

    Only the open round holds tensors, and no call's cost grows with the number of members.

    Args:
        history: The run's ledger. The coordinator goes on from its last merge.
        schedule: The ``[schedule]`` settings.
        rule: The aggregation rule.
        keys: The roster: who takes part, and with which keys.
        secret: Seeds random draws, which members must not be able to foresee.
        counted: The members whose answers count towards an asynchronous run's planned rounds. If
            it is None, all members' answers count.
        defence: The settings from which filters and review follow, as the roster changes.
        device: A ``model.device``. Merges use its GPU whenever that has room.
        sampled: How many members ``choose_trainers`` draws for a round. By default it takes all.
        ask_second_server: If the run hides its updates, the way to its second server.
    """

    round: RecordedRound
    """The open round, which collects updates for the next merge."""
    scheduler: Scheduler
    """Says when the open round has waited long enough."""
    policy: ReviewPolicy | None
    """None if merges are not reviewed."""
    size_limit: int
    """The most bytes that a signed update may have."""

    def __init__(
        self,
        history: History,
        schedule: Schedule,
        rule: Chain,
        keys: Keys,
        secret: str,
        counted: Collection[str] | None = None,
        defence: Defence = NO_REVIEW,
        device: str = "cpu",
        sampled: int | None = None,
        ask_second_server: AskSecondServer | None = None,
    ) -> None:
        self.history = history
        self.schedule = schedule
        self.rule = rule
        self.keys = keys
        self._secret = secret
        self._counted = counted
        self._defence = defence
        self._device = device
        self._sampled = sampled
        self._ask_second_server = ask_second_server

        self._capabilities: dict[str, Capabilities] = {}
        """What each member has offered. The review policy holds this same dict."""
        self._non_trainers: set[str] = set()
        """The members that do not offer to train. The scheduler holds this same set."""
        self._asked_versions: dict[str, int] = {}
        """For each member that has an open task, the version that the task starts from."""
        self._excused: dict[str, Refusal] = {}
        """The open round's refusals that do not prove a fault in the sender."""
        self._cached_task: Task | None = None

        self.last_merged: dict[str, Envelope] = {}
        """Each organisation's last update that was merged."""
        self._merged_counts = Counter[str]()
        for record in history.rounds:
            self._note_merged(record)
        self._open_round()

    @property
    def version(self) -> int:
        """The latest version of the model, which is the number of merges so far."""
        return len(self.history.rounds)

    @property
    def cut_off(self) -> int:
        """The greatest staleness, in versions, at which an update is still merged."""
        return self.schedule.staleness_limit(self.rule, len(self.keys))

    @property
    def merge_seed(self) -> int:
        """Seeds the open merge's draws, and its sketches. It is secret until the round closes."""
        return seeds.derive(self._secret, "merge", self.version + 1)

    # The roster and the rule

    def swap_rule(self, rule: Chain) -> None:
        """Change the rule. This opens the round afresh, so call it before anyone has answered."""
        if rule is not self.rule:
            self.rule = rule
            self._open_round()

    def set_roster(self, keys: Keys) -> None:
        """Switch to a new roster. An update is not merged if its key has left the roster."""
        self.keys = keys
        self.scheduler.n = len(keys)
        self.round.session = None  # the merge under review may hold an update that no longer counts
        self.round.pipeline.rule = self._choose_defence()
        self._asked_versions = {
            name: version for name, version in self._asked_versions.items() if name in keys
        }
        self._non_trainers.intersection_update(keys)  # in place, since the scheduler holds it
        for name, envelope in list(self.round.updates.items()):
            if not envelope.is_signed_by(keys.get(name, ())):
                self.round.withdraw(name)
                self._refuse_without_fault(name, "its key left the roster before it was merged")
        for name in self.answered - keys.keys():  # invalid answers from members that have left
            self.round.withdraw(name)
        self.scheduler.quarantined = self._quarantined()

    def take_capabilities(self, name: str, capabilities: Capabilities) -> None:
        """Note which roles a member offers, and whether it shares its updates with reviewers."""
        self._capabilities[name] = capabilities
        if "trainer" in capabilities.roles:
            self._non_trainers.discard(name)
        else:
            self._non_trainers.add(name)

    def trains(self, name: str) -> bool:
        """Whether the member offers to train. That is assumed until it says otherwise."""
        return name not in self._non_trainers

    # Tasks

    def choose_trainers(self) -> list[str]:
        """The members to ask in the open synchronous round. No member can foresee a sample."""
        names = [name for name in self.keys if self.scheduler.waits_for(name)]
        if not self._is_sampling:
            return names
        order = seeds.generator(self._secret, "sample", self.version + 1).permutation(len(names))
        return [names[index] for index in sorted(order[: self._sample_size])]

    @property
    def _is_sampling(self) -> bool:
        return self._sampled is not None and self._sampled < len(self.keys)

    @property
    def _sample_size(self) -> int:
        n = len(self.keys)
        has_merged = any(not record.kept for record in self.history.rounds)
        return sample_size(self.rule, n, self._sampled or n, has_merged=has_merged)

    @property
    def latest_task(self) -> Task:
        """The task of training from the latest version, for no member in particular."""
        if self._cached_task is None:
            start = self.history.start
            planned_round = min(self.history.rounds_done + 1, start.rounds)
            self._cached_task = Task(
                run=start.run,
                round=self.version + 1,
                base=self.history.model,
                model=self.round.model,
                flat=self.rule.flat,
                turn=planned_round,
                stage=planned_round,
                transport=start.transport,
                reply=self._reply_at(self.version),
            )
        return self._cached_task

    def ask(self, name: str) -> Task:
        """Give the member a task for the latest version. It replaces any task that it had."""
        self._asked_versions[name] = self.version
        if self.schedule.mode == "sync":
            return self.latest_task
        return replace(self.latest_task, turn=self._merged_counts[name] + 1)

    def restore_task(self, name: str, version: int) -> bool:
        """After a restart, note that the member had been asked to train from ``version``.

        Returns whether its answer is now expected. It is not, if that answer was already merged.
        """
        # An update's sequence is one more than the version that it started from.
        first_unmerged = self.last_merged[name].sequence if name in self.last_merged else 0
        is_expected = name in self.keys and first_unmerged <= version <= self.version
        if is_expected:
            self._asked_versions[name] = version
        return is_expected

    def task_of(self, name: str) -> Task:
        """Rebuild the member's open task, which may start from an earlier version."""
        history = self.history
        version = self._asked_versions[name]
        base = history.model_at(version)
        return replace(
            self.latest_task,
            round=version + 1,
            base=base,
            model=history.store.get(base),
            turn=self._merged_counts[name] + 1,
            stage=history.rounds_done_at(version) + 1,
            reply=self._reply_at(version),
        )

    def _reply_at(self, version: int) -> bytes:
        reply = reply_at(self.history, version)
        return encode(reply) if reply else b""

    # Answers

    @property
    def answered(self) -> set[str]:
        """The members that have answered in the open round.

        An invalid answer counts too. It proves its sender faulty, so the rule runs with one less in
        both ``n`` and ``f``.
        """
        return {*self.round.updates, *self.round.pipeline.rejected}

    def has_answered(self, name: str) -> bool:
        return name in self.round.updates or name in self.round.pipeline.rejected

    def receive(self, sender: str, data: bytes) -> str | None:
        """Take a member's signed update. Returns why it was refused, or None if it was admitted.

        The caller vouches for ``sender``. Nothing in ``data`` is trusted.
        """
        if self.has_answered(sender):  # a network can repeat a message, so this proves no fault
            return self._refuse_without_fault(sender, "a second reply; the first stands")
        version = self._asked_versions.pop(sender, None)
        if version is None:
            return "it was not asked for"
        try:
            envelope, payload = self._open_update(sender, data, version)
        except RefusedError as refusal:
            return self.round.pipeline.rejected.setdefault(sender, str(refusal))
        staleness = self.version - version
        if staleness > self.cut_off:
            reason = f"late: the model is {staleness} version(s) newer"
            return self._refuse_without_fault(sender, reason)
        if self.round.hidden:
            return self.round.admit_share(sender, envelope, payload, self.keys[sender])
        return self.round.admit(sender, envelope, payload)

    def _open_update(self, sender: str, data: bytes, version: int) -> tuple[Envelope, bytes]:
        """Check that ``sender`` has signed ``data`` for its task, or raise ``RefusedError``."""
        if len(data) > self.size_limit:
            raise RefusedError(
                f"oversize: {len(data):,} bytes, over the limit of {self.size_limit:,}"
            )
        envelope, payload = unframe(data, self.keys[sender])
        if envelope.run != self.history.start.run or envelope.organisation != sender:
            raise RefusedError("a replay: it was signed for another run or organisation")
        if envelope.sequence != version + 1:
            raise RefusedError(f"a replay: it was not signed for round {version + 1}")
        if envelope.base != self.history.model_at(version):
            raise RefusedError("it was trained from another model")
        return envelope, payload

    def _refuse_without_fault(self, name: str, reason: str) -> str:
        """Record a refusal that an honest member could also get. Returns ``reason``."""
        self._excused.setdefault(name, Refusal(member=name, reason=reason, faulty=False))
        return reason

    # Merging

    def close(self, silent: Sequence[str] = ()) -> Decision:
        """Stop taking answers, and merge. Any review of the merge is then in ``round.session``.

        ``silent`` names the members that were asked and have not answered. If updates are hidden,
        this may raise ``AnswerPendingError``, and must then be called again.
        """
        self._cached_task = None  # frees a copy of the model, since memory peaks during a merge
        if self._is_sampling:
            self.round.pipeline.rule = self._choose_defence(answers=len(self.answered))
        shortfall = self.scheduler.shortfall(self.answered)
        if self.round.hidden and not shortfall:
            shortfall = self._open_sketches()
        return self.round.close(
            self.merge_seed,
            self.policy,
            self.keys,
            shortfall=shortfall,
            excused=self._excused.values(),
            silent=list(silent),
            progress=self._progress_after_merge(),
        )

    def _open_sketches(self) -> str | None:
        """Open the hidden updates' sketches. Returns why that failed, if it did."""
        try:
            late = self.round.open_sketches(self.merge_seed, len(self.keys))
        except TooFewError as error:
            return str(error)
        for name in late:
            self._refuse_without_fault(name, "late: the round had been sketched")
        return None

    def commit(self, decision: Decision, key: Signer, **record_fields: object) -> Round:
        """Sign and store a merge, with any further fields of its record. Then open a new round."""
        record = decision.record.model_copy(update=record_fields)
        self.history.append(record, decision.objects, key)
        self._note_merged(record)
        # Free this round's tensors before the next round allocates its own.
        del self.round
        self._cached_task = None
        memory.release(len(decision.model))
        self._open_round()
        return record

    def _note_merged(self, record: Round) -> None:
        self.last_merged.update(record.updates)
        self._merged_counts.update(record.updates.keys())

    def _progress_after_merge(self) -> float | None:
        """How many planned rounds this merge completes, or None if that is simply its number."""
        history = self.history
        if self.schedule.mode == "sync":
            # The merges run ahead of the planned rounds only after a review has gone back.
            return history.rounds_done + 1 if history.rounds_done < self.version else None
        counted = self.keys if self._counted is None else self._counted
        answer_count = sum(name in counted for name in self.answered)
        return history.progress_at(self.version) + answer_count / len(counted)

    def _open_round(self) -> None:
        self.round = RecordedRound(
            self.history, self._choose_defence(), ask_second_server=self._ask_second_server
        )
        self.round.pipeline.device = devices.merge_device(self._device)
        # An update may be twice the size of the model, as with a higher rank or a wider dtype.
        # A method's notes may be as large as the model again.
        model_sizes = 3 if method_of(self.history) else 2
        self.size_limit = model_sizes * len(self.round.model) + MAX_ENVELOPE_BYTES
        self.scheduler = Scheduler(
            self.schedule, self.rule, len(self.keys), self._non_trainers, self._quarantined()
        )
        self._excused = {}
        self._cached_task = None

    def _choose_defence(self, answers: int | None = None) -> Chain:
        """Set ``policy`` for the current roster, and return the rule with its filters and ``f``.

        In a sampled round, ``f`` depends on the ``answers``. By default the whole sample answers.
        """
        n = len(self.keys)
        rule, reviews = self._defence.for_roster(self.rule, n)
        self.policy = None
        if reviews:
            self.policy = ReviewPolicy(
                self.history, self._defence, rule, self._secret, self._capabilities
            )
        if self._is_sampling:
            return for_sample(rule, n, answers or self._sample_size)
        return replace(rule, f=rule.tolerated(n))

    def _quarantined(self) -> list[str]:
        """The members on the roster that are in quarantine. With review off, nobody is."""
        if not self.policy:
            return []
        return [name for name in self.history.quarantined() if name in self.keys]
