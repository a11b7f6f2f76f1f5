"""``SimulatedMembers``: every member of a run in one process, sharing one base model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedrobust import seeds
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import TRAJECTORIES_FOLDER, RolloutWorker
from fedrobust.data.samples import Sample
from fedrobust.hiding import masks
from fedrobust.identity.signing import Envelope, Signer
from fedrobust.ledger.records import Privacy, Round, Tally
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.carried import CARRIED, Carried
from fedrobust.member.methods import METHOD_STATE, MemberMethod, method_for
from fedrobust.member.session import MemberSession
from fedrobust.member.tasks import LastUpdate, Task
from fedrobust.simulation.scenario.agent_tasks import member_samplers
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.partition import member_names
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining, train_together
from fedrobust.training.privacy.dp_sgd import PrivateTraining
from fedrobust.training.settings import TrainSettings

PRIVACY = "privacy"
"""The folder, inside a run's, that holds what each private member has spent of its budget."""

_COORDINATOR_INDEX = -1


def member_key(seed: int, name: str, node: int = 0) -> Signer:
    """The signing key of one node of a simulated member. It follows from the seed."""
    label = f"member {name} node {node}" if node else f"member {name}"
    return Signer.for_simulation(seed, label)


class SimulatedMembers:
    """Each member's ``MemberSession``, and the training that attackers and the coordinator do.

    Attributes:
        frozen: The LoRA factors that nobody trains. Empty, unless ``lora.freeze_a`` is set.
        initial: The other factors, as they are before the first round.
        clean: Each member's training on the rows that it would have if it were honest.
        poisoned: Each attacker's training on its poisoned rows.
        root: The coordinator's training on its own rows, for rules that need a reference update.
        rollout_workers: What runs each honest member's episodes, if the run trains an agent.
        private: The DP-SGD training of each member that has a privacy budget.
        sessions: What each member does when it behaves honestly, as a real node does.
    """

    def __init__(
        self,
        scenario: Scenario,
        datasets: MemberDatasets,
        learner: Learner,
        sampler: TaskSampler,
        folder: Path,
    ) -> None:
        self.learner = learner
        self.sampler = sampler
        self._scenario = scenario
        self.frozen = learner.frozen(scenario.seed)
        first_adapter = learner.initial(scenario.seed)
        self.initial = {key: first_adapter[key] for key in first_adapter if key not in self.frozen}

        indices = {name: index for index, name in enumerate(datasets.rows)}
        # Attackers and the coordinator imitate the usual member, whatever rows they have.
        usual = scenario.train.with_fixed_steps()
        self.clean = {
            name: self._make_training(
                rows, indices[name], usual if name in datasets.poisoned else scenario.train
            )
            for name, rows in datasets.rows.items()
        }
        self.poisoned = {
            name: self._make_training(rows, indices[name], usual)
            for name, rows in datasets.poisoned.items()
        }
        self.root = self._make_training(datasets.root, _COORDINATOR_INDEX, usual)
        self.rollout_workers = self._make_rollout_workers(datasets, folder)
        self.private = self._make_private_trainings(datasets, folder)
        second_server = None
        if scenario.privacy.hide_updates:
            second_server = masks.public_half(masks.key_for_simulation(scenario.seed))
        self.sessions = {
            name: MemberSession(
                name,
                member_key(scenario.seed, name),
                training,
                rollout_worker=self.rollout_workers.get(name),
                dp_training=self.private.get(name),
                carried=Carried(folder / CARRIED / str(indices[name] + 1)),
                method=self._make_method(folder / METHOD_STATE / str(indices[name] + 1)),
                second_server=second_server,
            )
            for name, training in self.clean.items()
        }
        self._trained_in_batch: dict[str, Tensors] = {}

    def train_in_one_batch(self, names: Sequence[str], task: Task) -> None:
        """Do these members' rollouts or training together, where that is faster.

        This is optional. ``respond`` uses the results, and otherwise does the work itself.
        """
        names = [name for name in names if name not in self.private]
        if self.rollout_workers and self.learner.on_gpu:
            workers = [self.rollout_workers[name] for name in names]
            adapter = {**self.frozen, **task.start}
            RolloutWorker.roll_together(workers, adapter, task.round - 1, task.stage)
            return
        names = [name for name in names if self._trains_as_usual(name)]
        if names and self.learner.can_stack_adapters:
            trainings = [self.clean[name] for name in names]
            settings = self._scenario.train.in_round(task.stage, self._scenario.rounds)
            trained = train_together(trainings, [task.start] * len(names), task.turn, settings)
            self._trained_in_batch = dict(zip(names, trained, strict=True))

    def respond(self, name: str, task: Task, memory: LastUpdate | None) -> bytes:
        """An honest member's signed update for ``task``."""
        return self.sessions[name].answer(task, memory, self._trained_in_batch.pop(name, None))

    def rollout_tallies(self, updates: Mapping[str, Envelope]) -> dict[str, Tally]:
        """Count the episodes that each member ran for its update."""
        tallies = {}
        for name, envelope in updates.items():
            if name not in self.rollout_workers:
                continue
            episodes = self.rollout_workers[name].store.read(envelope.sequence - 1)
            if episodes:
                tallies[name] = Tally(
                    episodes=len(episodes),
                    successes=sum(episode.success for episode in episodes),
                    difficulty=max(episode.difficulty for episode in episodes),
                )
        return tallies

    def privacy_spent(self, merges: Sequence[Round]) -> dict[str, Privacy]:
        """What each private member has spent of its budget."""
        turns = Counter(name for record in merges for name in record.updates)
        spent = {}
        for name, training in self.private.items():
            for spending in training.budget.spent:
                turns_trained = spending.steps // training.steps
                spent[name] = Privacy(
                    epsilon=training.budget.used,
                    delta=training.budget.delta,
                    idle_turns=max(0, turns[name] - turns_trained),
                    **spending.model_dump(exclude={"run"}),
                )
        return spent

    def _trains_as_usual(self, name: str) -> bool:
        training, train = self.clean[name], self._scenario.train
        return training.steps == train.steps and not training.rank and not train.method

    def _make_method(self, folder: Path) -> MemberMethod | None:
        name = self._scenario.train.method
        return MemberMethod(method_for(name), Carried(folder)) if name else None

    def _make_training(
        self, rows: Sequence[Sample], member_index: int, train: TrainSettings
    ) -> LocalTraining:
        scenario = self._scenario
        seed = seeds.derive(scenario.seed, "member", member_index)
        rank = None if member_index == _COORDINATOR_INDEX else scenario.rank_of(member_index)
        return LocalTraining(self.learner, rows, train, scenario.rounds, seed, self.frozen, rank)

    def _make_rollout_workers(
        self, datasets: MemberDatasets, folder: Path
    ) -> dict[str, RolloutWorker]:
        if not self.sampler.environments:
            return {}
        samplers = member_samplers(self._scenario, datasets.all_attackers, self.sampler)
        workers = {}
        for number, name in enumerate(member_names(self._scenario.members), 1):
            if name in datasets.honest:
                episodes_folder = folder / TRAJECTORIES_FOLDER / str(number)
                seed = self.clean[name].seed
                workers[name] = RolloutWorker(
                    self.learner, samplers[name], episodes_folder, seed, repeatable=True
                )
        return workers

    def _make_private_trainings(
        self, datasets: MemberDatasets, folder: Path
    ) -> dict[str, PrivateTraining]:
        privacy = self._scenario.privacy
        trainings = {}
        for number, name in enumerate(member_names(self._scenario.members), 1):
            if privacy.covers(name) and name in datasets.honest:
                account = folder / PRIVACY / f"{number}.json"
                trainings[name] = PrivateTraining(self.clean[name], privacy, account, "simulation")
        return trainings
