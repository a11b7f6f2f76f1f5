"""Compute each record's gradient separately, in passes that hold many records at once.

DP-SGD clips each record's gradient, but an ordinary backward pass gives only their sum. So each
LoRA factor is expanded to one view for each record, and the LoRA modules are made to multiply each
record's tokens by that record's view. Autograd then keeps the records' gradients apart.

The base model's weights stay shared. So does the chat template's *prefix*, which is the same for
all records and is half of a short row. It is computed once, and no gradient goes through it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedrobust.data.tokens import Tokens
from fedrobust.errors import InputError
from fedrobust.lora.folder import module_name
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.training import compiling
from fedrobust.training.batches import JOINED_LENGTH, Group, Pack, joined, padded
from fedrobust.training.checkpointing import is_checkpointed
from fedrobust.training.forward import TRIAL_ROWS, reproduces
from fedrobust.training.learner import Learner
from fedrobust.training.margins import margins_from
from fedrobust.training.objectives import kind_of, objective_for
from fedrobust.training.objectives.base import PreferenceObjective

Record = tuple[Tokens, ...]
"""All that one row of a member's file is trained as: its windows, or its preferences."""

_MAX_CHUNK_VALUES = 1 << 27
"""The gradients of one chunk of records hold at most this many numbers."""
_MAX_GPU_PASS_TOKENS = 8192
_FLOAT16_LOSS_SCALE = 256.0
"""In float16, the loss is multiplied by this, and the gradients are divided by it afterwards."""


class _Part(NamedTuple):
    """One window or one preference of a record."""

    tokens: Tokens
    record_index: int
    """The record's index in its chunk."""
    weight: float
    """What this part's losses are multiplied by, so that the record's loss is a mean."""

    @property
    def sequences(self) -> Group:
        """The sequences that the model reads: two for a preference pair, and otherwise one."""
        if self.tokens.rejected:
            return (self.tokens, self.tokens.rejected)
        return (self.tokens,)


class RecordGradients:
    """Computes records' gradients, at the adapter that ``learner`` has loaded.

    Args:
        learner: The model.
        keys: The names of the factors whose gradients are wanted.
        objective: The name of the training objective.
        through_prefix: Whether to treat the template's prefix as a part of each record, so that
            gradients go through it too.
    """

    def __init__(
        self,
        learner: Learner,
        keys: Sequence[str],
        objective: str,
        *,
        through_prefix: bool = False,
    ) -> None:
        self._learner = learner
        self._keys = keys
        self._objective = objective
        self._loss_scale = _FLOAT16_LOSS_SCALE if learner.model.dtype == torch.float16 else 1.0
        self._joins = learner.can_join_rows
        """Whether the sequences of a pass lie end to end. Otherwise they are padded."""
        self.prefix = (
            learner.encoder.template_prefix_ids if self._joins and not through_prefix else ()
        )
        """The token ids that records share, and that get no gradient."""

    def __call__(self, records: Sequence[Record]) -> Iterator[dict[str, Tensor]]:
        """Yield the gradients of one chunk of records at a time, with the shortest records first.

        Each factor's tensor has a row for each record in the chunk.
        """
        self._learner.budget.measure()
        max_tokens = self._max_pass_tokens()
        values_per_record = sum(self._learner.factors[key].numel() for key in self._keys)
        chunk: list[Record] = []
        for record in sorted(records, key=self._token_count):
            new_size = len(chunk) + 1
            too_many_tokens = new_size * self._token_count(record) > max_tokens
            too_many_values = new_size * values_per_record > _MAX_CHUNK_VALUES
            if chunk and (too_many_tokens or too_many_values):
                yield from self._finite_gradients(chunk)
                chunk = []
            chunk.append(record)
        if chunk:
            yield from self._finite_gradients(chunk)

    def require_independent_records(self) -> None:
        """Raise ``InputError`` if a record's gradient depends on the others that share its pass."""
        tester = RecordGradients(self._learner, self._keys, "sft")

        def gradient_matrix(chunk: Sequence[Record]) -> Tensor:
            by_factor = tester._chunk_gradients(chunk, JOINED_LENGTH).values()
            return torch.cat([gradients.flatten(1).cpu() for gradients in by_factor], dim=1)

        records = [(row,) for row in TRIAL_ROWS]
        one_by_one = torch.cat([gradient_matrix([record]) for record in records])
        if not reproduces(one_by_one, partial(gradient_matrix, records), torch.bfloat16):
            raise InputError(
                "privacy.epsilon needs each row's own gradient, and this model mixes rows in an "
                "adapted module. Name only attention's modules in lora.modules."
            )

    # One chunk of records

    def _finite_gradients(self, chunk: Sequence[Record]) -> Iterator[dict[str, Tensor]]:
        """Yield the chunk's gradients, leaving out any record whose gradient is not finite.

        Such a record can spoil the others in its pass, so they are then computed one by one.
        """
        gradients = self._learner.budget.retrying(
            lambda: self._chunk_gradients(chunk, self._max_pass_tokens())
        )
        if torch.nn.utils.get_total_norm(list(gradients.values())).isfinite():
            yield gradients
        elif len(chunk) > 1:
            for record in chunk:
                yield from self._finite_gradients([record])

    def _chunk_gradients(self, chunk: Sequence[Record], max_tokens: float) -> dict[str, Tensor]:
        views = {
            key: factor.detach().expand(len(chunk), -1, -1).requires_grad_(key in self._keys)
            for key, factor in self._learner.factors.items()
        }
        with self._learner.forward.linears.mixed_precision():
            for parts in self._split_into_passes(chunk, max_tokens):
                self._accumulate_gradients(parts, views)

        gradients = {}
        for key in self._keys:
            scaled = views[key].grad
            if scaled is None:
                gradients[key] = torch.zeros_like(views[key])
            else:
                gradients[key] = scaled / self._loss_scale
        return gradients

    def _split_into_passes(
        self, chunk: Sequence[Record], max_tokens: float
    ) -> Iterator[list[_Part]]:
        """Yield the parts for each forward pass. A long record takes several passes.

        All parts in a pass have the same objective, and either all or none share the prefix.
        """
        parts_by_kind = defaultdict[tuple[str, int], list[_Part]](list)
        for record_index, record in enumerate(chunk):
            # A window has a loss for each trained token, and a preference has one loss.
            loss_count = sum(len(row.trained) if kind_of(row) == "sft" else 1 for row in record)
            for row in record:
                part = _Part(row, record_index, weight=1 / loss_count)
                parts_by_kind[kind_of(row), self._shared_length(part.sequences)].append(part)

        for (_, shared_length), parts in parts_by_kind.items():
            pass_parts: list[_Part] = []
            for part in parts:
                sequences = _sequences_of([*pass_parts, part])
                longest = max(len(sequence.ids) - shared_length for sequence in sequences)
                if pass_parts and len(sequences) * longest > max_tokens:
                    yield pass_parts
                    pass_parts = []
                pass_parts.append(part)
            yield pass_parts

    # One forward and backward pass

    def _accumulate_gradients(self, parts: Sequence[_Part], views: dict[str, Tensor]) -> None:
        """Run one pass, which adds each part's gradient to its record's row of ``views``."""
        learner = self._learner
        rows = [part.tokens for part in parts]
        sequences = _sequences_of(parts)
        objective = objective_for(self._objective, rows)
        base_log_probs = []
        if isinstance(objective, PreferenceObjective):
            base_log_probs = [learner.margins.reference((sequence,))[0] for sequence in sequences]

        if self._joins:
            pack = joined(sequences, self._shared_length(sequences))
        else:
            pack = padded(sequences)
        lower_output = learner.forward.run_lower_layers(
            pack, sequences
        )  # the layers that have no adapter

        trained_counts = [len(sequence.trained) for sequence in sequences]
        weights = torch.tensor([part.weight for part in parts])
        with compiling.replacing_forwards(self._per_record_forwards(parts, pack, views)):
            predictions = learner.forward.run_upper_layers(pack, sequences, lower_output)
            if isinstance(objective, PreferenceObjective):
                log_probs = predictions.log_probs.split(trained_counts)
                losses = objective(rows, _preference_margins(rows, log_probs, base_log_probs))
            else:
                losses = objective(predictions)
                weights = weights.repeat_interleave(torch.tensor(trained_counts))
            loss = (losses * weights.to(losses)).sum()
            (self._loss_scale * loss).backward()

    def _per_record_forwards(
        self, parts: Sequence[_Part], pack: Pack, views: dict[str, Tensor]
    ) -> dict[Any, Callable[..., Any]]:
        """For each LoRA module, a ``forward`` that gives each record its view of the factors."""
        record_indices = torch.tensor([part.record_index for part in parts for _ in part.sequences])
        layouts = _token_layouts(pack, _sequences_of(parts))
        forwards: dict[Any, Callable[..., Any]] = {}
        for a_key, b_key in factor_pairs(views).items():
            module = self._learner.model.get_submodule(module_name(a_key))
            forwards[module] = partial(
                _per_record_lora, module, views[a_key], views[b_key], record_indices, layouts
            )
        return forwards

    # Sizes

    def _max_pass_tokens(self) -> float:
        learner = self._learner
        checkpointing = any(is_checkpointed(layer) for layer in learner.forward.layers)
        device_limit = _MAX_GPU_PASS_TOKENS if learner.on_gpu else JOINED_LENGTH
        return min(learner.budget.training_tokens(checkpointing=checkpointing), device_limit)

    def _shared_length(self, sequences: Group) -> int:
        """The prefix's length, if all ``sequences`` begin with it and train none of it. Else 0.

        Only the template's prefix is ever shared, and never what records happen to have in common.
        Otherwise one record would change another's gradient.
        """
        length = len(self.prefix)
        for sequence in sequences:
            if sequence.ids[:length] != self.prefix or sequence.trained[0] <= length:
                return 0
        return length

    def _token_count(self, record: Record) -> int:
        """How many tokens the record adds to a pass."""
        sequences = [*record, *(row.rejected for row in record if row.rejected)]
        return sum(len(sequence.ids) - self._shared_length((sequence,)) for sequence in sequences)


def _sequences_of(parts: Sequence[_Part]) -> Group:
    return tuple(sequence for part in parts for sequence in part.sequences)


def _preference_margins(
    rows: Sequence[Tokens], token_log_probs: Sequence[Tensor], base_log_probs: Sequence[Any]
) -> Tensor:
    """Each row's log-ratio to the base model. For a pair, that of the rejected side is subtracted.

    The log-probabilities have an entry for each sequence, and so two entries for a pair.
    """
    log_ratios = (
        log_probs.sum() - base
        for log_probs, base in zip(token_log_probs, base_log_probs, strict=True)
    )
    return margins_from(rows, log_ratios)


class _TokenLayout(NamedTuple):
    """Where each sequence lies in the flat list of tokens that a LoRA module is given."""

    shared_length: int
    """How many tokens at the start are the prefix, and belong to no record."""
    positions: Tensor
    """A matrix with a row of token positions for each sequence. It is padded with position 0."""
    unpadded: Tensor
    """The indices in the flattened ``positions`` that are not padding."""


def _token_layouts(pack: Pack, sequences: Group) -> dict[int, _TokenLayout]:
    """The two layouts that a module's input can have, each under its number of tokens.

    Most modules are given all of a pass's tokens, but some are given only the trained ones.
    """
    trained_lengths = [len(sequence.trained) for sequence in sequences]
    if pack.prefix_length is None:  # padded, so every sequence is equally long
        shared_length = 0
        padded_length = pack.inputs["input_ids"].numel() // len(sequences)
        input_lengths = [padded_length] * len(sequences)
    else:  # end to end after the prefix, each without its last token, which predicts nothing
        shared_length = pack.prefix_length
        input_lengths = [len(sequence.ids) - 1 - shared_length for sequence in sequences]
    return {
        sum(trained_lengths): _token_layout(0, trained_lengths),
        shared_length + sum(input_lengths): _token_layout(shared_length, input_lengths),
    }


def _token_layout(shared_length: int, lengths: list[int]) -> _TokenLayout:
    by_sequence = torch.arange(shared_length, shared_length + sum(lengths)).split(lengths)
    positions = pad_sequence(list(by_sequence), batch_first=True, padding_value=-1)
    unpadded = (positions.flatten() >= 0).nonzero()[:, 0]
    return _TokenLayout(shared_length, positions.clamp_min(0), unpadded)


def _per_record_lora(
    module: Any,
    a_views: Tensor,
    b_views: Tensor,
    record_indices: Tensor,
    layouts: dict[int, _TokenLayout],
    inputs: Tensor,
) -> Tensor:
    """A LoRA module's forward pass, with each sequence using its record's view of the factors."""
    tokens = inputs.flatten(0, -2)
    base_output = module.base_layer(tokens)
    tokens = tokens.to(base_output.dtype)
    a_views = a_views.to(base_output.dtype)
    b_views = b_views.to(base_output.dtype)

    layout = layouts[len(tokens)]
    record_indices = record_indices.to(inputs.device)
    positions = layout.positions.to(inputs.device)
    unpadded = layout.unpadded.to(inputs.device)

    # Gather the tokens into a padded batch of sequences, for one batched product.
    batch = tokens.index_select(0, positions.flatten()).unflatten(0, positions.shape)
    low_rank = batch @ a_views.index_select(0, record_indices).mT
    batch_output = low_rank @ b_views.index_select(0, record_indices).mT
    # All views hold the same values, so the prefix can use any. It gets no gradient.
    prefix_output = (tokens[: layout.shared_length] @ a_views[0].T @ b_views[0].T).detach()

    lora_output = torch.cat([prefix_output, batch_output.flatten(0, 1).index_select(0, unpadded)])
    output = torch.add(base_output, lora_output, alpha=module.scaling["default"])
    return output.unflatten(0, inputs.shape[:-1])
