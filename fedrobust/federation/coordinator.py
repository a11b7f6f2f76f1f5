"""``Coordinator``: a server's part in a run. It hands out tasks, checks replies and stores merges.

It has one slot for each organisation, opens no socket and reads no clock.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from fedrobust import memory, seeds
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import RefusedError
from fedrobust.federation.defence import NO_REVIEW, Defence
from fedrobust.federation.review_policy import ReviewPolicy
from fedrobust.federation.rounds import Decision, RecordedRound
from fedrobust.federation.scheduler import Scheduler
from fedrobust.federation.settings import Schedule
from fedrobust.identity.signing import MAX_HEADER, Envelope, Signer, unframe
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Refusal, Round
from fedrobust.lora.state_dicts import outbound
from fedrobust.member.tasks import Task
from fedrobust.review.roles import Capabilities

Keys = Mapping[str, Sequence[str]]
"""Each organisation's nodes' public keys."""


class Coordinator:
    """Only the open round holds tensors, and no call's cost grows with the number of members.

    Args:
        secret: Seeds random draws, which members must not be able to foresee.
        counted: Whose answers count towards an asynchronous run's rounds. Everyone's, if None.
        defence: The settings from which filters and review follow, as the roster changes.
        device: A GPU to merge on.
    """

    def __init__(
        self,
        history: History,
        schedule: Schedule,
        rule: Chain,
        keys: Keys,
        secret: str,
        counted: Collection[str] | None = None,
        defence: Defence = NO_REVIEW,
        device: torch.device | None = None,
    ) -> None:
        self.history, self.schedule, self.rule, self.keys = history, schedule, rule, keys
        self._secret, self._counted, self._device = secret, counted, device
        self._defence, self._capabilities = defence, dict[str, Capabilities]()
        self._idle: set[str] = set()
        self._turns = Counter(name for record in history.rounds for name in record.updates)
        self.merged = {name: sent for r in history.rounds for name, sent in r.updates.items()}
        """Each organisation's last update that was merged."""
        self._asked: dict[str, int] = {}
        self._open()

    @property
    def version(self) -> int:
        return len(self.history.rounds)

    @property
    def answered(self) -> set[str]:
        """An invalid answer counts. It proves its sender faulty, so ``f`` falls with ``n``."""
        return {*self.round.updates, *self.round.pipeline.rejected}

    @property
    def cut_off(self) -> int:
        return self.schedule.cut_off(self.rule, len(self.keys))

    @cached_property
    def current(self) -> Task:
        """The latest model, as a task that is nobody's in particular."""
        history, number = self.history, self.version + 1
        stage = min(history.rounds_done + 1, history.start.rounds)
        model = outbound(transport := history.start.transport, self.round.model)
        run, flat = history.start.run, self.rule.flat
        return Task(run, number, history.model, model, flat, stage, stage, transport)

    def swap(self, rule: Chain) -> None:
        """Change the rule, before anyone has answered."""
        if rule is not self.rule:
            self.rule = rule
            self._open()

    def take_capabilities(self, name: str, capabilities: Capabilities) -> None:
        (self._idle.discard if "trainer" in capabilities.roles else self._idle.add)(name)
        self._capabilities[name] = capabilities

    def trains(self, name: str) -> bool:
        return name not in self._idle

    def has_answered(self, name: str) -> bool:
        return name in self.round.updates or name in self.round.pipeline.rejected

    def ask(self, name: str) -> Task:
        """A task for ``name``, which replaces any that it had."""
        self._asked[name] = self.version
        if self.schedule.mode == "sync":
            return self.current
        return replace(self.current, turn=self._turns[name] + 1)

    def recall(self, name: str, version: int) -> bool:
        """After a restart, expect ``name``'s answer to ``version``, unless that was merged."""
        last = self.merged[name].sequence if name in self.merged else 0
        if open_ := name in self.keys and last <= version <= self.version:
            self._asked[name] = version
        return open_

    def task_of(self, name: str) -> Task:
        """What ``name`` was asked, made again."""
        version, history = self._asked[name], self.history
        base, stage = history.model_at(version), history.rounds_done_at(version) + 1
        model = outbound(history.start.transport, history.store.get(base))
        turn = self._turns[name] + 1
        return replace(
            self.current, round=version + 1, base=base, model=model, turn=turn, stage=stage
        )

    def receive(self, sender: str, data: bytes) -> str | None:
        """Returns why ``data`` was refused, if it was. Only ``sender`` can be trusted."""
        if self.has_answered(sender):  # a network can repeat a message, so this proves nothing
            return self._excuse(sender, "a second reply; the first stands")
        if (version := self._asked.pop(sender, None)) is None:
            return "it was not asked for"
        try:
            envelope, payload = self._opened(sender, data, version)
        except RefusedError as refusal:
            return self.round.pipeline.rejected.setdefault(sender, str(refusal))
        if (staleness := self.version - version) > self.cut_off:
            return self._excuse(sender, f"late: the model is {staleness} version(s) newer")
        return self.round.admit(sender, envelope, payload)

    def enrol(self, keys: Keys) -> None:
        """Take up a new roster. What a key that has left it signed is not merged."""
        self.keys, self.scheduler.n = keys, len(keys)
        self.round.session = None  # its merge may hold an update that no longer counts
        self.round.pipeline.rule = self._choose_defence()
        self._asked = {name: at for name, at in self._asked.items() if name in keys}
        self._idle &= keys.keys()
        for name, envelope in list(self.round.updates.items()):
            if not envelope.is_signed_by(keys.get(name, ())):
                self.round.withdraw(name)
                self._excuse(name, "its key left the roster before it was merged")
        for name in self.answered - keys.keys():
            self.round.withdraw(name)
        self.scheduler.quarantined = self._quarantined()

    def close(self, silent: Sequence[str] = ()) -> Decision:
        """Take no more answers, and merge. Any review is then in ``round.session``."""
        vars(self).pop("current", None)  # a merge is when memory peaks
        return self.round.close(
            seeds.derive(self._secret, "merge", self.version + 1),
            self.policy,
            self.keys,
            shortfall=self.scheduler.shortfall(self.answered),
            excused=self._excused.values(),
            silent=list(silent),
            progress=self._progress(),
        )

    def commit(self, decision: Decision, key: Signer, **more: object) -> Round:
        """Store the decision, with ``more`` of its record's fields, and open the next round."""
        record = decision.record.model_copy(update=more)
        self.history.append(record, decision.objects, key)
        self._turns.update(list(record.updates))
        self.merged |= record.updates
        del self.round  # before the next takes its own memory
        vars(self).pop("current", None)
        memory.release(len(decision.model))
        self._open()
        return record

    def _open(self) -> None:
        self.round = RecordedRound(self.history, self._choose_defence())
        self.round.pipeline.device = self._device
        self.size_limit = 2 * len(self.round.model) + MAX_HEADER
        n, held = len(self.keys), self._quarantined()
        self.scheduler = Scheduler(self.schedule, self.rule, n, self._idle, held)
        self._excused: dict[str, Refusal] = {}
        vars(self).pop("current", None)

    def _choose_defence(self) -> Chain:
        """Set ``policy`` for the current roster. Returns the rule, with its filters and ``f``."""
        rule, reviews = self._defence.for_roster(self.rule, len(self.keys))
        policy = ReviewPolicy(self.history, self._defence, rule, self._secret, self._capabilities)
        self.policy = policy if reviews else None
        return replace(rule, f=rule.tolerated(len(self.keys)))

    def _quarantined(self) -> list[str]:
        return (
            [name for name in self.history.quarantined() if name in self.keys]
            if self.policy
            else []
        )

    def _excuse(self, name: str, reason: str) -> str:
        self._excused.setdefault(name, Refusal(member=name, reason=reason, faulty=False))
        return reason

    def _progress(self) -> float | None:
        if self.schedule.mode == "sync":
            behind = self.history.rounds_done < self.version
            return self.history.rounds_done + 1 if behind else None
        counted = self.keys if self._counted is None else self._counted
        answers = sum(name in counted for name in self.answered)
        return self.history.progress_at(self.version) + answers / len(counted)

    def _opened(self, sender: str, data: bytes, version: int) -> tuple[Envelope, bytes]:
        if len(data) > (limit := self.size_limit):
            raise RefusedError(f"oversize: {len(data):,} bytes, over the limit of {limit:,}")
        envelope, payload = unframe(data, self.keys[sender])
        if (envelope.run, envelope.organisation) != (self.history.start.run, sender):
            raise RefusedError("a replay: it was signed for another run or organisation")
        if envelope.sequence != version + 1:
            raise RefusedError(f"a replay: it was not signed for round {version + 1}")
        if envelope.base != self.history.model_at(version):
            raise RefusedError("it was trained from another model")
        return envelope, payload
