"""One member's training, round by round."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedrobust import seeds
from fedrobust.adapters.payload import Tensors
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.training.batches import Batches
from fedrobust.training.learner import Learner
from fedrobust.training.settings import TrainSettings


@dataclass(frozen=True)
class LocalTraining:
    learner: Learner
    samples: Sequence[Sample]
    settings: TrainSettings
    rounds: int
    seed: int
    frozen: Tensors
    """Factors that every member has, and that are neither trained nor sent."""

    @cached_property
    def batches(self) -> Batches:
        return self.learner.batches(self.samples, self.settings.batch_size, self.seed)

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
        rows, such as the member's own episodes, take the place of up to every second batch.
        """
        count = self.settings.steps * self.settings.accumulation * effort
        batches = self.batches.take((number - 1) * count, count)
        if fresh:
            size, seed = self.settings.batch_size, seeds.derive(self.seed, "fresh", number)
            own = Batches(fresh, self.learner.max_length, size, seed, by_length=False)
            taken = own.take(0, min(-(-len(fresh) // size), (count + 1) // 2))
            batches[: 2 * len(taken) : 2] = taken
        settings = self.settings.in_round(stage or number, self.rounds)
        trained = self.learner.train({**self.frozen, **adapter}, batches, settings, held)
        return {key: trained[key] for key in adapter}
