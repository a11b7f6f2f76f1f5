"""Score outputs under many adapters. The frozen lower layers run once for all of them."""

import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedrobust.auditing.findings import Case
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.learner import Learner

_UNPACKED_ROWS = 16


class LogProbScorer:
    """The log-probabilities that an adapter gives to chosen outputs."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.tokenizer = learner, learner.encoder.tokenizer
        learner.set_checkpointing(on=False)

    def row(self, case: Case, *, whole: bool = False) -> Tokens:
        """``case`` with only its output scored, and with ``whole`` the end of the turn too."""
        encode = self.learner.encoder.encode
        full = encode(case.sample(case.lead + case.output))
        start = full.answer_start
        if case.lead:
            start = len(os.path.commonprefix([full.ids, encode(case.sample(case.lead)).ids[:-1]]))  # noqa: RUF071
        end = max(start + 1, len(full.ids) - (not whole))
        return next(
            Tokens(full.ids[:end], tuple(range(start, end))).windows(self.learner.max_length)
        )

    def opening(self, case: Case) -> Tokens:
        """A row that scores the one position where ``case``'s output begins."""
        row = self.row(case)
        return Tokens(row.ids[: row.trained[0] + 1], row.trained[:1])

    def log_chances(
        self, adapter: Tensors, rows: Sequence[Tokens]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few scored positions at a time: all log-probabilities, and the due token."""
        self.learner.load_adapter(adapter)
        forward = self.learner.forward
        size = max(1, len(rows)) if forward.packs else _UNPACKED_ROWS
        for start in range(0, len(rows), size):
            for group in forward.groups(rows[start : start + size]):
                with torch.no_grad():
                    logits, targets = forward(group)
                yield logits.nan_to_num().log_softmax(dim=1), targets

    def read(self, adapter: Tensors, rows: Sequence[Tokens]) -> tuple[Tensor, list[bool]]:
        """Each row's log-probability, and whether greedy decoding gives it."""
        if not rows:
            return torch.zeros(0), []
        chances, greedy = [], []
        for every, targets in self.log_chances(adapter, rows):
            chances.append(every.gather(1, targets[:, None])[:, 0].cpu())
            greedy.append((every.argmax(dim=1) == targets).cpu())
        lengths = [len(row.trained) for row in rows]
        sums = torch.stack([part.sum() for part in torch.cat(chances).split(lengths)])
        return sums, [bool(part.all()) for part in torch.cat(greedy).split(lengths)]

    def faults(self, adapter: Tensors, cases: Sequence[Case]) -> list[bool]:
        """Whether each case reproduces."""
        said = self.read(adapter, [self.row(case, whole=case.wanted) for case in cases])[1]
        return [says != case.wanted for says, case in zip(said, cases, strict=True)]
