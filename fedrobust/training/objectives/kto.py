"""Kahneman-Tversky optimisation: Ethayarajh et al., 2024, https://arxiv.org/abs/2402.01306."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.training.objectives.base import Margins, PreferenceObjective


@dataclass(frozen=True)
class KTO(PreferenceObjective):
    """Raise good answers' chances and lower bad ones'. A pair counts as one of each.

    Where one kind is rare, the paper raises its weight until the two kinds' totals are about even.
    """

    beta: PositiveFloat = 0.1
    good_weight: PositiveFloat = 1.0
    bad_weight: PositiveFloat = 1.0

    needs = "answers that are labelled true or false"

    def rows(self, sample: Sample) -> list[Sample]:
        if not sample.rejected:
            return [] if sample.good is None else [sample]
        chosen = replace(sample.without_preference(), good=True)
        rejected = replace(sample.flipped().without_preference(), good=False)
        return [chosen, rejected]

    def baseline(self, batch: Sequence[Tokens], margins: Margins, limit: int) -> float:
        """The paper's estimate of the KL divergence between the adapter and the reference.

        It is the mean margin of mismatched rows: each prompt with the previous row's answer.
        """
        if len(batch) <= 1:
            return 0.0
        mismatched = [_mismatch(row, batch[index - 1], limit) for index, row in enumerate(batch)]
        return max(0.0, float(margins(mismatched).mean()))

    def __call__(self, rows: Sequence[Tokens], margins: Tensor) -> Tensor:
        signs = margins.new_tensor([1 if row.good else -1 for row in rows])
        weights = margins.new_tensor(
            [self.good_weight if row.good else self.bad_weight for row in rows]
        )
        return weights * (1 - (self.beta * signs * margins).sigmoid())


def _mismatch(prompt_row: Tokens, answer_row: Tokens, max_length: int) -> Tokens:
    """One row's prompt followed by another row's answer, cut to ``max_length`` tokens."""
    prompt_length = prompt_row.trained[0]
    answer_start = answer_row.trained[0]
    ids = prompt_row.ids[:prompt_length] + answer_row.ids[answer_start:]
    trained = tuple(position - answer_start + prompt_length for position in answer_row.trained)
    return Tokens(ids, trained).truncate(max_length, prompt_length)
