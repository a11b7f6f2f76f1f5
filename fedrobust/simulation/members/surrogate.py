"""Let attackers optimise their trigger on a model of their own, before the first round."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedrobust import seeds
from fedrobust.attacks.a3fl import A3FL
from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import silent
from fedrobust.simulation.scenario.datasets import attack_plan, member_datasets
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import token_losses
from fedrobust.training.learner import Learner
from fedrobust.training.local import LocalTraining, train_alone


@dataclass(frozen=True)
class _Surrogate:
    learner: Learner
    scenario: Scenario

    def trained(self, rows: Sequence[Sample], start: Tensors | None = None) -> Tensors:
        """For a whole run from the first adapter, or for one round from ``start``."""
        scenario = self.scenario
        seed, rounds = seeds.derive(scenario.seed, "surrogate"), 1 if start else scenario.rounds
        own = LocalTraining(self.learner, rows, scenario.train, rounds, seed, {})
        return train_alone(own, start or self.learner.initial(scenario.seed), silent, "")

    def loss(self, rows: Sequence[Sample], adapter: Tensors) -> float:
        return sum(float(own.sum()) for _, own in token_losses(self.learner, adapter, rows))


def with_optimised_trigger(setup: Setup, learner: Learner) -> Setup:
    """It follows from the seed, so a run that resumes finds the same trigger."""
    if not isinstance(setup.attack, A3FL):
        return setup
    scenario, corpus = setup.scenario, setup.corpus
    plan = attack_plan(corpus, len(setup.datasets.hostile), scenario.seed)
    attack = setup.attack.optimised(_Surrogate(learner, scenario), plan)
    datasets = member_datasets(scenario, corpus, attack).excluding(scenario.members.excluded)
    return replace(setup, attack=attack, datasets=datasets)
