"""``Peer``: a member that is its own coordinator. It opens no socket and reads no clock.

A runtime trains on ``task()``, hands in messages, calls ``tick`` after each event and every
``retry`` seconds, and sends ``anti_entropy.outbox``. Any message may be lost, late or repeated.
"""

from dataclasses import dataclass, replace

from fedrobust import memory, seeds
from fedrobust.aggregation import chain
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import RefusedError
from fedrobust.federation.defence import NO_REVIEW, Defence
from fedrobust.federation.review_policy import ReviewPolicy
from fedrobust.federation.rounds import RecordedRound
from fedrobust.federation.scheduler import Scheduler
from fedrobust.federation.server_step import lengthened
from fedrobust.federation.settings import Schedule
from fedrobust.identity.signing import MAX_HEADER, Envelope, digest
from fedrobust.ledger.records import Metrics, Verdict
from fedrobust.lora.state_dicts import decode
from fedrobust.member.tasks import Memory, Task
from fedrobust.review.messages import ReviewRequest
from fedrobust.runtimes.gossip.agreement.consensus import Agreement
from fedrobust.runtimes.gossip.anti_entropy import AntiEntropy, Step, UpdateBuffer
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.membership import Directory, MembershipView
from fedrobust.runtimes.gossip.messages import (
    Blob,
    Certificate,
    Message,
    Proof,
    Proposal,
    RosterNews,
    Status,
    Update,
)
from fedrobust.runtimes.gossip.review import STAGES, PeerReview
from fedrobust.runtimes.gossip.topology import Topology, gossip_defence, local_f

_QUIET_RETRIES = 6


@dataclass
class PeerConfig:
    """How a peer merges, and whom it listens to."""

    rule: Chain
    topology: Topology
    deadline: float
    """After this long without enough neighbours, a peer goes on with what it has."""
    defence: Defence = NO_REVIEW


class Peer:
    """One organisation's steps of training and merging, and then its part in the agreement."""

    def __init__(
        self, journal: Journal, directory: Directory, config: PeerConfig, now: float
    ) -> None:
        self.name, self.history, self.config = journal.name, journal.history, config
        self._journal, self._retry = journal, config.topology.settings.retry
        self.membership, self.buffer = MembershipView(journal, directory), UpdateBuffer()
        self.agreement = Agreement(
            journal, self.membership.directories, config.rule, 2 * self._retry
        )
        self.anti_entropy = AntiEntropy(
            journal, self.membership, self.buffer, self.agreement, self._retry
        )
        self.size_limit = 2 * len(self.history.store.get(self.history.start.model)) + MAX_HEADER
        self.peer_review: PeerReview | None = None
        self._epoch = now - (self.history.seconds or 0)
        self._figures: Metrics | None = None
        self.pace = 0.0
        """The seconds that an adapter takes on the slowest link, if a runtime measures them."""
        self._reported: dict[str, int] = {}
        if own := journal.latest.get(""):
            self._hold(own, now)
        self._open(now)

    @property
    def closing(self) -> bool:
        """Whether it has merged its last step."""
        return self.step.number > self.history.start.rounds

    def task(self) -> Task | None:
        """What to train now, if anything."""
        idle = self.step.trained is not None or self.agreement.done
        return None if idle else self.task_at(self.step.number)

    def task_at(self, step: int) -> Task:
        history = self.history
        model, flat = history.store.get(history.model), self.config.rule.flat
        return Task(history.start.run, step, history.model, model, flat, step, step)

    def memory(self) -> Memory | None:
        own = self.buffer.held.get(self.name)
        return Memory(*map(self.history.store.get, (own.base, own.payload))) if own else None

    def update_of(self, name: str) -> Update:
        return Update(held := self.buffer.held[name], self.history.store.get(held.payload))

    def with_data(self, message: Message) -> Message:
        """A message from the outbox, whole."""
        if isinstance(message, Update | Blob) and not message.data:
            return replace(message, data=self.history.store.get(message.name))
        return message

    def trained(self, task: Task, payload: bytes, now: float, figures: Metrics | None) -> None:
        if task.round == self.step.number and not self.agreement.done:
            self._publish(lengthened(self.history, self.config.rule, payload), now)
            self._figures = figures

    def request(self) -> ReviewRequest | None:
        """What to review now, if anything."""
        return self.peer_review.request() if self.peer_review and not self.agreement.done else None

    def judged(self, request: ReviewRequest, verdict: Verdict, now: float) -> None:
        if self.peer_review and self.peer_review.step == request.number and not self.agreement.done:
            self.anti_entropy.send(
                self.step.neighbours, self.peer_review.judged(request, verdict), now
            )

    def expects(self, message: Message) -> bool:
        """Whether a message's data is worth reading, going by its header."""
        match message:
            case _ if self.agreement.done:
                return False
            case Update(sent) if sent.phase in STAGES:
                return self.membership.observe(sent) and bool(
                    self.peer_review and self.peer_review.step == sent.sequence
                )
            case Update(sent):
                source = self.closing or sent.organisation in self.step.neighbours
                timely = self.step.number <= sent.sequence <= self.history.start.rounds + 1
                valid = self.membership.observe(sent) and self.membership.counts(sent.organisation)
                return valid and source and timely and not sent.phase and self.buffer.is_new(sent)
            case Blob(name):
                return name in self.agreement.missing()
            case RosterNews(version):
                return version > self.membership.directory.version
        return True

    def receive(self, sender: str, message: Message, now: float) -> None:
        """``sender`` is whom the link proves. Raises ``RefusedError`` if that one is at fault."""
        if not self.membership.counts(sender):
            raise RefusedError("its sender is not in the roster, or is evicted")
        self.anti_entropy.heard[sender] = now
        if isinstance(message, Status):
            self._take_status(sender, message, now)
        elif self.expects(message):
            self._take(message, now)

    def tick(self, now: float) -> None:
        self._keep_step()
        while self.is_ready(now):
            self._merge(now)
        if self.peer_review and not self.agreement.done:
            quiet = _QUIET_RETRIES * self._retry + self._slack
            self.peer_review.wait(now, self.config.deadline, quiet)
            if not self.peer_review.session.waiting:
                self._keep(now)
        self.agreement.patience = 2 * self._retry + self._slack
        self.agreement.advance(now, self._fresh() if self.closing else None)
        self.anti_entropy.ask(self.step, self._status(), now)

    def is_ready(self, now: float) -> bool:
        """Whether ``tick`` would merge."""
        step = self.step
        if self.closing or self.peer_review or self.agreement.done or step.trained is None:
            return False
        dead = self.history.rounds[-1].silent if self.history.rounds else []
        gone = {name for name in dead if self.anti_entropy.heard.get(name, -1) < step.opened}
        # Of one with no link, others' receipts are the only sign of life, and they lag.
        gone -= {name for name, seen in self._reported.items() if seen >= step.number - 2}
        grace, fresh = max(3 * self._retry, step.trained - step.opened), self._fresh()
        expected, scheduler = {*step.neighbours} - gone, self.scheduler
        if not scheduler.is_due(step.trained, now, fresh, expected, grace):
            return False
        latest = min(scheduler.until + self._slack, step.trained + self.config.deadline)
        return now >= latest or expected <= fresh.keys()

    @property
    def _slack(self) -> float:
        """What each wait allows for transfers: a neighbour's last download, and then its upload."""
        return min(2 * self.pace, self.config.deadline)

    def _open(self, now: float) -> None:
        number = self.history.rounds_done + 1
        self.step, self._known = Step(number, [], now), object()
        self._keep_step()
        if self._journal.find("", number):
            self.step.trained = now
        elif self.closing and not self.agreement.done:
            self._publish(self.history.store.get(self.history.model), now)

    def _keep_step(self) -> None:
        """Follow the roster and the evictions. An eviction is proven, so it lowers ``f``."""
        membership, step = self.membership, self.step
        if self._known == (known := (membership.directory.version, len(membership.proofs))):
            return
        self._known, names = known, membership.directory.names
        drawn = []
        if self.name in names:
            others = [name for name in names if name != self.name]
            drawn = (
                others
                if self.closing
                else self.config.topology.neighbours(self.name, names, step.number)
            )
        counted, config = [name for name in drawn if membership.counts(name)], self.config
        f = max(0, local_f(config.rule, len(drawn) + 1, len(names)) - len(drawn) + len(counted))
        held = () if self.closing else self.history.quarantined().intersection(counted)
        schedule = Schedule(mode="gossip", deadline=config.deadline)
        self.scheduler = Scheduler(schedule, replace(config.rule, f=f), len(counted) + 1, (), held)
        step.neighbours = list(filter(self.scheduler.asks, counted))
        for name, update in list(self.buffer.held.items()):
            stays = name in step.neighbours and membership.directory.is_genuine(update)
            if not (stays or name == self.name):
                del self.buffer.held[name]

    def _publish(self, payload: bytes, now: float) -> None:
        stored = self._journal.sign_once(
            "", self.step.number, digest(payload), self.history.model, [payload]
        )
        self._hold(stored.envelope, now)
        self.step.trained = now

    def _hold(self, update: Envelope, now: float) -> None:
        self.anti_entropy.send(self.buffer.put(update), Update(update), now)

    def _fresh(self) -> dict[str, Envelope]:
        held = self.buffer.held.items()
        return {name: each for name, each in held if each.sequence >= self.step.number}

    def _merge(self, now: float) -> None:
        step, fresh, config, history = self.step, self._fresh(), self.config, self.history
        f, everyone = self.scheduler.rule.f or 0, self.membership.directory.keys
        rule, reviews = gossip_defence(
            config.defence, config.topology.settings, config.rule, len(everyone)
        )
        # It moves to the latest step that f + 1 neighbours have signed, and so an honest one has.
        ahead = sorted((u.sequence for n, u in fresh.items() if n != self.name), reverse=True)
        reached = max([step.number, *ahead[f : f + 1]])
        if (behind := reached > step.number) and rule.needs_reference:
            rule = chain.rule(filters=rule.filters)  # near its own model, it would never catch up
        self._round = merge = RecordedRound(history, replace(rule, f=f), self.name)
        for name, update in fresh.items():
            merge.admit(name, update, history.store.get(update.payload))
        own = merge.updates.get(self.name) if rule.needs_reference else None
        merge.pipeline.reference = decode(history.store.get(own.payload)) if own else None
        invalid = "The peer's own update is not valid, and the rule starts from it."
        # Eviction leaves the number of verdicts that a claim needs as it was.
        whole = replace(rule, f=rule.tolerated(len(everyone)))
        policy = ReviewPolicy(history, config.defence, whole, None) if reviews else None
        merge.close(
            seeds.derive(config.topology.secret, "mix", step.number),
            None if behind else policy,
            {name: keys for name, keys in everyone.items() if self.membership.counts(name)},
            shortfall=invalid if rule.needs_reference and not own else None,
            silent=[name for name in step.neighbours if name not in fresh],
            progress=min(reached, history.start.rounds),
        )
        if merge.session:
            self.peer_review = PeerReview(self._journal, merge.session, step.number, now)
        else:
            self._keep(now)

    def _keep(self, now: float) -> None:
        decision = self._round.conclude()
        more = {"seconds": now - self._epoch, "reported": self._figures}
        self._journal.keep(decision.record.model_copy(update=more), *decision.objects)
        self._figures, self.peer_review = None, None
        del self._round, decision
        memory.release(self.size_limit // 2)
        self._open(now)

    def _take(self, message: Message, now: float) -> None:
        match message:
            case Update(envelope, data):
                if digest(data) != envelope.payload:
                    raise RefusedError("the payload is not the one that was signed")
                if not envelope.phase:
                    self.history.store.put(envelope.payload, data)
                    self._hold(envelope, now)
                elif self.peer_review:
                    self.peer_review.take(message)
            case Blob(name, data):
                self.agreement.take_adapter(name, data)
            case RosterNews():
                self.membership.take_news(message)
            case Proof():
                self.membership.take_proof(message)
            case Proposal(envelopes):
                if self.closing and self.membership.observe(envelopes[0]):
                    self.agreement.take_proposal(message)
            case Certificate():
                self.agreement.take_certificate(message)

    def _take_status(self, sender: str, status: Status, now: float) -> None:
        merged = self.history.rounds[-1].updates if self.history.rounds else {}
        for receipt in () if self.agreement.done else status.receipts:
            # Junk can push anything out of the detector's memory, but not out of the peer's.
            held = self.buffer.held.get(receipt.organisation)
            for known in filter(None, [merged.get(receipt.organisation), held]):
                self.membership.observe(known)
            if self.membership.observe(receipt):
                self.agreement.take_vote(receipt)
                if (
                    name := receipt.organisation
                ) in self.anti_entropy.unlinked and not receipt.phase:
                    self._reported[name] = max(receipt.sequence, self._reported.get(name, 0))
        if self.peer_review and status.hearing == self.peer_review.step:
            self.peer_review.present[sender] = now
        self.anti_entropy.answer(sender, status, self._status(), now)

    def _status(self) -> Status:
        closed = self.closing or self.agreement.done
        return Status(
            roster=self.membership.directory.version,
            evicted=sorted(self.membership.proofs),
            receipts=self.agreement.votes(),
            standing=self.agreement.standing() if closed else None,
            hearing=self.peer_review.step if self.peer_review else 0,
        )
