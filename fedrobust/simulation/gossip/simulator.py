"""``GossipSimulator``: run the peers one step at a time, and store each honest one's merges."""

import math
from collections import defaultdict
from functools import cached_property

from fedrobust.aggregation import chain
from fedrobust.aggregation.chain import Chain
from fedrobust.aggregation.geometry import squares_between
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.identity.signing import unframe
from fedrobust.ledger import records
from fedrobust.ledger.records import Metrics, Round, Verdict
from fedrobust.lora.state_dicts import decode
from fedrobust.member.tasks import Memory, Task
from fedrobust.review.messages import ReviewRequest
from fedrobust.simulation.driver import Driver
from fedrobust.simulation.gossip.peers import MemoryStore, SimulatedPeers


class GossipSimulator(Driver):
    """To resume, it goes through the stored steps again, and reads their training from disk."""

    def step(self, rule: Chain, grid: object = None) -> Round:
        scenario, number = self._setup.scenario, len(self.history.rounds) + 1
        merges = self._merges(self._peers, rule, number)
        every, last = scenario.evaluation.every, number == scenario.rounds
        if last or (every and number % every == 0):
            models = dict.fromkeys(each.model for each in merges.values())
            scores = {
                name: self._evaluator.metrics(decode(self._store.get(name))) for name in models
            }
            merges = {
                n: each.model_copy(update={"metrics": scores[each.model]})
                for n, each in merges.items()
            }
        record = self._summed(number, merges)
        self._keep(record, record.objects())
        if last:
            self._agree()
        return record

    def conclude(self) -> None:
        if not self.history.agreed and "_peers" not in vars(self):  # it stopped just before
            self._agree()

    @cached_property
    def _store(self) -> MemoryStore:
        return MemoryStore(self.history.store)

    @cached_property
    def _peers(self) -> SimulatedPeers:
        peers = SimulatedPeers(
            self._setup, self._simulated, self.history, self._store, self._train, self._judge
        )
        for record in self.history.rounds:
            same = record.rule == str(rule := self._setup.rule)
            self._merges(
                peers,
                rule if same else chain.rule(record.rule, f=rule.f, filters=rule.filters),
                record.number,
            )
        return peers

    def _train(self, name: str, task: Task, memory: Memory | None) -> bytes:
        for record in self.history.rounds[task.round - 1 :]:
            own = record.swarm and record.swarm.peers.get(name)
            sent = own.updates.get(name) if own else None
            if sent and (sent.sequence, sent.base) == (task.round, task.base):
                return self.history.store.get(sent.payload)
        self._report(self.datasets.honest.index(name))
        return unframe(
            self._simulated.respond(name, task, memory), [self._simulated.members[name].key.public]
        )[1]

    def _judge(self, name: str, request: ReviewRequest) -> Verdict | None:
        stored = self.history.rounds[request.number - 1 : request.number]
        own = stored[0].swarm.peers.get(name) if stored and stored[0].swarm else None
        for duty in own.review.duties if own and own.review else ():
            if duty.member == name and duty.envelope and duty.envelope.phase == request.stage:
                return duty.verdict
        return self._reviewers.verdict(name, request)

    def _merges(self, peers: SimulatedPeers, rule: Chain, number: int) -> dict[str, Round]:
        """Each peer's merge that reached this step. One that caught up has none for some steps."""
        for host in peers.hosts.values():
            host.config.rule = rule
        peers.run_until(
            lambda h: h.history.rounds_done >= number or bool(h.history.agreed), math.inf
        )
        merges = (
            (name, each) for name, host in peers.hosts.items() for each in host.history.rounds
        )
        return {name: each for name, each in merges if each.rounds_done == number}

    def _summed(self, number: int, merges: dict[str, Round]) -> Round:
        """Weights are the peers' mean, and the figures and the model are the worst peer's."""
        peers, weights = self._peers, defaultdict[str, float](float)
        for each in merges.values():
            for name, weight in each.weights.items():
                weights[name if name in self.datasets.rows else name.rpartition("/")[0]] += (
                    weight / len(merges)
                )
        scored = [each.metrics for each in merges.values() if each.metrics]
        worst = min(merges.values(), key=lambda each: each.metrics.headline if each.metrics else 0)
        updates = {name: sent for each in merges.values() for name, sent in each.updates.items()}
        refusals = {
            refusal.member: refusal for each in merges.values() for refusal in each.refusals
        }
        details = records.PeerMerges(
            peers=merges,
            distance=self._distance({each.model for each in merges.values()}),
            sent=peers.sent,
            turned_away=dict(+peers.turned_away),
        )
        summed = {
            "number": number,
            "progress": None,
            "seconds": peers.network.now,
            "rule": str(next(iter(peers.hosts.values())).config.rule),
            "updates": {name: updates[name] for name in self.datasets.rows if name in updates},
            "weights": dict(weights),
            "reasons": {n: why for each in merges.values() for n, why in each.reasons.items()},
            "refusals": list(refusals.values()),
            "silent": [name for name in self.datasets.rows if name not in {*updates, *refusals}],
            "metrics": _worst(scored) if scored else None,
            "rollouts": self._simulated.tallies(updates),
            "swarm": details,
        }
        return worst.model_copy(update=summed)

    def _distance(self, models: set[str]) -> float:
        first, rule = decode(self._store.get(min(models))), chain.rule()
        pipeline = RoundPipeline.around(rule, first, self.history.start.scale)
        for name in models:
            pipeline.admit(name, self._store.get(name))
        return math.sqrt(squares_between(pipeline.space().gram()).max())

    def _agree(self) -> None:
        """Attackers do not vote, so with over ``f`` of them there is no agreement to wait for."""
        peers = self._peers
        if len(peers.hosts) >= peers.directory.quorum:
            views = len(self.datasets.poisoned) + 2
            wait = (
                self._setup.scenario.schedule.deadline
                + 8 * self._setup.scenario.gossip.retry * views**2
            )
            peers.run_until(lambda host: bool(host.history.agreed), peers.network.now + wait)
        ledgers = [host.history for host in peers.hosts.values()]
        proofs = {name: pair for each in ledgers for name, pair in each.evictions().items()}
        for name in sorted(proofs.keys() - self.history.evictions().keys()):
            self._keep(records.Evidence(about="eviction", envelopes=proofs[name]), [])
        if len({each.agreed for each in ledgers}) == 1 and (decision := ledgers[0].decision):
            name = ledgers[0].model
            metrics = self._evaluator.metrics(decode(self._store.get(name)))
            self._keep(decision.model_copy(update={"metrics": metrics}), [name])

    def _keep(self, record: records.Record, names: list[str]) -> None:
        names = list(dict.fromkeys(names))
        self.history.append(record, map(self._store.get, names), self._key)
        self._store.forget(names)


def _worst(scores: list[Metrics]) -> Metrics:
    losses = [each.loss for each in scores]
    successes = [each.attack_success for each in scores if each.attack_success is not None]
    agreed = [each.preference_accuracy for each in scores if each.preference_accuracy is not None]
    return Metrics(
        loss=None if None in losses else max(loss or 0 for loss in losses),
        accuracy=min(each.accuracy or 0 for each in scores),
        attack_success=max(successes, default=None),
        preference_accuracy=min(agreed, default=None),
    )
