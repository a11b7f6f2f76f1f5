"""Ask how likely an adapter is to give the outputs of an audit's cases.

``LogProbScorer`` turns cases into rows of tokens, and reads those with the learner's scorer. Within
``learner.forward.reusing_rows()``, the frozen lower layers run once for all adapters.
"""

import os
from collections.abc import Iterator, Sequence

from torch import Tensor

from fedrobust.auditing.findings import Case
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.learner import Learner
from fedrobust.training.scoring import Chunk, TokenScores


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

    def vocabulary_log_probs(
        self, adapter: Tensors, rows: Sequence[Tokens]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the log-probabilities of the whole vocabulary, for a chunk of scored positions.

        With each chunk come the tokens that the rows have in those positions.
        """
        for chunk in self._finite_chunks(adapter, rows):
            yield chunk.logits.log_softmax(dim=1), chunk.targets

    def score_rows(self, adapter: Tensors, rows: Sequence[Tokens]) -> tuple[Tensor, list[bool]]:
        """Each row's log-probability, and whether greedy decoding gives its scored tokens."""
        scores = TokenScores.of(rows, self._finite_chunks(adapter, rows))
        return scores.row_log_probs(), scores.row_is_greedy()

    def faults(self, adapter: Tensors, cases: Sequence[Case]) -> list[bool]:
        """For each case, whether the adapter misses a wanted output or gives an unwanted one."""
        rows = [self.row(case, with_end_token=case.wanted) for case in cases]
        _, gives_output = self.score_rows(adapter, rows)
        return [gives != case.wanted for gives, case in zip(gives_output, cases, strict=True)]

    def _finite_chunks(self, adapter: Tensors, rows: Sequence[Tokens]) -> Iterator[Chunk]:
        """The scorer's chunks, with any NaN or infinite logit replaced by a number."""
        if not rows:
            return
        self.learner.load_adapter(adapter)
        for chunk in self.learner.scorer.chunks(rows):
            yield chunk._replace(logits=chunk.logits.nan_to_num())
