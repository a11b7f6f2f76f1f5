"""DP-SGD: Abadi et al., 2016, https://arxiv.org/abs/1607.00133."""

import math
import ssl
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedrobust.data.samples import wanted
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import TRAINING
from fedrobust.training.local import LocalTraining
from fedrobust.training.objectives import AUTO, require_built_in, takes_preferences
from fedrobust.training.privacy.budget import Budget
from fedrobust.training.privacy.gradients import Record, RecordGradients
from fedrobust.training.privacy.preconditioner import Preconditioner
from fedrobust.training.settings import RecordPrivacy

_PASSES, _FEWEST_STEPS, _LARGEST_BATCH = 5, 16, 1024
_RATE, _CLIP = 38.0, 0.01
"""Where the whole gradient of a made-up prompt is 1 long. Nearly every record is clipped."""
_NOISY_ROWS = 25
"""Steps shorten as a batch falls under this many rows for each unit of noise."""


@dataclass(frozen=True)
class PrivateTraining:
    """A member's turns in ``run``, within its budget. Nothing in them follows from a seed."""

    training: LocalTraining
    settings: RecordPrivacy
    account: Path
    run: str

    @property
    def budget(self) -> Budget:
        assert self.settings.epsilon is not None, "a private member has set one"
        return Budget(self.settings.epsilon, self.settings.delta, self.account)

    @cached_property
    def records(self) -> list[Record]:
        own, objective = self.training, self.training.settings.objective
        require_built_in(objective)
        imitates = objective != AUTO and not takes_preferences(objective)
        samples = wanted(own.samples) if imitates else own.samples
        return [own.learner.sequences(sample, objective) for sample in samples]

    @property
    def steps(self) -> int:
        """In a turn. Noise is added in every step, so few large steps learn most."""
        rounds, size = self.training.rounds, self.settings.batch_size or _LARGEST_BATCH
        return math.ceil(max(_FEWEST_STEPS, _PASSES * len(self.records) / size) / rounds)

    def __call__(self, adapter: Tensors, stage: int) -> dict[str, Tensor]:
        """A turn's steps at the rate of round ``stage``, or none if the budget is spent."""
        own, learner, count = self.training, self.training.learner, len(self.records)
        gradients, usual = self._gradients, Preconditioner.of(learner)
        clip, planned = self.settings.record_clip * _CLIP, own.rounds * self.steps
        size = self.settings.batch_size or _PASSES * count / planned
        spending = self.budget.spend(self.run, min(1.0, size / count), self.steps, planned)
        if spending is None:
            return dict(adapter)
        learner.set_checkpointing(on=own.settings.checkpointing)
        learner.load_adapter({**own.frozen, **adapter})
        held = {key: factor.detach() for key, factor in learner.factors.items()}
        factors = {key: held[key] for key in adapter}
        cooled = own.settings.cooled(min(stage, own.rounds), own.rounds)
        divisor = clip * math.hypot(spending.rate * count, _NOISY_ROWS * spending.noise)
        # A turn adds as much noise in several steps as in one.
        rate = cooled * self.settings.learning_rate * _RATE / divisor / self.steps**0.5
        for done in range(1, self.steps + 1):
            taken = (uniform(count) < spending.rate).tolist()
            batch = [record for record, take in zip(self.records, taken, strict=True) if take]
            scaled = usual.following(learner)
            mixers = {key: scaled.mixer(key, held) for key in factors}
            each = ({k: scaled(k, g, mixers[k]) for k, g in p.items()} for p in gradients(batch))
            total = noisy_sum(each, factors, clip, spending.noise)
            # B moves first, or a small B would call for a step in A that the new B multiplies.
            for key in sorted(factors, reverse=True):
                factors[key] -= rate * scaled(key, total[key], scaled.mixer(key, held))
            learner.progress(TRAINING, done, self.steps)
        return {key: factor.to("cpu", copy=True) for key, factor in factors.items()}

    @cached_property
    def _gradients(self) -> RecordGradients:
        own, learner = self.training, self.training.learner
        keys = [key for key in learner.factors if key not in own.frozen]
        learner.load_adapter(learner.initial(0))
        gradients = RecordGradients(learner, keys, own.settings.objective)
        gradients.require_apart()
        return gradients


def noisy_sum(
    gradients: Iterable[Tensors], like: Tensors, clip: float, noise: float
) -> dict[str, Tensor]:
    """The sum of records' gradients, each clipped to length ``clip``, with Gaussian noise."""
    total = {key: torch.zeros_like(factor) for key, factor in like.items()}
    for given in gradients:
        # One record's overflow would otherwise show in the sum, whatever the noise.
        stacked = {key: own.nan_to_num(0, 0, 0) for key, own in given.items()}
        lengths = _lengths([each.flatten(1) for each in stacked.values()])
        shares = clip / lengths.clamp_min(clip)
        for key, own in stacked.items():
            total[key] += torch.tensordot(shares.to(own), own, dims=1)
    for own in total.values():
        normal = torch.special.ndtri(uniform(own.numel())).view(own.shape)
        own.copy_(own.cpu().double() + noise * clip * normal)
    return total


def uniform(count: int) -> Tensor:
    """In the open interval from 0 to 1, from OpenSSL's generator, which the system seeds."""
    bits = np.frombuffer(ssl.RAND_bytes(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) * 2.0**-52)


def _lengths(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.norm(dim=1).cpu() for part in parts]).norm(dim=0)
