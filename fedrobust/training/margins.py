"""Margins, on which preference objectives and preference accuracy are computed.

An answer's *log-ratio* is its log-probability under the adapter, less that under the reference,
which is the base model. A labelled row's *margin* is its answer's log-ratio. A pair's margin is
the chosen answer's log-ratio, less the rejected answer's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.helpers import rescale_adapter_scale
from torch import Tensor

from fedrobust.data.tokens import Tokens
from fedrobust.training.batches import Batch, Group
from fedrobust.training.forward import Forward
from fedrobust.training.scoring import sides_of


def margins_from(rows: Sequence[Tokens], log_ratios: Iterator[Tensor]) -> Tensor:
    """Each row's margin. ``log_ratios`` gives a row's, and then that of any rejected answer."""
    margins = []
    for row in rows:
        margin = next(log_ratios)
        if row.rejected:
            margin = margin - next(log_ratios)
        margins.append(margin)
    return torch.stack(margins)


class AdapterMargins:
    """Computes margins under the adapter that is loaded.

    The reference is the same model with its adapter scaled to zero, so no copy of it is held. It
    never changes, so it is run only once for each group of rows.
    """

    def __init__(self, model: Any, forward: Forward) -> None:
        self._model = model
        self._forward = forward
        self._references: dict[tuple[Group, bool], list[float]] = {}
        """By group, and by whether it was run in mixed precision."""

    def __call__(self, batch: Batch) -> Tensor:
        """The margin of each row. ``batch`` should be one of ``Scorer.batches``."""
        group_ratios = []
        for part in self.parts(batch):
            sides = [side for row in part for side in sides_of(row)]
            group_ratios += [self._log_ratios(group) for group in self._forward.groups(sides)]
        return margins_from(batch, iter(torch.cat(group_ratios)))

    def parts(self, batch: Batch) -> list[Sequence[Tokens]]:
        """The rows that are run together.

        If the forward pass packs, each row goes alone, so that a pair's prompt is computed once.
        """
        if self._forward.packs:
            return [[row] for row in batch]
        return [batch]

    def reference(self, group: Group) -> list[float]:
        """The log-probability of each row's answer, with the adapter off."""
        key = (group, self._forward.linears.mixed)
        if key not in self._references:
            with torch.no_grad(), rescale_adapter_scale(self._model, 0):
                self._references[key] = self._forward.predictions(group).row_log_probs().tolist()
        return self._references[key]

    def _log_ratios(self, group: Group) -> Tensor:
        reference = self.reference(group)
        log_probs = self._forward.predictions(group).row_log_probs()
        return log_probs - log_probs.new_tensor(reference)
