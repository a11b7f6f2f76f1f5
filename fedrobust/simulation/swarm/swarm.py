"""Every honest peer, moved by one queue of events."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice

from fedrobust import seeds
from fedrobust.federation.member import Memory, Task
from fedrobust.federation.review.papers import Docket, sealed
from fedrobust.gossip import codec
from fedrobust.gossip.messages import Update
from fedrobust.gossip.panel import Panel
from fedrobust.gossip.peer import Peer, Terms
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Start, Verdict
from fedrobust.membership.envelope import unframe
from fedrobust.simulation.crew import Crew, member_key
from fedrobust.simulation.setup import Setup
from fedrobust.simulation.swarm.host import Host
from fedrobust.simulation.swarm.identities import directory_of, masks, topology_of
from fedrobust.simulation.swarm.raid import Raid
from fedrobust.simulation.swarm.scratch import Scratch
from fedrobust.simulation.swarm.weather import Weather
from fedrobust.simulation.timetable import Timetable

Train = Callable[[str, Task, Memory | None], bytes]
Judge = Callable[[str, Docket], Verdict | None]


class Swarm:
    """Given what ``train`` and ``judge`` return, all that happens follows from the seed."""

    def __init__(
        self, setup: Setup, crew: Crew, start: Start, store: Scratch, train: Train, judge: Judge
    ) -> None:
        self._setup, self._crew, self._train, scenario = setup, crew, train, setup.scenario
        self._judge = judge
        self._run, self._masks = start.run, masks(setup)
        self.directory = directory_of(setup, self._masks)
        self.weather = Weather(scenario, setup.cast.honest)
        self._timetable = Timetable(scenario, setup.cast, 0)
        self.sent, self.turned_away = 0, Counter[str]()
        self._signed: defaultdict[int, dict[str, Update]] = defaultdict(dict)
        self._tasks: dict[int, Task] = {}
        self._lies: dict[tuple[str, str, int], bytes] = {}
        self._raids: dict[int, Raid] = {}
        self.hosts: dict[str, Host] = {}
        for name in setup.cast.honest:
            review = scenario.defence if scenario.defence.review else None
            terms = Terms(setup.rule, topology_of(setup, name), scenario.schedule.deadline, review)
            key, history = member_key(scenario.seed, name), History(store, start, [""])
            self.hosts[name] = host = Host(name, key, history, self.directory, terms)
            self.weather.after(0, partial(self._boot, host))

    def run_until(self, reached: Callable[[Host], bool], latest: float) -> None:
        """Until every honest peer has ``reached`` something, or the clock is at ``latest``."""
        behind = list(self.hosts.values())

        def finished() -> bool:
            while behind and reached(behind[-1]):
                behind.pop()
            return not behind or self.weather.now > latest

        self.weather.run_until(finished)
        done = min(host.history.rounds_done for host in self.hosts.values())
        for step in [step for step in self._signed if step < done]:
            for held in (self._signed, self._tasks, self._raids):
                held.pop(step, None)

    def _boot(self, host: Host) -> None:
        host.boot(self.weather.now)
        self._beat(host, host.peer)

    def _beat(self, host: Host, peer: Peer | None) -> None:
        if host.peer is peer:
            self._move(host)
            self.weather.after(self._setup.scenario.gossip.retry, partial(self._beat, host, peer))

    def _move(self, host: Host) -> None:
        if (peer := host.peer) is None:
            return
        now = self.weather.now
        if self._masks and host.raided != peer.step.number and self._may_raid(peer, now):
            self._raid(host, peer)
        peer.tick(now)
        while peer.panel and self._heard(host, peer, peer.panel):
            peer.tick(now)
        for name, message in peer.courier.outbox:
            chunks = list(codec.chunks(self._run, message))
            self.sent += (size := sum(map(len, chunks)))
            if name in self.hosts:
                self.weather.carry(
                    host.name, name, size, partial(self._arrive, host.name, name, chunks)
                )
        peer.courier.outbox.clear()
        if host.training != peer.step.number and (task := peer.task()):
            self._begin(host, peer, task)

    def _heard(self, host: Host, peer: Peer, panel: Panel) -> bool:
        """Whether the peer, or an attacker that it awaits, gave a verdict. It takes no time."""
        if (docket := peer.docket()) and (verdict := self._judge(host.name, docket)):
            peer.judged(docket, verdict, self.weather.now)
            return True
        awaited = panel.waiting
        for mask in (mask for mask in self._masks if mask.name in awaited and not mask.node):
            docket = panel.docket_of(mask.name)
            if (key := (mask.name, docket.stage, docket.number)) not in self._lies:  # one for all
                verdict = self._judge(mask.owner, docket)
                self._lies[key] = (
                    sealed(verdict, docket, self._run, mask.name, mask.key) if verdict else b""
                )
            if self._lies[key]:
                lie = Update(*unframe(self._lies[key], [mask.key.public]))
                host.deliver(mask.name, codec.chunks(self._run, lie), self.weather.now)
        return panel.waiting != awaited

    def _arrive(self, sender: str, name: str, chunks: list[bytes]) -> None:
        self.hosts[name].deliver(sender, chunks, self.weather.now)
        self._move(self.hosts[name])

    def _begin(self, host: Host, peer: Peer, task: Task) -> None:
        scenario, host.training = self._setup.scenario, task.round
        seconds = self._timetable.seconds(host.name, task.round - 1)
        draws = seeds.generator(scenario.seed, "churn", host.name, repr(self.weather.now))
        luck, when = draws.random(2).tolist()
        if luck < scenario.gossip.churn:  # it may fall while it trains, or while it waits
            self.weather.after(1.1 * when * seconds, partial(self._crash, host, peer))
        self.weather.after(seconds, partial(self._end, host, peer, task))

    def _end(self, host: Host, peer: Peer, task: Task) -> None:
        if host.peer is peer and not peer.agreement.done:
            peer.trained(task, self._train(host.name, task, peer.memory()), self.weather.now, None)
            self._tasks.setdefault(task.round, task)
            self._signed[task.round][host.name] = peer.shelf.held[host.name]
            self._move(host)

    def _crash(self, host: Host, peer: Peer) -> None:
        if host.peer is peer:
            host.peer = None
            self.weather.after(self._setup.scenario.gossip.downtime, partial(self._boot, host))

    def _may_raid(self, peer: Peer, now: float) -> bool:
        """Attackers wait to see every honest update that their victim will, unless they hurry."""
        if peer.step.trained is None:
            return False
        seen, scenario = len(self._signed[peer.step.number]), self._setup.scenario
        hurried = peer.step.needed(peer.terms.rule) - len(self._setup.cast.poisoned)
        enough = seen >= (hurried if scenario.attack.fastest else len(self.hosts))
        overdue = now > peer.step.trained + (peer.step.trained - peer.step.opened)
        return peer.closing or enough or overdue or peer.is_ready(now)

    def _raid(self, host: Host, peer: Peer) -> None:
        """Their closing updates are those of their last step."""
        host.raided, step = peer.step.number, min(peer.step.number, self._setup.scenario.rounds)
        if step not in self._raids and step in self._tasks:
            task, seen = self._tasks[step], self._signed[step]
            self._raids[step] = Raid(self._setup, self._crew, self._masks, task, seen)
        for each in self._raids[step].against(peer) if step in self._raids else ():
            chunks = islice(codec.chunks(self._run, each.update), None if each.finishes else 1)
            if cause := host.deliver(each.sender, chunks, self.weather.now):
                self.turned_away[cause] += 1
