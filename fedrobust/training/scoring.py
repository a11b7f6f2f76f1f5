"""The one scorer: what a model predicts for the trained tokens of some rows.

Training, evaluation, screening and the audit all read a model through ``Scorer``::

    learner.load_adapter(adapter)
    scores = learner.scorer.score(rows)
    losses = -scores.row_log_probs()

It bounds memory in two ways, and neither changes a result beyond rounding:

- Batching. ``Scorer.batches`` limits the tokens that go through the model together.
- Chunking. Logits take tokens × vocabulary floats, so a large pass stops at the hidden states, and
  ``Predictions`` makes the logits of ``CHUNK_TOKENS`` tokens at a time.

Results always come in the order of the rows. How one pass runs is the job of ``forward.py``.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fedrobust.data.tokens import Tokens
from fedrobust.progress import Progress, silent

CHUNK_TOKENS = 512
"""The most tokens whose logits are held at once."""
PASS_TOKENS = 4096
"""The most tokens in a pass without gradients, unless one row is longer. It does not follow the
free memory, so that scores repeat to the bit."""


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

    def chunks(self) -> Iterator[Chunk]:
        """Yield the logits of ``CHUNK_TOKENS`` tokens at a time."""
        assert self.hidden is not None, "a forward pass records them"
        for span in self._chunk_spans():
            logits = self._logits_from(self.outputs[span])
            yield Chunk(logits, self.targets[span], self.hidden[span])

    def _chunk_spans(self) -> list[slice]:
        starts = range(0, len(self.targets), CHUNK_TOKENS)
        return [slice(start, start + CHUNK_TOKENS) for start in starts]

    def _logits_from(self, outputs: Tensor) -> Tensor:
        return outputs if self.head is None else self.head(outputs)


@dataclass(frozen=True)
class TokenScores:
    """How well the model predicts ``rows``. Each tensor has an entry for each trained token."""

    rows: Sequence[Tokens]
    log_probs: Tensor
    is_greedy: Tensor
    """Whether the token is the likeliest one in its place."""

    @classmethod
    def of(cls, rows: Sequence[Tokens], chunks: Iterable[Chunk]) -> Self:
        """Reduce the ``chunks`` of ``rows`` to their scores, on the CPU."""
        log_probs = [torch.zeros(0)]
        is_greedy = [torch.zeros(0, dtype=torch.bool)]
        for chunk in chunks:
            log_probs.append(_target_log_probs(chunk.logits, chunk.targets).cpu())
            is_greedy.append((chunk.logits.argmax(dim=1) == chunk.targets).cpu())
        return cls(rows, torch.cat(log_probs), torch.cat(is_greedy))

    def row_log_probs(self) -> Tensor:
        """For each row, the sum of its trained tokens' log-probabilities."""
        return _sum_by_row(self.log_probs, self.rows)

    def row_is_greedy(self) -> list[bool]:
        """For each row, whether greedy decoding gives exactly its trained tokens."""
        return [bool(part.all()) for part in self.is_greedy.split(_trained_counts(self.rows))]


class BatchLimit(NamedTuple):
    """The most that one batch may hold. A preference pair is one row, with both sides' tokens."""

    tokens: float = math.inf
    """Padding counts, on a model that needs it."""
    rows: float = math.inf


class ForwardPass(Protocol):
    """What the scorer needs of ``forward.Forward``, where each member is described."""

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

    def score(self, rows: Sequence[Tokens], progress: Progress = silent) -> TokenScores:
        """Score each trained token of ``rows``, without gradients."""
        return TokenScores.of(rows, self.chunks(rows, progress))

    @torch.no_grad()
    def chunks(self, rows: Sequence[Tokens], progress: Progress = silent) -> Iterator[Chunk]:
        """Yield the logits of all trained tokens, a chunk at a time and without gradients."""
        groups = self._groups(rows, limit=None)
        for done, group in enumerate(groups, 1):
            yield from self._forward.predictions(group).chunks()
            progress("Evaluating", done, len(groups))

    def row_chunks(self, rows: Sequence[Tokens]) -> Iterator[tuple[int, Chunk]]:
        """As ``chunks``, but cut so that each lies within one row, whose index comes with it."""
        row_of_token = (index for index, row in enumerate(rows) for _ in row.trained)
        for chunk in self.chunks(rows):
            tokens_by_row = Counter(islice(row_of_token, len(chunk.targets)))
            start = 0
            for index, count in tokens_by_row.items():
                span = slice(start, start + count)
                yield index, Chunk(chunk.logits[span], chunk.targets[span], chunk.hidden[span])
                start += count

    def predictions(self, rows: Sequence[Tokens], limit: BatchLimit) -> Iterator[Predictions]:
        """Yield each pass's predictions, for training. A pass runs when it is asked for."""
        for group in self._groups(rows, limit):
            yield self._forward.predictions(group)

    def batches(
        self, rows: Sequence[Tokens], limit: BatchLimit | None = None
    ) -> list[list[Tokens]]:
        """Cut ``rows``, in order, into batches within ``limit``. A row beyond it goes alone.

        The default limit suits passes without gradients.
        """
        if limit is None:
            # A forward pass that packs cuts any batch into small groups by itself.
            limit = BatchLimit() if self._forward.packs else BatchLimit(tokens=PASS_TOKENS)
        # A model that cannot make its logits in chunks gets one chunk's worth in a pass.
        max_trained = math.inf if self._forward.can_chunk_logits else CHUNK_TOKENS
        longest = max((len(side.ids) for row in rows for side in sides_of(row)), default=0)
        pads = not self._forward.can_join(longest)

        batches: list[list[Tokens]] = []
        size = _BatchSize()
        for row in rows:
            size = size.plus(row)
            tokens = size.sequences * size.longest if pads else size.tokens
            fits = tokens <= limit.tokens and size.trained <= max_trained
            if batches and fits and len(batches[-1]) < limit.rows:
                batches[-1].append(row)
            else:
                batches.append([row])
                size = _BatchSize().plus(row)
        return batches

    def _groups(self, rows: Sequence[Tokens], limit: BatchLimit | None) -> list[tuple[Tokens, ...]]:
        groups: list[tuple[Tokens, ...]] = []
        for batch in self.batches(rows, limit):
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


def needs_chunks(rows: Sequence[Tokens]) -> bool:
    """Whether ``rows`` have more trained tokens than one chunk holds."""
    return sum(_trained_counts(rows)) > CHUNK_TOKENS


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


def _target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy(logits, targets, reduction="none")


def _trained_counts(rows: Sequence[Tokens]) -> list[int]:
    return [len(row.trained) for row in rows]


def _sum_by_row(token_values: Tensor, rows: Sequence[Tokens]) -> Tensor:
    if not rows:
        return token_values.new_zeros(0)
    return torch.stack([part.sum() for part in token_values.split(_trained_counts(rows))])
