"""``Simulator``: a coordinator and its members on the virtual clock, one stored merge at a time."""

import heapq
import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial

from flwr.serverapp import Grid

from fedrobust.aggregation.chain import Chain
from fedrobust.errors import FedrobustError
from fedrobust.federation.coordinator import Coordinator
from fedrobust.flower.messages import Responder, ask, reply_to
from fedrobust.ledger.records import QUARANTINED, Round
from fedrobust.lora.state_dicts import decode
from fedrobust.member.tasks import Memory, Task
from fedrobust.review.messages import sealed
from fedrobust.review.session import ReviewSession
from fedrobust.simulation.driver import Driver
from fedrobust.simulation.members.adversary import Adversary
from fedrobust.simulation.network.clock import LatencyModel
from fedrobust.simulation.network.grid import Node, VirtualGrid
from fedrobust.training import devices


class Arrivals:
    """Whose answer comes next in an asynchronous run.

    A member gets its next task at the merge that takes its answer, or at once if it was late.
    So the ledger and the latencies are enough to tell what everyone is working on.
    """

    def __init__(self, coordinator: Coordinator, latency: LatencyModel) -> None:
        self._coordinator, self._latency = coordinator, latency
        self._due: dict[str, tuple[float, int]] = {}
        self._queue: list[tuple[float, str]] = []
        self._dispatch(latency.trainers, 0, 0.0)
        for record in coordinator.history.rounds:
            for name in (refusal.member for refusal in record.refusals if not refusal.faulty):
                self._dispatch([name], record.number - 1, self._due[name][0])
            self.merged(record)
        self._queue = sorted((time, name) for name, (time, _) in self._due.items())
        self.now = coordinator.history.seconds or 0.0

    def next(self, until: float) -> str | None:
        """Move the clock to ``until``, or to an earlier answer, which is then expected."""
        if not self._queue or self._queue[0][0] > until:
            self.now = until if math.isfinite(until) else self.now
            return None
        self.now, name = heapq.heappop(self._queue)
        self._coordinator.recall(name, self._due[name][1])
        return name

    @property
    def expected(self) -> Iterable[str]:
        return (name for _, name in self._queue)

    def again(self, name: str) -> None:
        self._dispatch([name], self._coordinator.version, self.now)

    def merged(self, record: Round) -> None:
        faulty = (refusal.member for refusal in record.refusals if refusal.faulty)
        names = [*record.updates, *faulty, *record.silent]
        self._dispatch(names, record.number, record.seconds or 0.0)

    def _dispatch(self, names: Iterable[str], version: int, now: float) -> None:
        for name in names:
            self._due[name] = now + self._latency.seconds(name, version), version
            heapq.heappush(self._queue, (self._due[name][0], name))


class Simulator(Driver):
    """All that a merge needs comes from the ledger and the seed, so any merge can be the first."""

    def step(self, rule: Chain, grid: Grid | None = None) -> Round:
        """Run and store the next merge. Honest members train on ``grid``, or else here."""
        coordinator, scenario = self._coordinator, self._setup.scenario
        before = self.history.rounds_done
        coordinator.swap(rule)
        task = coordinator.current
        if rule.needs_reference:
            coordinator.round.pipeline.reference = self._simulated.root(
                task.start, task.round, stage=task.stage
            )
        synchronous, every = scenario.schedule.mode == "sync", scenario.evaluation.every
        seconds, silent = self._round(grid) if synchronous else self._buffer()
        coordinator.close(silent)
        if session := coordinator.round.session:
            self._review(session)
        decision = coordinator.round.conclude()
        done, metrics = decision.record.rounds_done, None
        if done >= scenario.rounds or (every and done // every > before // every):
            metrics = self._evaluator.metrics(decode(decision.model))
        rollouts = self._simulated.tallies(decision.record.updates)
        record = coordinator.commit(
            decision, self._key, metrics=metrics, seconds=seconds, rollouts=rollouts
        )
        if not synchronous:
            self._arrivals.merged(record)
        self._report(0)
        return record

    def conclude(self) -> None:
        """The last merge is the result."""

    @cached_property
    def _coordinator(self) -> Coordinator:
        start, schedule = self.history.start, self._setup.scenario.schedule
        keys = {member.name: [member.key] for member in start.members if member.key}
        defence = self._setup.scenario.defence
        counted = set(self.datasets.honest) - set(self._setup.scenario.members.reviewers_only)
        device = devices.merging_on(self._setup.scenario.model.device)
        made = Coordinator(
            self.history, schedule, self._setup.rule, keys, start.run, counted, defence, device
        )
        for name in keys:
            made.take_capabilities(
                name, self._reviewers.capabilities(name, self._latency.seconds(name, 0))
            )
        return made

    @cached_property
    def _latency(self) -> LatencyModel:
        size = len(self.history.store.get(self.history.start.model))
        return LatencyModel(self._setup.scenario, self.datasets, size)

    @cached_property
    def _arrivals(self) -> Arrivals:
        return Arrivals(self._coordinator, self._latency)

    def _review(self, session: ReviewSession) -> None:
        while names := session.waiting:
            for place, name in enumerate(names):
                self._progress("Reviewing", place, len(names))
                request, key = session.request(name), self._simulated.members[name].key
                if verdict := self._reviewers.verdict(name, request):
                    session.receive(
                        name, sealed(verdict, request, self.history.start.run, name, key)
                    )
                else:
                    session.time_out([name])

    def _round(self, grid: Grid | None) -> tuple[float, list[str]]:
        """Returns the time at which a synchronous round ends, and who was silent."""
        coordinator, deadline = self._coordinator, self._setup.scenario.schedule.deadline
        asked = filter(coordinator.scheduler.asks, self._latency.trainers)
        times = {name: self._latency.seconds(name, coordinator.version) for name in asked}
        prompt = {name for name, seconds in times.items() if seconds <= deadline}
        honest = [name for name in self.datasets.honest if name in prompt]
        for name in honest:
            coordinator.ask(name)
        self._train(honest, coordinator.current, grid)
        self._attack([name for name in self.datasets.poisoned if name in prompt])
        silent = [name for name in times if not coordinator.has_answered(name)]
        return (self.history.seconds or 0) + (deadline if silent else max(times.values())), silent

    def _buffer(self) -> tuple[float, list[str]]:
        """Likewise for a buffer. Attackers hold their slots until they have seen the others."""
        coordinator = self._coordinator
        arrivals = self._arrivals
        scheduler = self._coordinator.scheduler
        opened, waiting, silent = arrivals.now, list[str](), list[str]()
        while True:
            answered = coordinator.answered.union(waiting)
            due = scheduler.is_due(opened, arrivals.now, answered, arrivals.expected)
            if due or not any(arrivals.expected):
                if not waiting:
                    return arrivals.now, silent
                self._attack(waiting)
                silent += [name for name in waiting if not coordinator.has_answered(name)]
                waiting = []
            elif (name := arrivals.next(scheduler.until)) is None:
                continue
            elif not scheduler.asks(name):
                silent.append(name)
            elif name in self.datasets.poisoned:
                waiting.append(name)
            else:
                self._train([name], coordinator.task_of(name), None)
                if not coordinator.has_answered(name):
                    arrivals.again(name)

    def _train(self, names: list[str], task: Task, grid: Grid | None) -> None:
        places = {name: place for place, name in enumerate(names)}

        def respond(name: str, task: Task, memory: Memory | None) -> bytes:
            self._report(places[name])
            return self._simulated.respond(name, task, memory)

        if grid is None:
            self._simulated.train_ahead(names, task)
            replies = _locally(names, respond, task, self._memories(names))
        else:
            nodes = dict(zip(names, sorted(grid.get_node_ids()), strict=False))
            replies = dict(ask(grid, nodes, task, self._memories(names), None))
        if len(replies) < len(names):
            raise FedrobustError(
                f"A Ray worker failed in round {task.round}; its error is above. "
                "Earlier rounds are stored. Run the same command again to resume."
            )
        for name, data in replies.items():
            self._coordinator.receive(name, data)

    def _attack(self, names: list[str]) -> None:
        coordinator, attack = self._coordinator, self._setup.attack
        if not (names and attack):
            return
        task = coordinator.current
        held = dict.fromkeys(coordinator.scheduler.quarantined, QUARANTINED)
        adversary = Adversary(self._simulated, names, task, coordinator.round.pipeline, held)
        frames = adversary.frames(attack, self._setup.scenario.seed)
        for name, data in _locally(names, lambda name, *_: frames[name], task, {}).items():
            coordinator.ask(name)
            coordinator.receive(name, data)

    def _memories(self, names: list[str]) -> dict[str, Memory]:
        get, momentum = self.history.store.get, self._setup.scenario.train.momentum
        merged = self._coordinator.merged
        last = {name: merged[name] for name in names if momentum and name in merged}
        return {name: Memory(get(sent.base), get(sent.payload)) for name, sent in last.items()}


def _locally(
    names: list[str], respond: Responder, task: Task, memories: Mapping[str, Memory]
) -> dict[str, bytes]:
    nodes = {name: number for number, name in enumerate(names, 2)}  # Flower's server is node 1
    grid = VirtualGrid(dict.fromkeys(nodes.values(), Node(partial(reply_to, respond=respond))))
    return dict(ask(grid, nodes, task, memories, None))
