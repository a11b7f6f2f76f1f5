"""Each record's own gradient, from passes over many records at once.

Every record gets a view of the factors as a leaf of its own, so autograd keeps their gradients
apart. The base model's weights stay shared. So does the template's opening, which is the same for
everyone and half of a short row: it is computed once, and no record's gradient goes through it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from fedrobust.training.forward import TRIAL, agrees
from fedrobust.training.learner import Learner
from fedrobust.training.objectives import kind_of, objective_for
from fedrobust.training.objectives.base import PreferenceObjective

Record = tuple[Tokens, ...]
"""All that one row of a member's file is trained as: its windows, or its preferences."""

_HELD_VALUES = 1 << 27
"""Of the gradients of the records that are taken together."""
_GPU_TOKENS = 8192
_FLOAT16_SCALE = 256.0


class _Row(NamedTuple):
    tokens: Tokens
    owner: int
    share: float
    """What its losses are multiplied by, so that a record's is their mean."""

    @property
    def sides(self) -> Group:
        return (self.tokens, self.tokens.rejected) if self.tokens.rejected else (self.tokens,)


class RecordGradients:
    """Of the adapter that ``learner`` has loaded, for the factors named in ``keys``."""

    def __init__(
        self, learner: Learner, keys: Sequence[str], objective: str, *, whole: bool = False
    ) -> None:
        """With ``whole``, gradients go through the opening too."""
        self._learner, self._keys, self._objective = learner, keys, objective
        self._scale = _FLOAT16_SCALE if learner.model.dtype == torch.float16 else 1.0
        self._joins = learner.joins
        self.opening = learner.encoder.opening if self._joins and not whole else ()

    def __call__(self, records: Sequence[Record]) -> Iterator[dict[str, Tensor]]:
        """For a few records at a time, shortest first: each factor's gradients, stacked."""
        checkpointing = any(layer.training for layer in self._learner.forward.layers)
        most = self._learner.pass_tokens(checkpointing=checkpointing)
        most = min(most, _GPU_TOKENS if self._learner.on_gpu else JOINED_LENGTH)
        size = sum(self._learner.factors[key].numel() for key in self._keys)
        part: list[Record] = []
        for record in sorted(records, key=self._length):
            count = len(part) + 1
            if part and (count * self._length(record) > most or count * size > _HELD_VALUES):
                yield from self._finite(part, most)
                part = []
            part.append(record)
        if part:
            yield from self._finite(part, most)

    def require_apart(self) -> None:
        """Raises ``InputError`` if a row's gradient depends on the rows that share its pass."""
        trial = RecordGradients(self._learner, self._keys, "sft")

        def gradients(*parts: Sequence[Record]) -> Tensor:
            each = (trial._of(part, JOINED_LENGTH).values() for part in parts)
            return torch.cat([torch.cat([g.flatten(1).cpu() for g in own], dim=1) for own in each])

        records = [(row,) for row in TRIAL]
        alone = gradients(*([record] for record in records))
        if not agrees(alone, partial(gradients, records), torch.bfloat16):
            raise InputError(
                "privacy.epsilon needs each row's own gradient, and this model mixes rows in an "
                "adapted module. Name only attention's modules in lora.modules."
            )

    def _finite(self, records: Sequence[Record], most_tokens: float) -> Iterator[dict[str, Tensor]]:
        """Records with no finite gradient are left out. One can spoil the others in its pass, so
        those are then taken singly."""
        found = self._of(records, most_tokens)
        if torch.nn.utils.get_total_norm(list(found.values())).isfinite():
            yield found
        elif len(records) > 1:
            for record in records:
                yield from self._finite([record], most_tokens)

    def _of(self, records: Sequence[Record], most_tokens: float) -> dict[str, Tensor]:
        leaves = {
            key: factor.detach().expand(len(records), -1, -1).requires_grad_(key in self._keys)
            for key, factor in self._learner.factors.items()
        }
        with self._learner.forward.linears.mixed_precision():
            for rows in self._passes(records, most_tokens):
                self._backward(rows, leaves)
        found = ((key, leaves[key].grad) for key in self._keys)
        return {k: torch.zeros_like(leaves[k]) if g is None else g / self._scale for k, g in found}

    def _backward(self, rows: Sequence[_Row], leaves: dict[str, Tensor]) -> None:
        learner, tokens = self._learner, [row.tokens for row in rows]
        objective, group = objective_for(self._objective, tokens), _sides(rows)
        judges = isinstance(objective, PreferenceObjective)
        references = [learner.margins.reference((side,))[0] for side in group if judges]
        owners = torch.tensor([row.owner for row in rows for _ in row.sides])
        counts = torch.tensor([len(side.trained) for side in group])
        pack = joined(group, self._shared(group)) if self._joins else padded(group)
        layouts, lower = _layouts(pack, group), learner.forward.below(pack, group)
        forwards = {
            (module := learner.model.get_submodule(module_name(a))): partial(
                _forward, module, leaves[a], leaves[b], owners, layouts
            )
            for a, b in factor_pairs(leaves).items()
        }
        with compiling.replacing(forwards):
            predictions, shares = learner.forward.above(pack, group, lower), [r.share for r in rows]
            if isinstance(objective, PreferenceObjective):
                totals = (each.sum() for each in predictions.log_probs.split(counts.tolist()))
                ratios = (own - base for own, base in zip(totals, references, strict=True))
                margins = [next(ratios) - (next(ratios) if t.rejected else 0) for t in tokens]
                losses, weights = objective(tokens, torch.stack(margins)), torch.tensor(shares)
            else:
                losses = objective(predictions)
                weights = torch.tensor(shares).repeat_interleave(counts)
            (self._scale * (losses * weights.to(losses)).sum()).backward()

    def _passes(self, records: Sequence[Record], most_tokens: float) -> Iterator[list[_Row]]:
        """A pass has one objective and one opening. A long record takes several."""
        kinds = defaultdict[tuple[str, int], list[_Row]](list)
        for owner, record in enumerate(records):
            size = sum(len(row.trained) if kind_of(row) == "sft" else 1 for row in record)
            for own in (_Row(row, owner, 1 / size) for row in record):
                kinds[kind_of(own.tokens), self._shared(own.sides)].append(own)
        for (_, shared), rows in kinds.items():
            taken: list[_Row] = []
            for own in rows:
                sides = _sides([*taken, own])
                if taken and len(sides) * max(len(s.ids) - shared for s in sides) > most_tokens:
                    yield taken
                    taken = []
                taken.append(own)
            yield taken

    def _shared(self, sides: Group) -> int:
        """It is never what rows happen to share, or one record would change another's gradient."""
        count = len(self.opening)
        return count * all(s.ids[:count] == self.opening and s.trained[0] > count for s in sides)

    def _length(self, record: Record) -> int:
        sides = (side for row in record for side in (row, row.rejected) if side)
        return sum(len(side.ids) - self._shared((side,)) for side in sides)


class _Layout(NamedTuple):
    """Where rows lie among the tokens that a module is given."""

    shared: int
    places: Tensor
    """For each row, padded to the longest."""
    real: Tensor
    """Those of ``places``, flattened, that are no padding."""


def _layouts(pack: Pack, group: Group) -> dict[int, _Layout]:
    """By the number of tokens, since some modules are given only the trained ones."""
    shared, count = pack.shared or 0, pack.inputs["input_ids"].numel()
    own = [len(row.ids) - 1 - shared for row in group]
    whole = [count // len(group)] * len(group) if pack.shared is None else own
    layouts = {}
    for start, lengths in ((0, [len(row.trained) for row in group]), (shared, whole)):
        rows = list(torch.arange(start, end := start + sum(lengths)).split(lengths))
        places = pad_sequence(rows, batch_first=True, padding_value=-1)
        layouts[end] = _Layout(start, places.clamp_min(0), (places.flatten() >= 0).nonzero()[:, 0])
    return layouts


def _forward(
    module: Any, a: Tensor, b: Tensor, owners: Tensor, layouts: dict[int, _Layout], given: Tensor
) -> Tensor:
    """LoRA with each record's own factors."""
    tokens = given.flatten(0, -2)
    frozen, scale = module.base_layer(tokens), module.scaling["default"]
    tokens, a, b = (each.to(frozen.dtype) for each in (tokens, a, b))
    shared, *where = layouts[len(tokens)]
    owners, places, real = (each.to(given.device) for each in (owners, *where))
    rows = tokens.index_select(0, places.flatten()).unflatten(0, places.shape)
    own = rows @ a.index_select(0, owners).mT @ b.index_select(0, owners).mT
    opening = (tokens[:shared] @ a[0].T @ b[0].T).detach()
    added = torch.cat([opening, own.flatten(0, 1).index_select(0, real)])
    return torch.add(frozen, added, alpha=scale).unflatten(0, given.shape[:-1])


def _sides(rows: Sequence[_Row]) -> Group:
    return tuple(side for row in rows for side in row.sides)
