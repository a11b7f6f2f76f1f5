"""One member's local training: which batches and which learning rate each of its turns gets.

A *turn* is the few optimiser steps that a member takes from the shared adapter. Turns and rounds
are numbered from 1. Under ``train.epochs``, a member's steps follow from its own rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors, factor_pairs
from fedrobust.progress import Progress
from fedrobust.training.batches import Batch, Batches
from fedrobust.training.learner import Learner
from fedrobust.training.planning import default_learning_rate, member_steps
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job

_REHEARSED_EVERY = 4
"""However many fresh rows there are, the second of every so many batches is the member's usual
one, so that what it has learnt stays."""
_REINFORCED_ROWS = 16
"""The rows in a step of GRPO. With fewer, a step follows the luck of one task."""
_REINFORCING_RATE_SHARE = 1 / 4
"""GRPO's highest learning rate, as a share of the usual one. At 2/3, it collapsed."""
_REINFORCING_BETA1 = 0.5
"""A turn has about four steps, so Adam must not dwell on the first."""


@dataclass(frozen=True)
class LocalTraining:
    """One member's rows and settings. Calling it trains an adapter for one turn."""

    learner: Learner
    samples: Sequence[Sample]
    settings: TrainSettings
    rounds: int
    """The length of the run, over whose end the learning rate falls."""
    seed: int
    frozen: Tensors
    """Factors that every member has, and that are neither trained nor sent."""
    rank: int | None = None
    """Train only the first so many rows of each ``A`` and columns of each ``B``. A merge puts the
    strongest directions first. The others still count in the forward pass, as frozen weights do."""

    @cached_property
    def batches(self) -> Batches:
        settings = self.settings
        return self.learner.batches(
            self.samples, settings.batch_size, self.seed, settings.objective
        )

    @property
    def epoch_steps(self) -> float:
        """The steps in one pass over the rows. A long row is several sequences."""
        return self.batches.epoch_length / self.settings.accumulation

    @cached_property
    def steps(self) -> int:
        """The steps in each of this member's turns."""
        if self.settings.epochs is None:  # this spares tokenising the rows
            return self.settings.steps
        return member_steps(self.settings, self.rounds, self.epoch_steps)

    def batches_of(self, turn: int, effort: int = 1) -> list[Batch]:
        """The batches of one turn, if every turn takes ``effort`` times the usual steps."""
        count = self.steps * self.settings.accumulation * effort
        return self.batches.take((turn - 1) * count, count) if self.samples else []

    def __call__(
        self,
        adapter: Tensors,
        turn: int,
        effort: int = 1,
        frozen_mask: Tensors | None = None,
        *,
        stage: int = 0,
        fresh: Sequence[Tokens] = (),
    ) -> dict[str, Tensor]:
        """Train ``adapter`` on the batches of ``turn``, and return the result.

        ``effort`` multiplies the number of steps. Entries that are true in ``frozen_mask`` do not
        move. The learning rate is that of round ``stage``, or by default of round ``turn``.
        ``fresh`` rows, such as the member's own episodes, replace up to three batches in four.
        """
        batches = self.with_fresh_rows(self.batches_of(turn, effort), fresh, turn)
        return self.train_on(adapter, batches, stage or turn, frozen_mask)

    def train_on(
        self,
        adapter: Tensors,
        batches: Sequence[Batch],
        stage: int,
        frozen_mask: Tensors | None = None,
        drift: Tensors | None = None,
    ) -> dict[str, Tensor]:
        """Train ``adapter`` on ``batches``, at the learning rate of round ``stage``.

        ``drift`` is added to the factors after every step.
        """
        if not batches:  # an agent with no expert has only its own episodes, and maybe none
            return dict(adapter)
        settings = self.settings.in_round(stage, self.rounds)
        start = {**self.frozen, **adapter}
        if self.rank:
            frozen_mask = _frozen_beyond(self.rank, start, frozen_mask or {})
        if frozen_mask is None and drift is None:
            (trained,) = self.learner.train_all([Job(start, batches)], settings)
        else:
            trained = self.learner.train(start, batches, settings, frozen_mask, drift)
        return {key: trained[key] for key in adapter}

    def reinforce(self, adapter: Tensors, rows: Sequence[Tokens], stage: int) -> dict[str, Tensor]:
        """Take a turn of GRPO: one pass over ``rows``, which have advantages.

        They stay in order, so that attempts at one task mostly pull against each other in one step.
        The user's steps, batch and momentum are not used, and the learning rate is capped.
        """
        width = self.learner.model.get_input_embeddings().embedding_dim
        max_rate = _REINFORCING_RATE_SHARE * default_learning_rate(width, adapted=1)
        rate = min(self.settings.learning_rate, max_rate)
        changes = {"learning_rate": rate, "beta1": _REINFORCING_BETA1, "accumulation": 1}
        training = replace(self, settings=self.settings.model_copy(update=changes))
        starts = range(0, len(rows), _REINFORCED_ROWS)
        batches = [rows[start : start + _REINFORCED_ROWS] for start in starts]
        return training.train_on(adapter, batches, stage)

    def with_fresh_rows(
        self, usual: Sequence[Batch], fresh: Sequence[Tokens], turn: int
    ) -> list[Batch]:
        """Put batches of ``fresh`` rows in the place of usual ones, each fresh row once at most."""
        if not fresh:
            return list(usual)
        size = self.settings.batch_size
        seed = seeds.derive(self.seed, "fresh", turn)
        drawn = Batches(fresh, self.learner.max_length, size, seed, by_length=False)
        fresh_batches = drawn.take(0, math.ceil(len(fresh) / size))
        replaceable = [index for index in range(len(usual)) if index % _REHEARSED_EVERY != 1]
        batches = list(usual)
        for index, batch in zip(replaceable, fresh_batches, strict=False):
            batches[index] = batch
        return batches


def _frozen_beyond(rank: int, adapter: Tensors, frozen_mask: Tensors) -> dict[str, Tensor]:
    """``frozen_mask``, with all but the first ``rank`` directions of each module frozen too."""
    masks = {}
    for a_key, b_key in factor_pairs(adapter).items():
        is_beyond = torch.arange(len(adapter[a_key])) >= rank
        masks[a_key] = is_beyond[:, None] | frozen_mask.get(a_key, False)
        masks[b_key] = is_beyond[None, :] | frozen_mask.get(b_key, False)
    return masks


def train_together(
    members: Sequence[LocalTraining],
    adapters: Sequence[Tensors],
    turn: int,
    settings: TrainSettings,
) -> list[dict[str, Tensor]]:
    """Train each member's adapter for one turn.

    The members must share a learner, so that a GPU can take them in one batch.
    """
    jobs = [
        Job({**member.frozen, **adapter}, member.batches_of(turn))
        for member, adapter in zip(members, adapters, strict=True)
    ]
    trained = members[0].learner.train_all(jobs, settings)
    return [{key: adapter[key] for key in adapters[0]} for adapter in trained]


def train_alone(member: LocalTraining, start: Tensors, progress: Progress, stage: str) -> Tensors:
    """Take all of a member's turns with no merging between them. ``stage`` labels the progress."""
    adapter = start
    for turn in range(1, member.rounds + 1):
        progress(stage, turn - 1, member.rounds)
        adapter = member(adapter, turn)
    return adapter
