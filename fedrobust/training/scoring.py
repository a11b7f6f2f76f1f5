"""The one scorer: what a model predicts for the trained tokens of some rows.

Training, evaluation, screening and the audit all read a model through ``Scorer``::

    learner.load_adapter(adapter)
    scores = learner.scorer.score(rows)
    losses = -scores.row_log_probs()

It bounds memory in two ways, at the sizes in ``budget.py``. Neither changes a result beyond
rounding:

- Batching. ``Scorer.batches`` limits the tokens that go through the model together.
- Chunking. Logits take tokens × vocabulary floats, so a large pass stops at the hidden states, and
  ``Predictions`` makes the logits of a few hundred tokens at a time.

Results always come in the order of the rows. How one pass runs is the job of ``forward.py``.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fedrobust.data.tokens import Tokens
from fedrobust.progress import Progress, silent
from fedrobust.training.budget import MemoryBudget
from fedrobust.training.memory import CHUNK_TOKENS

T = TypeVar("T")


class Chunk(NamedTuple):
    """Some consecutive trained tokens. Each tensor has one entry for each of them."""

    logits: Tensor
    targets: Tensor
    """The ids of the tokens, which the model should predict."""
    hidden: Tensor
    """The input of the output layer."""


@dataclass(frozen=True)
class Predictions:
    """The model's predictions for the trained tokens of one forward pass, row after row.

    An objective reads ``rows``, ``targets``, ``log_probs`` and, if it must, ``logits``.
    """

    rows: Sequence[Tokens]
    outputs: Tensor
    """The logits. If ``head`` is set, the hidden states from which it makes them."""
    targets: Tensor
    head: Callable[[Tensor], Tensor] | None = None
    """The output layer, if the pass has too many trained tokens to make their logits at once."""
    start: Tensor | None = None
    """For an objective with ``needs_start``: ``log_probs`` under the turn's first adapter."""
    hidden: Tensor | None = None
    """The input of the output layer."""
    chunk_tokens: int = CHUNK_TOKENS

    @cached_property
    def logits(self) -> Tensor:
        """All logits at once. This can take much memory, which ``log_probs`` does not."""
        return self._logits_from(self.outputs)

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of each target.

        A chunk's logits are dropped after use, and made again in the backward pass.
        """
        if self.head is None:
            return _target_log_probs(self.outputs, self.targets)

        def chunk_log_probs(outputs: Tensor, targets: Tensor) -> Tensor:
            return _target_log_probs(self._logits_from(outputs), targets)

        chunks = [
            checkpoint(chunk_log_probs, self.outputs[span], self.targets[span], use_reentrant=False)
            for span in self._chunk_spans()
        ]
        return torch.cat(chunks)

    def row_log_probs(self) -> Tensor:
        """For each row, the sum of its targets' log-probabilities."""
        return _sum_by_row(self.log_probs, self.rows)

    def map_chunks(self, reduce: Callable[[Chunk], T]) -> list[T]:
        """Call ``reduce`` on each chunk. Its logits are freed before the next chunk's are made."""
        return [reduce(self._chunk(span)) for span in self._chunk_spans()]

    def _chunk(self, span: slice) -> Chunk:
        assert self.hidden is not None, "a forward pass records them"
        return Chunk(self._logits_from(self.outputs[span]), self.targets[span], self.hidden[span])

    def _chunk_spans(self) -> list[slice]:
        starts = range(0, len(self.targets), self.chunk_tokens)
        return [slice(start, start + self.chunk_tokens) for start in starts]

    def _logits_from(self, outputs: Tensor) -> Tensor:
        return outputs if self.head is None else self.head(outputs)


@dataclass(frozen=True)
class TokenScores:
    """How well the model predicts ``rows``. Each tensor has an entry for each trained token."""

    rows: Sequence[Tokens]
    log_probs: Tensor
    is_greedy: Tensor
    """Whether the token is the likeliest one in its place."""

    def row_log_probs(self) -> Tensor:
        """For each row, the sum of its trained tokens' log-probabilities."""
        return _sum_by_row(self.log_probs, self.rows)

    def row_is_greedy(self) -> list[bool]:
        """For each row, whether greedy decoding gives exactly its trained tokens."""
        return [bool(part.all()) for part in self.is_greedy.split(_trained_counts(self.rows))]


class ForwardPass(Protocol):
    """What the scorer needs of ``forward.Forward``, where each member is described."""

    budget: MemoryBudget
    packs: bool
    can_chunk_logits: bool

    def can_join(self, length: int) -> bool: ...

    def groups(self, rows: Sequence[Tokens]) -> Iterator[tuple[Tokens, ...]]: ...

    def predictions(self, group: tuple[Tokens, ...]) -> Predictions: ...


class Scorer:
    """Scores any number of rows under the adapter that is loaded.

    Rows are cut into *batches* that fit in memory, and the forward pass cuts a batch into
    *groups*, each of which is one call of the model.
    """

    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward

    def score(
        self, rows: Sequence[Tokens], progress: Progress = silent, *, finite: bool = False
    ) -> TokenScores:
        """Score each trained token of ``rows``, without gradients.

        With ``finite``, any NaN or infinite logit is first replaced by a number.
        """

        def score_chunk(chunk: Chunk) -> tuple[Tensor, Tensor]:
            logits = chunk.logits.nan_to_num_() if finite else chunk.logits
            is_greedy = likeliest_tokens(logits) == chunk.targets
            return _target_log_probs(logits, chunk.targets).cpu(), is_greedy.cpu()

        log_probs = [torch.zeros(0)]
        is_greedy = [torch.zeros(0, dtype=torch.bool)]
        for chunk_log_probs, chunk_is_greedy in self.map_chunks(rows, score_chunk, progress):
            log_probs.append(chunk_log_probs)
            is_greedy.append(chunk_is_greedy)
        return TokenScores(rows, torch.cat(log_probs), torch.cat(is_greedy))

    def map_chunks(
        self, rows: Sequence[Tokens], reduce: Callable[[Chunk], T], progress: Progress = silent
    ) -> list[T]:
        """Call ``reduce`` on each chunk of the trained tokens' logits, without gradients.

        It should return something small. If memory runs out, a pass is made again in parts.
        """

        def reduce_group(group: tuple[Tokens, ...]) -> list[T]:
            return self._forward.predictions(group).map_chunks(reduce)

        return self._map_groups(rows, reduce_group, progress)

    def map_rows(self, rows: Sequence[Tokens], reduce: Callable[[Chunk], T]) -> list[list[T]]:
        """As ``map_chunks``, but no chunk spans two rows. Each row gets a list of results."""

        def reduce_group(group: tuple[Tokens, ...]) -> list[list[T]]:
            results: list[list[T]] = [[] for _ in group]
            row_of_token = (index for index, row in enumerate(group) for _ in row.trained)

            def reduce_by_row(chunk: Chunk) -> None:
                start = 0
                for index, count in Counter(islice(row_of_token, len(chunk.targets))).items():
                    span = slice(start, start + count)
                    part = Chunk(chunk.logits[span], chunk.targets[span], chunk.hidden[span])
                    results[index].append(reduce(part))
                    start += count

            self._forward.predictions(group).map_chunks(reduce_by_row)
            return results

        return self._map_groups(rows, reduce_group, silent)

    @torch.no_grad()
    def _map_groups(
        self,
        rows: Sequence[Tokens],
        reduce_group: Callable[[tuple[Tokens, ...]], list[T]],
        progress: Progress,
    ) -> list[T]:
        """Cut ``rows`` into groups that fit, and join the lists that ``reduce_group`` returns."""
        results: list[T] = []
        rows_done = 0

        def reduce_remaining_rows() -> None:
            nonlocal rows_done
            for group in self._groups(rows[rows_done:], max_tokens=None):
                results.extend(reduce_group(group))
                rows_done += len(group)
                progress("Evaluating", rows_done, len(rows))

        self._forward.budget.retrying(reduce_remaining_rows)
        return results

    def predictions(self, rows: Sequence[Tokens], max_tokens: int) -> Iterator[Predictions]:
        """Yield each pass's predictions, for training. A pass runs when it is asked for."""
        for group in self._groups(rows, max_tokens):
            yield self._forward.predictions(group)

    def batches(
        self, rows: Sequence[Tokens], max_tokens: float | None = None
    ) -> list[list[Tokens]]:
        """Cut ``rows``, in order, into batches of up to ``max_tokens``. A longer row goes alone.

        Padding counts, on a model that needs it, and so do both sides of a preference pair. The
        default limit suits passes without gradients.
        """
        budget = self._forward.budget
        if max_tokens is None:
            # A forward pass that packs cuts any batch into small groups by itself.
            max_tokens = math.inf if self._forward.packs else budget.scoring_tokens
        # A model that cannot make its logits in chunks gets one chunk's worth in a pass.
        max_trained = math.inf if self._forward.can_chunk_logits else budget.chunk_tokens
        longest = max((len(side.ids) for row in rows for side in sides_of(row)), default=0)
        pads = not self._forward.can_join(longest)

        batches: list[list[Tokens]] = []
        size = _BatchSize()
        for row in rows:
            size = size.plus(row)
            tokens = size.sequences * size.longest if pads else size.tokens
            fits = tokens <= max_tokens and size.trained <= max_trained
            if batches and fits:
                batches[-1].append(row)
            else:
                batches.append([row])
                size = _BatchSize().plus(row)
        return batches

    def _groups(self, rows: Sequence[Tokens], max_tokens: int | None) -> list[tuple[Tokens, ...]]:
        groups: list[tuple[Tokens, ...]] = []
        for batch in self.batches(rows, max_tokens):
            groups += self._forward.groups(batch)
        return groups


class _BatchSize(NamedTuple):
    """Running totals over the sequences in a batch."""

    sequences: int = 0
    longest: int = 0
    tokens: int = 0
    trained: int = 0

    def plus(self, row: Tokens) -> "_BatchSize":
        sides = sides_of(row)
        lengths = [len(side.ids) for side in sides]
        return _BatchSize(
            sequences=self.sequences + len(sides),
            longest=max(self.longest, *lengths),
            tokens=self.tokens + sum(lengths),
            trained=self.trained + sum(_trained_counts(sides)),
        )


def sides_of(row: Tokens) -> list[Tokens]:
    """The sequences in a row: the row itself, and then a preference pair's rejected side."""
    return [row, row.rejected] if row.rejected else [row]


def windows_by_length(
    sequences: Sequence[Tokens], max_length: int
) -> tuple[list[Tokens], list[int]]:
    """Cut ``sequences`` into windows, and sort those by length so that they need little padding.

    Returns the windows, and for each the index of the sequence that it came from.
    """
    pairs = [
        (window, index)
        for index, sequence in enumerate(sequences)
        for window in sequence.windows(max_length)
    ]
    pairs.sort(key=lambda pair: len(pair[0].ids))
    return [window for window, _ in pairs], [index for _, index in pairs]


def likeliest_tokens(logits: Tensor) -> Tensor:
    """The argmax of the last dimension of float32 ``logits``."""
    if logits.is_cpu:  # NumPy's is ten times as fast as torch's
        return torch.from_numpy(logits.numpy().argmax(axis=-1))
    return logits.argmax(dim=-1)


def _target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy(logits, targets, reduction="none")


def _trained_counts(rows: Sequence[Tokens]) -> list[int]:
    return [len(row.trained) for row in rows]


def _sum_by_row(token_values: Tensor, rows: Sequence[Tokens]) -> Tensor:
    if not rows:
        return token_values.new_zeros(0)
    return torch.stack([part.sum() for part in token_values.split(_trained_counts(rows))])
