"""``ServerRounds``: rounds through a coordinator, synchronous or not, on a virtual clock.

The coordinator is the one that a real server uses. All that a merge needs comes from the ledger
and the seed, so a run can resume at any merge.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from flwr.serverapp import Grid

from fedrobust.aggregation.chain import Chain
from fedrobust.errors import FedrobustError
from fedrobust.federation.coordinator import Coordinator
from fedrobust.flower.messages import ask, reply_to
from fedrobust.ledger.records import QUARANTINED, Round
from fedrobust.lora.state_dicts import decode
from fedrobust.member.tasks import LastUpdate, Task
from fedrobust.review.messages import sign_verdict
from fedrobust.review.session import ReviewSession
from fedrobust.simulation.members.adversary import Adversary, signed_attack
from fedrobust.simulation.network.arrivals import Arrivals
from fedrobust.simulation.network.clock import LatencyModel
from fedrobust.simulation.network.grid import Node, VirtualGrid
from fedrobust.simulation.run import Run
from fedrobust.simulation.second_server import SimulatedSecondServer

_FIRST_NODE_ID = 2  # Flower's server is node 1


class _Collection(NamedTuple):
    """How the collection of one merge's updates ended."""

    seconds: float
    """The time on the virtual clock."""
    silent: list[str]
    """The members that gave no answer."""


class ServerRounds:
    """Runs a coordinator and its members, one stored merge at a time."""

    def __init__(self, run: Run) -> None:
        self.run = run
        model_bytes = len(run.history.store.get(run.history.start.model))
        self._latency = LatencyModel(run.scenario, run.datasets, model_bytes)
        self._second_server = None
        if run.scenario.privacy.hide_updates:
            self._second_server = SimulatedSecondServer(run.history, run.scenario.seed)
        self._coordinator = _make_coordinator(run, self._latency, self._second_server)
        self._arrivals: Arrivals | None = None
        if run.scenario.schedule.mode != "sync":
            self._arrivals = Arrivals(self._coordinator, self._latency)

    def step(self, rule: Chain, ray_grid: Grid | None = None) -> Round:
        """Run and store the next merge. Honest members train on ``ray_grid``, or else here."""
        run, coordinator = self.run, self._coordinator
        coordinator.swap_rule(rule)
        if rule.needs_reference:  # the coordinator trains on its own rows, to compare updates with
            task = coordinator.latest_task
            reference = run.members.root(task.start, task.round, stage=task.stage)
            coordinator.round.pipeline.reference = reference

        if self._arrivals is None:
            collection = self._collect_round(ray_grid)
        else:
            collection = self._collect_buffer(self._arrivals)

        coordinator.close(collection.silent)
        if coordinator.round.session:
            self._review(coordinator.round.session)
        decision = coordinator.round.conclude()

        metrics = None
        if self._is_evaluation_due(decision.record.rounds_done):
            metrics = run.evaluator.metrics(decode(decision.model))
        rollouts = run.members.rollout_tallies(decision.record.updates)
        record = coordinator.commit(
            decision, run.key, metrics=metrics, seconds=collection.seconds, rollouts=rollouts
        )
        if self._arrivals is not None:
            self._arrivals.assign_after_merge(record)
        run.report_training(0)
        return record

    def _collect_round(self, ray_grid: Grid | None) -> _Collection:
        """Collect a synchronous round's updates. Members that miss the deadline do not train."""
        run, coordinator = self.run, self._coordinator
        deadline = run.scenario.schedule.deadline
        seconds_taken = {
            name: self._latency.seconds(name, coordinator.version)
            for name in coordinator.choose_trainers()
        }
        in_time = {name for name, seconds in seconds_taken.items() if seconds <= deadline}

        honest = [name for name in run.datasets.honest if name in in_time]
        for name in honest:
            coordinator.ask(name)
        self._train(honest, coordinator.latest_task, ray_grid)
        self._attack([name for name in run.datasets.poisoned if name in in_time])

        silent = [name for name in seconds_taken if not coordinator.has_answered(name)]
        duration = deadline if silent else max(seconds_taken.values())
        return _Collection((run.history.seconds or 0) + duration, silent)

    def _collect_buffer(self, arrivals: Arrivals) -> _Collection:
        """Collect asynchronous updates in the order of their arrival, until a merge is due.

        An attacker holds its place in the buffer, and sends only when it has seen the others.
        """
        coordinator = self._coordinator
        scheduler = coordinator.scheduler
        opened = arrivals.now
        waiting_attackers: list[str] = []
        silent: list[str] = []
        while True:
            answered = coordinator.answered.union(waiting_attackers)
            is_due = scheduler.is_due(opened, arrivals.now, answered, arrivals.expected)
            if is_due or not any(arrivals.expected):
                if not waiting_attackers:
                    return _Collection(arrivals.now, silent)
                # An attacker that sends nothing frees its place, so the merge may not be due yet.
                self._attack(waiting_attackers)
                silent += [name for name in waiting_attackers if not coordinator.has_answered(name)]
                waiting_attackers = []
                continue

            name = arrivals.wait_for_next(scheduler.until)
            if name is None:
                continue
            if not scheduler.waits_for(name):
                silent.append(name)
            elif name in self.run.datasets.poisoned:
                waiting_attackers.append(name)
            else:
                self._train([name], coordinator.task_of(name), ray_grid=None)
                if not coordinator.has_answered(name):  # its update was too stale
                    arrivals.assign_again(name)

    def _train(self, names: list[str], task: Task, ray_grid: Grid | None) -> None:
        """Send ``task`` to these honest members through Flower, and hand in their updates."""
        grid = ray_grid
        if grid is None:
            self.run.members.train_in_one_batch(names, task)
            grid = self._local_grid(names)
        nodes = dict(zip(names, sorted(grid.get_node_ids()), strict=False))
        replies = dict(ask(grid, nodes, task, self._last_updates(names), timeout=None))
        if len(replies) < len(names):
            raise FedrobustError(
                f"A Ray worker failed in round {task.round}; its error is above. "
                "Earlier rounds are stored. Run the same command again to resume."
            )
        for name, frame in replies.items():
            self._coordinator.receive(name, frame)

    def _local_grid(self, names: Sequence[str]) -> VirtualGrid:
        """A Flower grid in this process, with a node for each of these members."""
        positions = {name: position for position, name in enumerate(names)}

        def respond(name: str, task: Task, memory: LastUpdate | None) -> bytes:
            self.run.report_training(positions[name])
            return self.run.members.respond(name, task, memory)

        node = Node(partial(reply_to, respond=respond))
        node_ids = range(_FIRST_NODE_ID, _FIRST_NODE_ID + len(names))
        return VirtualGrid(dict.fromkeys(node_ids, node))

    def _last_updates(self, names: Sequence[str]) -> dict[str, LastUpdate]:
        """Each member's last merged update, which it needs only if it trains with momentum."""
        if not self.run.scenario.train.momentum:
            return {}
        store = self.run.history.store
        memories = {}
        for name in names:
            envelope = self._coordinator.last_merged.get(name)
            if envelope is not None:
                memories[name] = LastUpdate(store.get(envelope.base), store.get(envelope.payload))
        return memories

    def _attack(self, names: list[str]) -> None:
        """Hand in these attackers' updates. They have seen every update admitted so far."""
        run, coordinator = self.run, self._coordinator
        if not names or not run.setup.attack:
            return
        task = coordinator.latest_task
        quarantined = dict.fromkeys(coordinator.scheduler.quarantined, QUARANTINED)
        pipeline = coordinator.round.pipeline
        if self._second_server:  # attackers lose none of their powers
            pipeline = self._second_server.in_the_clear(coordinator.round)
        adversary = Adversary(run.members, names, task, pipeline, quarantined)
        for name, payload in adversary.payloads(run.setup.attack, run.scenario.seed).items():
            if payload is not None:
                coordinator.ask(name)
                coordinator.receive(name, signed_attack(run.members.sessions[name], task, payload))

    def _review(self, session: ReviewSession) -> None:
        """Ask each reviewer that the session waits for, until it waits for nobody."""
        run = self.run
        while session.waiting:
            names = session.waiting
            for done, name in enumerate(names):
                run.progress("Reviewing", done, len(names))
                request = session.request(name)
                verdict = run.reviewers.verdict(name, request)
                if verdict is None:
                    session.time_out([name])
                else:
                    key = run.members.sessions[name].key
                    signed = sign_verdict(verdict, request, run.history.start.run, name, key)
                    session.receive(name, signed)

    def _is_evaluation_due(self, rounds_after: int) -> bool:
        """Whether to evaluate the open merge, after which ``rounds_after`` rounds are done."""
        if rounds_after >= self.run.scenario.rounds:
            return True
        every = self.run.scenario.evaluation.every
        rounds_before = self.run.history.rounds_done
        return every > 0 and rounds_after // every > rounds_before // every


def _make_coordinator(
    run: Run, latency: LatencyModel, second_server: SimulatedSecondServer | None
) -> Coordinator:
    """A coordinator that continues the run's ledger, and knows which roles each member can take."""
    scenario = run.scenario
    start = run.history.start
    keys = {member.name: [member.key] for member in start.members if member.key}
    honest_trainers = set(run.datasets.honest) - set(scenario.members.reviewers_only)
    coordinator = Coordinator(
        run.history,
        scenario.schedule,
        run.setup.rule,
        keys,
        start.run,  # as the secret that seeds its random draws
        honest_trainers,  # only their answers count towards an asynchronous run's rounds
        scenario.defence,
        scenario.model.device,
        scenario.members.sampled,
        second_server.ask if second_server else None,
    )
    for name in keys:
        capabilities = run.reviewers.capabilities(name, latency.seconds(name, version=0))
        coordinator.take_capabilities(name, capabilities)
    return coordinator
