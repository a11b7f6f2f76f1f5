"""An example training objective, and an example metric.

An objective returns a loss for each trained token. A metric scores an answer from 0 to 1.
"""

from dataclasses import dataclass
from difflib import SequenceMatcher

from torch import Tensor

from fedrobust import Objective, Predictions


@dataclass(frozen=True)
class Focal(Objective):
    """Focal loss, which down-weights easy tokens: Lin et al., 2017, arxiv.org/abs/1708.02002."""

    gamma: float = 2.0

    def __call__(self, predictions: Predictions) -> Tensor:
        probabilities = predictions.log_probs.exp()
        weights = (1 - probabilities) ** self.gamma
        return -weights * predictions.log_probs


def shared_characters(answer: str, expected: str) -> float:
    """The share of the two texts' characters that lie in matching runs."""
    return SequenceMatcher(None, answer, expected).ratio()
