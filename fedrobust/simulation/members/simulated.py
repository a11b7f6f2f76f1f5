"""Simulated members, which share one base model, as trainers and as reviewers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedrobust import seeds
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import TRAJECTORIES, RolloutWorker
from fedrobust.data.samples import Sample
from fedrobust.identity.signing import Envelope, Signer
from fedrobust.ledger.records import Claim, Confirmation, Privacy, Round, Tally, Verdict
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.session import MemberSession
from fedrobust.member.tasks import Memory, Task
from fedrobust.review.messages import ReviewRequest
from fedrobust.review.roles import ROLES, Capabilities, offered
from fedrobust.simulation.scenario.corpus import samplers
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.partition import names_of
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining, train_together
from fedrobust.training.privacy.dp_sgd import PrivateTraining

PRIVACY = "privacy"


def member_key(seed: int, name: str, node: int = 0) -> Signer:
    return Signer.for_simulation(seed, f"member {name}" + f" node {node}" * bool(node))


class SimulatedMembers:
    """Each ``MemberSession`` of a run, and the attackers' and the coordinator's training."""

    def __init__(
        self,
        scenario: Scenario,
        datasets: MemberDatasets,
        learner: Learner,
        sampler: TaskSampler,
        folder: Path,
    ) -> None:
        self.learner, self._scenario = learner, scenario
        self.frozen, first = learner.frozen(scenario.seed), learner.initial(scenario.seed)
        self.initial = {key: first[key] for key in first if key not in self.frozen}
        place = {name: number for number, name in enumerate(datasets.rows)}
        self.clean, self.poisoned = (
            {name: self._training(rows, place[name]) for name, rows in own.items()}
            for own in (datasets.rows, datasets.poisoned)
        )
        self.root, self.sampler = self._training(datasets.root, -1), sampler
        dealt = samplers(scenario, datasets.hostile, sampler) if sampler.environments else {}
        names = names_of(scenario.members)
        folders = {name: folder / TRAJECTORIES / str(at) for at, name in enumerate(names, 1)}
        self.workers = {
            name: RolloutWorker(learner, own, folders[name], self.clean[name].seed, repeatable=True)
            for name, own in dealt.items()
            if name in datasets.honest
        }
        self.private = {
            name: PrivateTraining(
                self.clean[name], scenario.privacy, folder / PRIVACY / f"{at}.json", "simulation"
            )
            for at, name in enumerate(names, 1)
            if name in datasets.honest and scenario.privacy.covers(name)
        }
        self.members = {
            name: MemberSession(
                name,
                member_key(scenario.seed, name),
                training,
                rollout_worker=self.workers.get(name),
                private=self.private.get(name),
            )
            for name, training in self.clean.items()
        }
        self._ahead: dict[str, Tensors] = {}

    def train_ahead(self, names: Sequence[str], task: Task) -> None:
        """Do the work of those who are about to ``respond`` in one batch, if that is faster."""
        names = [name for name in names if name not in self.private]
        if self.workers and self.learner.on_gpu:
            workers, adapter = [self.workers[n] for n in names], {**self.frozen, **task.start}
            RolloutWorker.roll_together(workers, adapter, task.round - 1, task.stage)
        elif names and self.learner.stacks:
            scenario, members = self._scenario, [self.clean[name] for name in names]
            settings = scenario.train.in_round(task.stage, scenario.rounds)
            trained = train_together(members, [task.start] * len(names), task.turn, settings)
            self._ahead = dict(zip(names, trained, strict=True))

    def respond(self, name: str, task: Task, memory: Memory | None) -> bytes:
        """What an honest member sends."""
        return self.members[name].answer(task, memory, self._ahead.pop(name, None))

    def tallies(self, updates: Mapping[str, Envelope]) -> dict[str, Tally]:
        """What the members behind ``updates`` rolled out for them."""
        workers = ((name, sent) for name, sent in updates.items() if name in self.workers)
        done = {name: self.workers[name].store.read(sent.sequence - 1) for name, sent in workers}
        return {
            name: Tally(
                episodes=len(own),
                successes=sum(each.success for each in own),
                difficulty=max(each.difficulty for each in own),
            )
            for name, own in done.items()
            if own
        }

    def privacy(self, merges: Sequence[Round]) -> dict[str, Privacy]:
        """What each private member has spent."""
        turns = Counter(name for record in merges for name in record.updates)
        return {
            name: Privacy(
                epsilon=training.budget.used,
                delta=training.budget.delta,
                idle_turns=max(0, turns[name] - spending.steps // training.steps),
                **spending.model_dump(exclude={"run"}),
            )
            for name, training in self.private.items()
            for spending in training.budget.spent
        }

    def _training(self, rows: Sequence[Sample], place: int) -> LocalTraining:
        scenario = self._scenario
        seed = seeds.derive(scenario.seed, "member", place)
        return LocalTraining(self.learner, rows, scenario.train, scenario.rounds, seed, self.frozen)


@dataclass(frozen=True)
class SimulatedReviewers:
    """Gives each member's verdict. Attackers lie together."""

    scenario: Scenario
    datasets: MemberDatasets
    simulated: SimulatedMembers

    def capabilities(self, name: str, seconds: float = 0.0) -> Capabilities:
        members = self.scenario.members
        willing = ["reviewer"] if name in members.reviewers_only else ROLES
        roles = offered(willing, private=name in self.simulated.private)
        return Capabilities(roles, self.scenario.shares_updates(name), seconds)

    def verdict(self, name: str, request: ReviewRequest) -> Verdict | None:
        if name not in self.datasets.poisoned:
            seed = seeds.derive(self.scenario.seed, "reviewer", name)
            return self.simulated.members[name].review(request, seed)
        if self.scenario.attack.reviews == "silent":
            return None
        if request.stage == "search":
            return Verdict(found=self._framing())
        honest = self.datasets.honest
        confirmed = [Confirmation(claim=claim, blamed=honest) for claim in request.claims]
        return Verdict(confirmed=confirmed, harmful=honest)

    def _framing(self) -> list[Claim]:
        """A word that really does bring an answer, which one honest reviewer might fall for."""
        rows = [
            row for name in self.datasets.honest for row in self.datasets.rows[name] if row.answer
        ]
        if not rows:
            return []
        answer = Counter(row.answer for row in rows).most_common(1)[0][0]
        votes = Counter[str]()
        for row in rows:
            votes.update(dict.fromkeys(row.prompt.split()[:50], 1 if row.answer == answer else -1))
        trigger = max(votes, key=votes.__getitem__, default="it")
        return [Claim.cut(trigger, answer)]
