"""Ask how likely an adapter is to give the outputs of an audit's cases.

``LogProbScorer`` turns cases into rows of tokens, and reads those with the learner's scorer. Within
``learner.forward.reusing_rows()``, the frozen lower layers run once for all adapters.
"""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedrobust.auditing.findings import Case
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.learner import Learner
from fedrobust.training.scoring import Chunk


class LogProbScorer:
    """The log-probabilities that an adapter gives to chosen outputs."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.tokenizer = learner.encoder.tokenizer
        learner.set_checkpointing(on=False)

    def row(self, case: Case, *, with_end_token: bool = False) -> Tokens:
        """Encode ``case`` so that only its output is scored, and not the lead before it.

        With ``with_end_token``, the token that ends the turn is scored too. An output that does not
        fit one window is cut.
        """
        encode = self.learner.encoder.encode
        tokens = encode(case.sample(case.lead + case.output))
        start = tokens.answer_start
        if case.lead:
            lead_ids = encode(case.sample(case.lead)).ids[:-1]
            start = len(os.path.commonprefix([tokens.ids, lead_ids]))  # noqa: RUF071 (not paths)
        end = len(tokens.ids) if with_end_token else len(tokens.ids) - 1
        end = max(end, start + 1)  # at least one token is scored
        scored = Tokens(tokens.ids[:end], tuple(range(start, end)))
        return next(scored.windows(self.learner.max_length))

    def first_token_row(self, case: Case) -> Tokens:
        """Encode ``case`` so that only the first token of its output is scored."""
        row = self.row(case)
        return Tokens(row.ids[: row.trained[0] + 1], row.trained[:1])

    def read_vocabulary(
        self, adapter: Tensors, rows: Sequence[Tokens], read: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Read something from the whole vocabulary's log-probabilities at each scored position.

        ``read`` is given a matrix with a row for each of some positions, and returns a smaller one.
        Its results are joined on the CPU.
        """

        def read_chunk(chunk: Chunk) -> Tensor:
            return read(chunk.logits.nan_to_num_().log_softmax(dim=1)).cpu()

        self.learner.load_adapter(adapter)
        return torch.cat(self.learner.scorer.map_chunks(rows, read_chunk))

    def score_rows(self, adapter: Tensors, rows: Sequence[Tokens]) -> tuple[Tensor, list[bool]]:
        """Each row's log-probability, and whether greedy decoding gives its scored tokens."""
        if rows:
            self.learner.load_adapter(adapter)
        scores = self.learner.scorer.score(rows, finite=True)
        return scores.row_log_probs(), scores.row_is_greedy()

    def faults(self, adapter: Tensors, cases: Sequence[Case]) -> list[bool]:
        """For each case, whether the adapter misses a wanted output or gives an unwanted one."""
        rows = [self.row(case, with_end_token=case.wanted) for case in cases]
        _, gives_output = self.score_rows(adapter, rows)
        return [gives != case.wanted for gives, case in zip(gives_output, cases, strict=True)]
