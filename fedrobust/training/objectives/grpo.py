"""Group relative policy optimisation: Shao et al., 2024, https://arxiv.org/abs/2402.03300."""

from torch import Tensor

from fedrobust.training.objectives.base import Predictions


def grpo(predictions: Predictions) -> Tensor:
    """Make an episode likelier if its advantage is positive, and less likely if it is negative.

    A row whose advantage is None is imitated, as if that were 1. PPO's clipping is left out: an
    episode is trained on only once, a few steps after it was sampled, and the ratio would cost
    another forward pass. There is no KL term either, as by default in TRL.
    """
    advantages: list[float] = []
    for row in predictions.rows:
        advantages += [1 if row.advantage is None else row.advantage] * len(row.trained)
    return -predictions.log_probs * predictions.log_probs.new_tensor(advantages)
