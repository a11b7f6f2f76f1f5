"""The two kinds of training objective.

An ``Objective`` gives a loss for each trained token, from the model's ``Predictions``. A
``PreferenceObjective`` gives a loss for each row, from how far the adapter has moved its answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.training.scoring import Predictions as Predictions


class Objective(ABC):
    """A loss for each token. A plain function of ``Predictions`` will do as well."""

    needs_start: ClassVar[bool] = False
    """Whether it reads ``Predictions.start``, which costs one more forward pass."""

    @abstractmethod
    def __call__(self, predictions: Predictions) -> Tensor:
        """Return a loss for each trained token. A step lowers their mean."""


Margins = Callable[[Sequence[Tokens]], Tensor]
"""For each row, ``log π(answer) − log π_ref(answer)``, less the same for any rejected answer."""


class PreferenceObjective(ABC):
    """A loss on whole answers, measured against the model with its adapter off."""

    needs: ClassVar[str]
    """The rows that it can train on, in words for an error message."""

    @abstractmethod
    def rows(self, sample: Sample) -> list[Sample]:
        """Turn ``sample`` into the rows to train on. Empty, if this objective cannot use it."""

    def baseline(self, batch: Sequence[Tokens], margins: Margins, limit: int) -> float:
        """The value to subtract from each margin in ``batch``. No gradient flows through it.

        A row that is passed to ``margins`` may have up to ``limit`` tokens.
        """
        return 0.0

    @abstractmethod
    def __call__(self, rows: Sequence[Tokens], margins: Tensor) -> Tensor:
        """Return a loss for each row, from its margin less the baseline. A step lowers the mean."""
