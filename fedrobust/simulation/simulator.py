"""Drive the coordinator and the members through a run, one stored merge at a time."""

from collections.abc import Mapping
from functools import cached_property, partial

from flwr.serverapp import Grid

from fedrobust.adapters.payload import Tensors, decode
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import FedrobustError
from fedrobust.federation.coordinator import Coordinator, Decision
from fedrobust.federation.member import Memory, Task
from fedrobust.federation.review.court import Court
from fedrobust.federation.review.hearing import Hearing
from fedrobust.federation.review.papers import sealed
from fedrobust.federation.settings import patience
from fedrobust.flower.messages import Responder, ask, reply_to
from fedrobust.ledger.records import Round
from fedrobust.simulation.adversary import Adversary
from fedrobust.simulation.arrivals import Arrivals
from fedrobust.simulation.driver import Driver
from fedrobust.simulation.grid import Node, VirtualGrid
from fedrobust.simulation.timetable import Timetable


class Simulator(Driver):
    """All that a merge needs comes from the ledger and the seed, so any merge can be the first."""

    def step(self, rule: Chain, grid: Grid | None = None) -> Round:
        """Run and store the next merge. Honest members train on ``grid``, or else here."""
        coordinator, scenario = self._coordinator, self._setup.scenario
        before = self.history.rounds_done
        coordinator.swap(rule)
        task, reference = coordinator.current, None
        if rule.last[1].anchor == "reference":
            reference = self._crew.root(task.start, task.round, stage=task.stage)
        synchronous = scenario.schedule.mode == "sync"
        seconds, silent = self._round(grid, reference) if synchronous else self._buffer(reference)

        decision, every = coordinator.decide(reference, silent), scenario.evaluation.every
        if hearing := self._heard(decision, reference):
            decision = coordinator.ruled(decision, hearing, reference)
        done, metrics = decision.record.rounds_done, None
        if done >= scenario.rounds or (every and done // every > before // every):
            metrics = self._assessor.metrics(decode(decision.model))
        rollouts = self._crew.tallies(decision.record.updates)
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
        court = Court(self.history, defence) if defence.review else None
        counted = set(self.cast.honest) - set(self._setup.scenario.members.reviewers_only)
        made = Coordinator(
            self.history, schedule, self._setup.rule, keys, start.run, counted, court
        )
        for name in keys:
            made.take_offer(name, self._jury.offer(name, self._timetable.seconds(name, 0)))
        return made

    @cached_property
    def _timetable(self) -> Timetable:
        size = len(self.history.store.get(self.history.start.model))
        return Timetable(self._setup.scenario, self.cast, size)

    @cached_property
    def _arrivals(self) -> Arrivals:
        return Arrivals(self._coordinator, self._timetable)

    def _heard(self, decision: Decision, reference: Tensors | None) -> Hearing | None:
        hearing, run = self._coordinator.hear(decision, reference), self.history.start.run
        while hearing and (names := hearing.waiting):
            for place, name in enumerate(names):
                self._progress("Reviewing", place, len(names))
                docket, key = hearing.docket(name), self._crew.members[name].key
                if verdict := self._jury.verdict(name, docket):
                    hearing.receive(name, sealed(verdict, docket, run, name, key))
                else:
                    hearing.time_out([name])
        return hearing

    def _round(self, grid: Grid | None, reference: Tensors | None) -> tuple[float, list[str]]:
        """Ask everyone. Returns the time at which the round ends, and who was silent."""
        coordinator, deadline = self._coordinator, self._setup.scenario.schedule.deadline
        held = self.history.quarantined()
        asked = (name for name in self._timetable.trainers if name not in held)
        times = {name: self._timetable.seconds(name, coordinator.version) for name in asked}
        prompt = {name for name, seconds in times.items() if seconds <= deadline}
        honest = [name for name in self.cast.honest if name in prompt]
        for name in honest:
            coordinator.ask(name)
        self._train(honest, coordinator.current, grid)
        self._attack([name for name in self.cast.poisoned if name in prompt], reference)
        silent = [name for name in times if not coordinator.has_answered(name)]
        return (self.history.seconds or 0) + (deadline if silent else max(times.values())), silent

    def _buffer(self, reference: Tensors | None) -> tuple[float, list[str]]:
        """Fill the buffer. Attackers hold their slots until they have seen the others."""
        coordinator, arrivals = self._coordinator, self._arrivals
        waiting: list[str] = []
        silent: list[str] = []
        opened, until = arrivals.now, None
        while coordinator.answers < coordinator.wanted:
            if (name := arrivals.next(until)) in self.cast.poisoned:
                waiting.append(name)
            elif name is not None:
                self._train([name], coordinator.task_of(name), None)
                if not coordinator.has_answered(name):
                    arrivals.again(name)
            if name is None or coordinator.answers + len(waiting) >= coordinator.wanted:
                self._attack(waiting, reference)
                silent += [each for each in waiting if not coordinator.has_answered(each)]
                waiting = []
            enough = coordinator.answers + len(waiting) >= coordinator.needed
            if name is None and (enough or until is None):
                break
            until = (until or patience(opened, arrivals.now)) if enough else None
        return arrivals.now, silent

    def _train(self, names: list[str], task: Task, grid: Grid | None) -> None:
        places = {name: place for place, name in enumerate(names)}

        def respond(name: str, task: Task, memory: Memory | None) -> bytes:
            self._report(places[name])
            return self._crew.respond(name, task, memory)

        if grid is None:
            self._crew.train_ahead(names, task)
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

    def _attack(self, names: list[str], reference: Tensors | None) -> None:
        coordinator, attack = self._coordinator, self._setup.attack
        if not (names and attack):
            return
        task, rule = coordinator.current, coordinator.rule
        state = self.history.state_for(str(rule), task.round)
        seen = coordinator.admitted()
        adversary = Adversary(self._crew, names, task, seen, rule, state, reference)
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
