"""Compute one optimiser step's gradient, under any objective, in as many passes as memory needs.

``Learner`` calls ``Gradients.loss`` for each batch of a turn, and then ``Gradients.accumulate``
with the losses of each step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedrobust.training.batches import Batch
from fedrobust.training.forward import Forward
from fedrobust.training.margins import AdapterMargins
from fedrobust.training.objectives import TokenObjective, objective_for
from fedrobust.training.objectives.base import PreferenceObjective
from fedrobust.training.scoring import Scorer


class BatchLoss(NamedTuple):
    """A batch's loss, which is not computed until it is backpropagated."""

    unit: Literal["tokens", "rows"]
    """What the loss is averaged over."""
    size: int
    """The number of those units in the whole batch."""
    pass_losses: Callable[[], Iterator[Tensor]]
    """Yields the summed loss of one pass at a time, so only one pass's activations are held."""


class Gradients:
    """Backpropagates losses into the adapter that is loaded."""

    def __init__(self, forward: Forward, margins: AdapterMargins, max_length: int) -> None:
        self._forward = forward
        self._scorer = Scorer(forward)
        self._margins = margins
        self._max_length = max_length
        self.checkpointing = False
        """Whether the model is checkpointed, which allows a larger pass. The learner sets this."""

    def loss(self, batch: Batch, objective_name: str, process_rows: slice) -> BatchLoss:
        """This process's part of the loss of ``batch``, which is that of ``batch[process_rows]``.

        Call it with the turn's first adapter loaded, which some objectives compare with.
        """
        objective = objective_for(objective_name, batch)
        rows = batch[process_rows]
        if isinstance(objective, PreferenceObjective):
            pass_losses = partial(self._preference_losses, batch, rows, objective)
            return BatchLoss("rows", len(batch), pass_losses)

        start_log_probs = None
        if rows and getattr(objective, "needs_start", False):
            start_log_probs = self._forward.budget.retrying(partial(self._log_probs, rows))
        pass_losses = partial(self._token_losses, rows, objective, start_log_probs)
        return BatchLoss("tokens", sum(len(row.trained) for row in batch), pass_losses)

    def accumulate(
        self, step: Sequence[BatchLoss], scale: float, zero_gradients: Callable[[], None]
    ) -> None:
        """Set the gradients to those of the step's loss, times ``scale``.

        That loss is the mean over the step's tokens, plus the mean over its preference rows.
        """

        def backward() -> None:
            zero_gradients()
            for batch_loss in step:
                size = sum(other.size for other in step if other.unit == batch_loss.unit)
                for pass_loss in batch_loss.pass_losses():
                    (pass_loss / (size / scale)).backward()

        with self._forward.training():
            self._forward.budget.retrying(backward)

    @property
    def _pass_tokens(self) -> int:
        return self._forward.budget.training_tokens(checkpointing=self.checkpointing)

    def _log_probs(self, rows: Batch) -> Tensor:
        """The trained tokens' log-probabilities, rounded as they are in a training pass."""
        with torch.no_grad(), self._forward.training():
            passes = self._scorer.predictions(rows, self._pass_tokens)
            return torch.cat([predictions.log_probs for predictions in passes])

    def _token_losses(
        self, rows: Batch, objective: TokenObjective, start_log_probs: Tensor | None
    ) -> Iterator[Tensor]:
        first_token = 0
        for predictions in self._scorer.predictions(rows, self._pass_tokens):
            end_token = first_token + len(predictions.targets)
            if start_log_probs is not None:
                predictions = replace(predictions, start=start_log_probs[first_token:end_token])
            loss = objective(predictions).sum()
            del predictions  # or its logits would be held through the backward and the next pass
            yield loss
            first_token = end_token

    def _preference_losses(
        self, whole_batch: Batch, rows: Batch, objective: PreferenceObjective
    ) -> Iterator[Tensor]:
        with torch.no_grad():
            baseline = objective.baseline(whole_batch, self._margins_of, self._max_length)
        for batch in self._scorer.batches(rows, self._pass_tokens):
            for part in self._margins.parts(batch):
                yield objective(part, self._margins(part) - baseline).sum()

    def _margins_of(self, rows: Batch) -> Tensor:
        batches = self._scorer.batches(rows, self._pass_tokens)
        return torch.cat([self._margins(batch) for batch in batches])
