"""One member's training, round by round."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedrobust import seeds
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import Progress
from fedrobust.training.batches import Batch, Batches
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings
from fedrobust.training.stacked import Job

_REHEARSED_EVERY = 4
"""However many fresh rows there are, the second of every so many batches is the member's usual
one, so that what it has learnt stays."""


@dataclass(frozen=True)
class LocalTraining:
    """One member's rows and settings. Calling it takes a turn's steps."""

    learner: Learner
    samples: Sequence[Sample]
    settings: TrainSettings
    rounds: int
    seed: int
    frozen: Tensors
    """Factors that every member has, and that are neither trained nor sent."""

    @cached_property
    def batches(self) -> Batches:
        settings = self.settings
        return self.learner.batches(
            self.samples, settings.batch_size, self.seed, settings.objective
        )

    def batches_of(self, number: int, effort: int = 1) -> list[Batch]:
        """The batches of turn ``number``."""
        count = self.settings.steps * self.settings.accumulation * effort
        return self.batches.take((number - 1) * count, count)

    def __call__(
        self,
        adapter: Tensors,
        number: int,
        effort: int = 1,
        held: Tensors | None = None,
        *,
        stage: int = 0,
        fresh: Sequence[Tokens] = (),
    ) -> dict[str, Tensor]:
        """Turn ``number``'s steps from ``adapter``, or ``effort`` times as many.

        The learning rate is that of round ``stage``, or else of round ``number``. ``fresh``
        rows, such as the member's own episodes, take the place of up to three batches in four.
        """
        batches = self.batches_of(number, effort)
        if fresh:
            size, seed = self.settings.batch_size, seeds.derive(self.seed, "fresh", number)
            own = Batches(fresh, self.learner.max_length, size, seed, by_length=False)
            places = [at for at in range(len(batches)) if at % _REHEARSED_EVERY != 1]
            for at, batch in zip(places, own.take(0, -(-len(fresh) // size)), strict=False):
                batches[at] = batch
        settings = self.settings.in_round(stage or number, self.rounds)
        job = Job({**self.frozen, **adapter}, batches)
        if held is None:
            (trained,) = self.learner.train_all([job], settings)
        else:
            trained = self.learner.train(*job, settings, held)
        return {key: trained[key] for key in adapter}


def train_together(
    members: Sequence[LocalTraining],
    adapters: Sequence[Tensors],
    number: int,
    settings: TrainSettings,
) -> list[dict[str, Tensor]]:
    """Each member's turn ``number`` from its own adapter. They share a learner, so a GPU can take
    them in one batch."""
    pairs = list(zip(members, adapters, strict=True))
    jobs = [Job({**own.frozen, **adapter}, own.batches_of(number)) for own, adapter in pairs]
    trained = members[0].learner.train_all(jobs, settings)
    return [{key: each[key] for key in adapters[0]} for each in trained]


def train_alone(member: LocalTraining, start: Tensors, progress: Progress, stage: str) -> Tensors:
    """What a member gets from its batches and learning rates, with no merging between rounds."""
    adapter = start
    for number in range(1, member.rounds + 1):
        progress(stage, number - 1, member.rounds)
        adapter = member(adapter, number)
    return adapter
