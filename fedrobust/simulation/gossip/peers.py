"""Every honest peer on a simulated machine of its own, moved by one queue of events."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from fedrobust import seeds
from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Signer, digest, unframe
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Record, Round, Verdict
from fedrobust.ledger.store import Store
from fedrobust.member.tasks import Memory, Task
from fedrobust.review.messages import ReviewRequest, sealed
from fedrobust.runtimes.gossip.journal import Journal
from fedrobust.runtimes.gossip.membership import Directory
from fedrobust.runtimes.gossip.messages import Message, Update
from fedrobust.runtimes.gossip.peer import Peer, PeerConfig
from fedrobust.runtimes.gossip.review import PeerReview
from fedrobust.runtimes.gossip.transport import codec
from fedrobust.runtimes.gossip.transport.link import RateLimiter
from fedrobust.simulation.gossip.adversary import GossipAdversary
from fedrobust.simulation.gossip.identities import directory_of, identities, topology_of
from fedrobust.simulation.members.simulated import SimulatedMembers, member_key
from fedrobust.simulation.network.clock import LatencyModel, SimulatedNetwork
from fedrobust.simulation.scenario.setup import Setup

Train = Callable[[str, Task, Memory | None], bytes]
Judge = Callable[[str, ReviewRequest], Verdict | None]


class MemoryStore(Store):
    """All peers share one, so an adapter that many hold is held once."""

    def __init__(self, backing: Store) -> None:
        super().__init__(backing.folder)
        self.objects: dict[str, bytes] = {}

    def append(self, previous: str, record: Record, objects: Iterable[bytes], key: Signer) -> str:
        for content in objects:
            self.put(digest(content), content)
        return ""

    def put(self, name: str, content: bytes) -> None:
        self.objects.setdefault(name, content)

    def has(self, name: str) -> bool:
        return name in self.objects or super().has(name)

    def get(self, name: str) -> bytes:
        return self.objects.get(name) or super().get(name)

    def forget(self, names: Iterable[str]) -> None:
        """Drop what is now on disk."""
        for name in names:
            self.objects.pop(name, None)


@dataclass
class ResumedHistory(History):
    """A simulated peer's ledger. Where it repeats a ``stored`` merge, that one stands."""

    stored: History | None = None

    def append(self, record: Record, objects: Iterable[bytes], key: Signer) -> None:
        if isinstance(record, Round) and self.stored:
            record = next((r for r in self.stored.rounds if r.number == record.number), record)
        super().append(record, objects, key)


class Host:
    """A simulated peer's machine. Its ledger outlives a crash."""

    def __init__(
        self, name: str, key: Signer, history: History, directory: Directory, config: PeerConfig
    ) -> None:
        self.name, self.history, self.config = name, history, config
        self._key, self._directory = key, directory
        self.peer: Peer | None = None
        self.training = 0
        """The step whose training is under way."""
        self.attacked = 0
        """The last step in which the attackers sent to it."""

    def boot(self, now: float) -> None:
        journal = Journal(self.history, self.name, 0, self._key)
        self.peer = Peer(journal, self._directory, self.config, now)
        self._limiter, self.training, self.attacked = RateLimiter(self.peer.size_limit), 0, 0

    def deliver(self, sender: str, chunks: Iterable[bytes], now: float) -> str | None:
        """What a link does. Returns why it was turned away. A stalled stream keeps its slot."""
        if (peer := self.peer) is None:
            return None
        try:
            if not peer.membership.counts(sender):
                raise RefusedError("its sender is not in the roster, or is evicted")
            self._limiter.charge(sender, len(first := next(rest := iter(chunks))), now)
            message, left = codec.read_header(self.history.start.run, first)
            assert isinstance(message, Message), "simulated links carry whole messages"
            pieces = []
            if left:
                deadline = self._limiter.open(sender, message, left, now)
                wanted = peer.expects(message)
                for raw in rest:
                    pieces.append(codec.read_data(raw, left))
                    left -= len(pieces[-1])
                if left:
                    raise RefusedError("its data did not come in time")
                self._limiter.close(sender, deadline)
                if not wanted:
                    return "an update that is old, repeated, forged or not from a neighbour"
            peer.receive(sender, codec.completed(message, pieces), now)
        except RefusedError as refusal:
            return str(refusal)
        return None


class SimulatedPeers:
    """Given what ``train`` and ``judge`` return, all that happens follows from the seed."""

    def __init__(
        self,
        setup: Setup,
        simulated: SimulatedMembers,
        history: History,
        store: MemoryStore,
        train: Train,
        judge: Judge,
    ) -> None:
        self._setup = setup
        self._simulated = simulated
        self._train = train
        scenario = setup.scenario
        self._judge, start, ledgers = judge, history.start, history.ledgers()
        self._run, self._identities = start.run, identities(setup)
        self.directory = directory_of(setup, self._identities)
        self.network = SimulatedNetwork(scenario, setup.datasets.honest)
        self._latency = LatencyModel(scenario, setup.datasets, 0)
        self.sent, self.turned_away = 0, Counter[str]()
        self._signed: defaultdict[int, dict[str, Update]] = defaultdict(dict)
        self._tasks: dict[int, Task] = {}
        self._lies: dict[tuple[str, str, int], bytes] = {}
        self._adversaries: dict[int, GossipAdversary] = {}
        self.hosts: dict[str, Host] = {}
        for name in setup.datasets.honest:
            config = PeerConfig(
                setup.rule, topology_of(setup, name), scenario.schedule.deadline, scenario.defence
            )
            key = member_key(scenario.seed, name)
            history = ResumedHistory(store, start, [""], stored=ledgers.get(name))
            self.hosts[name] = host = Host(name, key, history, self.directory, config)
            self.network.after(0, partial(self._boot, host))

    def run_until(self, reached: Callable[[Host], bool], latest: float) -> None:
        """Until every honest peer has ``reached`` something, or the clock is at ``latest``."""
        behind = list(self.hosts.values())

        def finished() -> bool:
            while behind and reached(behind[-1]):
                behind.pop()
            return not behind or self.network.now > latest

        self.network.run_until(finished)
        done = min(host.history.rounds_done for host in self.hosts.values())
        for step in [step for step in self._signed if step < done]:
            for held in (self._signed, self._tasks, self._adversaries):
                held.pop(step, None)

    def _boot(self, host: Host) -> None:
        host.boot(self.network.now)
        self._beat(host, host.peer)

    def _beat(self, host: Host, peer: Peer | None) -> None:
        if host.peer is peer:
            self._move(host)
            self.network.after(self._setup.scenario.gossip.retry, partial(self._beat, host, peer))

    def _move(self, host: Host) -> None:
        if (peer := host.peer) is None:
            return
        now = self.network.now
        if self._identities and host.attacked != peer.step.number and self._may_attack(peer, now):
            self._attack(host, peer)
        peer.tick(now)
        while peer.peer_review and self._heard(host, peer, peer.peer_review):
            peer.tick(now)
        for name, message in peer.anti_entropy.outbox:
            chunks = list(codec.chunks(self._run, peer.with_data(message)))
            self.sent += (size := sum(map(len, chunks)))
            if name in self.hosts:
                self.network.carry(
                    host.name, name, size, partial(self._arrive, host.name, name, chunks)
                )
        peer.anti_entropy.outbox.clear()
        if host.training != peer.step.number and (task := peer.task()):
            self._begin(host, peer, task)

    def _heard(self, host: Host, peer: Peer, peer_review: PeerReview) -> bool:
        """Whether the peer, or an attacker that it awaits, gave a verdict. It takes no time."""
        if (request := peer.request()) and (verdict := self._judge(host.name, request)):
            peer.judged(request, verdict, self.network.now)
            return True
        awaited = peer_review.session.waiting
        for identity in (
            identity
            for identity in self._identities
            if identity.name in awaited and not identity.node
        ):
            request = peer_review.session.request(identity.name)
            if (
                key := (identity.name, request.stage, request.number)
            ) not in self._lies:  # one for all
                verdict = self._judge(identity.owner, request)
                self._lies[key] = (
                    sealed(verdict, request, self._run, identity.name, identity.key)
                    if verdict
                    else b""
                )
            if self._lies[key]:
                lie = Update(*unframe(self._lies[key], [identity.key.public]))
                host.deliver(identity.name, codec.chunks(self._run, lie), self.network.now)
        return peer_review.session.waiting != awaited

    def _arrive(self, sender: str, name: str, chunks: list[bytes]) -> None:
        self.hosts[name].deliver(sender, chunks, self.network.now)
        self._move(self.hosts[name])

    def _begin(self, host: Host, peer: Peer, task: Task) -> None:
        scenario, host.training = self._setup.scenario, task.round
        seconds = self._latency.seconds(host.name, task.round - 1)
        draws = seeds.generator(scenario.seed, "churn", host.name, repr(self.network.now))
        luck, when = draws.random(2).tolist()
        if luck < scenario.gossip.churn:  # it may fall while it trains, or while it waits
            self.network.after(1.1 * when * seconds, partial(self._crash, host, peer))
        self.network.after(seconds, partial(self._end, host, peer, task))

    def _end(self, host: Host, peer: Peer, task: Task) -> None:
        if host.peer is peer and not peer.agreement.done:
            peer.trained(task, self._train(host.name, task, peer.memory()), self.network.now, None)
            self._tasks.setdefault(task.round, task)
            self._signed[task.round][host.name] = peer.update_of(host.name)
            self._move(host)

    def _crash(self, host: Host, peer: Peer) -> None:
        if host.peer is peer:
            host.peer = None
            self.network.after(self._setup.scenario.gossip.downtime, partial(self._boot, host))

    def _may_attack(self, peer: Peer, now: float) -> bool:
        """Attackers wait to see every honest update that their victim will, unless they hurry."""
        if peer.step.trained is None:
            return False
        seen, scenario = len(self._signed[peer.step.number]), self._setup.scenario
        hurried = peer.scheduler.needed - len(self._setup.datasets.poisoned)
        enough = seen >= (hurried if scenario.attack.fastest else len(self.hosts))
        overdue = now > peer.step.trained + (peer.step.trained - peer.step.opened)
        return peer.closing or enough or overdue or peer.is_ready(now)

    def _attack(self, host: Host, peer: Peer) -> None:
        """Their closing updates are those of their last step."""
        host.attacked, step = peer.step.number, min(peer.step.number, self._setup.scenario.rounds)
        if step not in self._adversaries and step in self._tasks:
            task, seen = self._tasks[step], self._signed[step]
            self._adversaries[step] = GossipAdversary(
                self._setup, self._simulated, self._identities, task, seen, peer
            )
        for each in self._adversaries[step].against(peer) if step in self._adversaries else ():
            chunks = islice(codec.chunks(self._run, each.update), None if each.finishes else 1)
            if cause := host.deliver(each.sender, chunks, self.network.now):
                self.turned_away[cause] += 1
