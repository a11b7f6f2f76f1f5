"""Group relative policy optimisation: Shao et al., 2024, https://arxiv.org/abs/2402.03300."""

import torch
from torch import Tensor

from fedrobust.training.objectives.base import Objective, Predictions

_CLIP = 0.2
"""How far a token's probability ratio may move from 1 before it gains nothing more."""


class GRPO(Objective):
    """Make an episode likelier if its advantage is positive, and less likely if it is negative.

    This is PPO's clipped loss. The ratio is a token's probability under the current adapter, over
    that under the adapter with which the turn began. A row with no advantage counts as 1.
    """

    needs_start = True

    def __call__(self, predictions: Predictions) -> Tensor:
        assert predictions.start is not None, "needs_start asks for it"
        ratio = (predictions.log_probs - predictions.start).exp()
        token_advantages: list[float] = []
        for row in predictions.rows:
            row_advantage = 1 if row.advantage is None else row.advantage
            token_advantages += [row_advantage] * len(row.trained)
        advantage = ratio.new_tensor(token_advantages)
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantage)
