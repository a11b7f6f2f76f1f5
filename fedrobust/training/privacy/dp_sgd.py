"""Training by DP-SGD: Abadi et al., 2016, https://arxiv.org/abs/1607.00133.

A *record* is one row of a member's file, and is the unit that is protected. A *turn* is the
member's training in one round. Each step of a turn does this:

1. Take each record into the batch, independently, with a fixed chance.
2. Compute each record's gradient, and precondition it (``preconditioner.py``).
3. Clip each gradient, sum them, and add Gaussian noise.
4. Precondition the noisy sum, and move the LoRA factors against it.
"""

import math
import ssl
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedrobust.data.samples import samples_to_imitate
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import TRAINING
from fedrobust.training.local import LocalTraining
from fedrobust.training.objectives import AUTO, require_built_in, takes_preferences
from fedrobust.training.privacy.budget import Budget, Spending
from fedrobust.training.privacy.gradients import Record, RecordGradients
from fedrobust.training.privacy.preconditioner import Preconditioner
from fedrobust.training.settings import RecordPrivacy

_EPOCHS = 5
"""The passes over a member's records in a whole run."""
_MIN_RUN_STEPS = 16
_MAX_DEFAULT_BATCH = 1024

# These two are in the preconditioner's units, in which a made-up prompt's gradient has norm 1.
_BASE_LEARNING_RATE = 38.0
_BASE_CLIP_NORM = 0.01
"""This is so low that nearly every record is clipped."""

_RECORDS_PER_UNIT_NOISE = 25
"""Steps get shorter as a batch falls below this many records for each unit of noise."""


@dataclass(frozen=True)
class PrivateTraining:
    """Trains a member's turns in one run by DP-SGD, within the member's privacy budget.

    Batches and noise come from a secure generator, and never from a seed. So no turn is repeatable.
    """

    training: LocalTraining
    """The member's model and rows. Only a few of its settings apply to DP-SGD."""
    settings: RecordPrivacy
    account: Path
    """The file that records what the member has spent."""
    run: str

    @property
    def budget(self) -> Budget:
        assert self.settings.epsilon is not None, "a private member has set one"
        return Budget(self.settings.epsilon, self.settings.delta, self.account)

    @cached_property
    def records(self) -> list[Record]:
        """The member's rows, as tokens."""
        objective = self.training.settings.objective
        require_built_in(objective)
        samples = self.training.samples
        if objective != AUTO and not takes_preferences(objective):
            samples = samples_to_imitate(
                samples
            )  # such an objective only imitates, so drop the bad answers
        return [self.training.learner.sequences(sample, objective) for sample in samples]

    @property
    def steps(self) -> int:
        """The steps in one turn. Every step adds noise, so a few large steps learn most."""
        batch_size = self.settings.batch_size or _MAX_DEFAULT_BATCH
        run_steps = max(_MIN_RUN_STEPS, _EPOCHS * len(self.records) / batch_size)
        return math.ceil(run_steps / self.training.rounds)

    def __call__(self, adapter: Tensors, stage: int) -> dict[str, Tensor]:
        """Train ``adapter`` for one turn, at the learning rate of the planned round ``stage``.

        If the budget is spent, the adapter is returned unchanged.
        """
        learner = self.training.learner
        sampling_rate = self._planned_sampling_rate
        # Making these two replaces the learner's adapter, so it must come before loading ours.
        record_gradients = self._record_gradients
        base_preconditioner = Preconditioner.for_base_model(learner)

        planned_steps = self.training.rounds * self.steps
        spending = self.budget.spend(self.run, sampling_rate, self.steps, planned_steps)
        if spending is None:
            return dict(adapter)

        learner.set_checkpointing(on=self.training.settings.checkpointing)
        learner.load_adapter({**self.training.frozen, **adapter})
        # These share their memory with the model, so changing them in place trains it.
        all_factors = {key: factor.detach() for key, factor in learner.factors.items()}
        trained_factors = {key: all_factors[key] for key in adapter}
        learning_rate = self._learning_rate(stage, spending)

        for step in range(1, self.steps + 1):
            batch = self._sample_batch(spending.rate)
            preconditioner = base_preconditioner.for_loaded_adapter(learner)
            mixers = {key: preconditioner.rank_mixer(key, all_factors) for key in trained_factors}
            gradients = _precondition_all(record_gradients(batch), preconditioner, mixers)
            total = noisy_sum(gradients, trained_factors, self._clip_norm, spending.noise)
            # Reverse order moves each B before its A. Otherwise a small B would call for a long
            # step in A, which the new and larger B would then multiply.
            for key in sorted(trained_factors, reverse=True):
                mixer = preconditioner.rank_mixer(key, all_factors)
                trained_factors[key] -= learning_rate * preconditioner.apply(key, total[key], mixer)
            learner.progress(TRAINING, step, self.steps)
        return {key: factor.to("cpu", copy=True) for key, factor in trained_factors.items()}

    @property
    def _clip_norm(self) -> float:
        return self.settings.record_clip * _BASE_CLIP_NORM

    @property
    def _planned_sampling_rate(self) -> float:
        """The chance of each record being in a step, for a run that has not begun."""
        record_count = len(self.records)
        planned_steps = self.training.rounds * self.steps
        batch_size = self.settings.batch_size or (_EPOCHS * record_count / planned_steps)
        return min(1.0, batch_size / record_count)

    def _learning_rate(self, stage: int, spending: Spending) -> float:
        """What multiplies the noisy sum of gradients. This also turns the sum into a mean."""
        rounds = self.training.rounds
        cooldown = self.training.settings.cooldown_factor(min(stage, rounds), rounds)
        expected_batch = spending.rate * len(self.records)
        # This is about the batch's size, unless the batch is small beside the noise.
        effective_batch = math.hypot(expected_batch, _RECORDS_PER_UNIT_NOISE * spending.noise)
        rate = cooldown * self.settings.learning_rate * _BASE_LEARNING_RATE
        rate /= self._clip_norm * effective_batch
        return (
            rate / self.steps**0.5
        )  # so that a turn adds as much noise in several steps as in one

    def _sample_batch(self, sampling_rate: float) -> list[Record]:
        is_taken = (secure_uniform(len(self.records)) < sampling_rate).tolist()
        return [record for record, taken in zip(self.records, is_taken, strict=True) if taken]

    @cached_property
    def _record_gradients(self) -> RecordGradients:
        """Computes each record's gradient. It is first checked that this model allows that."""
        learner = self.training.learner
        trained_keys = [key for key in learner.factors if key not in self.training.frozen]
        learner.load_adapter(learner.initial(0))
        gradients = RecordGradients(learner, trained_keys, self.training.settings.objective)
        gradients.require_independent_records()
        return gradients


def _precondition_all(
    chunks: Iterable[Tensors], preconditioner: Preconditioner, mixers: Mapping[str, Tensor]
) -> Iterator[Tensors]:
    for chunk in chunks:
        yield {
            key: preconditioner.apply(key, gradients, mixers[key])
            for key, gradients in chunk.items()
        }


def noisy_sum(
    chunks: Iterable[Tensors], like: Tensors, clip: float, noise: float
) -> dict[str, Tensor]:
    """Clip each record's gradient, sum the gradients, and add Gaussian noise.

    Args:
        chunks: The gradients of a few records at a time. Each tensor has a row for each record.
        like: The factors, which give the sum its keys and shapes. The batch may be empty.
        clip: The greatest norm that a record's gradient may have, over all of its factors.
        noise: The noise's standard deviation, as a multiple of ``clip``.
    """
    total = {key: torch.zeros_like(factor) for key, factor in like.items()}
    for chunk in chunks:
        # One record's overflow would otherwise show in the sum, whatever the noise.
        finite = {key: gradients.nan_to_num(0, 0, 0) for key, gradients in chunk.items()}
        clip_factors = clip / _record_norms(list(finite.values())).clamp_min(clip)
        for key, gradients in finite.items():
            total[key] += torch.tensordot(clip_factors.to(gradients), gradients, dims=1)
    for summed in total.values():
        # ndtri is the inverse of the normal distribution function.
        gaussian = torch.special.ndtri(secure_uniform(summed.numel())).view(summed.shape)
        summed.copy_(summed.cpu().double() + noise * clip * gaussian)
    return total


def _record_norms(gradients_by_factor: Sequence[Tensor]) -> Tensor:
    """The norm of each record's gradient, over all factors."""
    factor_norms = [gradients.flatten(1).norm(dim=1).cpu() for gradients in gradients_by_factor]
    return torch.stack(factor_norms).norm(dim=0)


def secure_uniform(count: int) -> Tensor:
    """Random numbers strictly between 0 and 1, from OpenSSL's generator, which the system seeds."""
    random_52_bits = np.frombuffer(ssl.RAND_bytes(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((random_52_bits + 0.5) * 2.0**-52)
