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


def with_optimised_trigger(setup: Setup, learner: Learner) -> Setup:
    """Optimise an A3FL attack's trigger, and poison the rows with it. Other attacks need nothing.

    The search follows from the seed, so a resumed run finds the same trigger.
    """
    if not isinstance(setup.attack, A3FL):
        return setup
    scenario = setup.scenario
    plan = attack_plan(setup.corpus, len(setup.datasets.all_attackers), scenario.seed)
    attack = setup.attack.optimise_trigger(_Surrogate(learner, scenario), plan)
    datasets = member_datasets(scenario, setup.corpus, attack).excluding(scenario.members.excluded)
    return replace(setup, attack=attack, datasets=datasets)


@dataclass(frozen=True)
class _Surrogate:
    """The attackers' own copy of the model, on which they try triggers."""

    learner: Learner
    scenario: Scenario

    def trained(self, rows: Sequence[Sample], start: Tensors | None = None) -> Tensors:
        """Train for one round from ``start``, or else for a whole run from the first adapter."""
        scenario = self.scenario
        seed = seeds.derive(scenario.seed, "surrogate")
        rounds = 1 if start else scenario.rounds
        settings = scenario.train.with_fixed_steps()
        training = LocalTraining(self.learner, rows, settings, rounds, seed, frozen={})
        return train_alone(training, start or self.learner.initial(scenario.seed), silent, "")

    def loss(self, rows: Sequence[Sample], adapter: Tensors) -> float:
        """The sum of the losses of all the answers' tokens."""
        return sum(float(losses.sum()) for _, losses in token_losses(self.learner, adapter, rows))
