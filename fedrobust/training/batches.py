"""A member's rows in batches, and a batch laid out for a pass: padded, packed or joined."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedrobust import seeds
from fedrobust.data.tokens import Tokens
from fedrobust.training.objectives import kind_of

PACK_LENGTH = 384
"""Masked attention costs the square of a pack's length, so beyond this a second one is cheaper."""
JOINED_LENGTH = 768
"""Tokens that keep a CPU busy."""

Group = tuple[Tokens, ...]

Batch = Sequence[Tokens]

_SORTED_TOGETHER = 50
_SHORTEST_OPENING = 8


class Batches:
    """Batches are drawn once and reshuffled whole, so the lower layers' cache serves every epoch.

    Any step's batch follows from its number alone, so a resumed run needs no saved position.
    """

    def __init__(
        self, samples: Sequence[Tokens], limit: int, size: int, seed: int, *, by_length: bool
    ) -> None:
        self._seed = seed
        self.cut = sum(len(sample.ids) > limit for sample in samples)
        self.left_out = Counter(what for sample in samples for what in sample.left_out)
        kinds = defaultdict[str, list[Tokens]](list)
        for sample in samples:  # a batch has one objective
            kinds[kind_of(sample)] += trained_as(sample, limit)
        judged = (row for kind, rows in kinds.items() if kind != "sft" for row in rows)
        self.shortened = sum(limit in (len(r.ids), len((r.rejected or r).ids)) for r in judged)
        self._batches = [
            batch for rows in kinds.values() for batch in _drawn(rows, size, seed, by_length)
        ]

    def take(self, start: int, count: int) -> list[Batch]:
        places = [divmod(number, len(self._batches)) for number in range(start, start + count)]
        orders = {
            epoch: seeds.generator(self._seed, "epoch", epoch).permutation(len(self._batches))
            for epoch in {epoch for epoch, _ in places}
        }
        return [self._batches[orders[epoch][place]] for epoch, place in places]


def trained_as(sample: Tokens, limit: int) -> list[Tokens]:
    """Its windows. A preference is already cut."""
    return list(sample.windows(limit)) if kind_of(sample) == "sft" else [sample]


def _drawn(rows: Sequence[Tokens], size: int, seed: int, by_length: bool) -> list[Batch]:
    order = seeds.generator(seed, "batches").permutation(len(rows)).tolist()
    if by_length:  # rows of like length need little padding
        for start in range(0, len(order), size * _SORTED_TOGETHER):
            part = slice(start, start + size * _SORTED_TOGETHER)
            order[part] = sorted(order[part], key=lambda i: len(rows[i].ids))
    return [[rows[i] for i in part] for part in np.array_split(order, -(-len(rows) // size))]


@dataclass(frozen=True, eq=False)
class Pack:
    """The inputs and targets of one forward pass."""

    inputs: dict[str, Any]
    sources: Tensor
    """For each trained token, the flattened position whose output predicts it."""
    targets: Tensor
    shared: int | None = None
    """The length of the opening after which the rows lie end to end. None if they are padded."""

    def on(self, device: torch.device) -> dict[str, Any]:
        return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}


class Sequenced(NamedTuple):
    """Rows end to end, after their common opening."""

    ids: list[int]
    positions: list[int]
    owners: list[int]
    """Each token's row. The common opening's is -1."""
    sources: list[int]


def padded(group: Group) -> Pack:
    """Padding goes on the right, where causal attention never sees it, so any id will do."""
    width = max(len(row.ids) for row in group) - 1
    ids = [[*row.ids[:-1], *[0] * (width + 1 - len(row.ids))] for row in group]
    mask = torch.arange(width) < torch.tensor([len(row.ids) - 1 for row in group])[:, None]
    sources = [i * width + at - 1 for i, row in enumerate(group) for at in row.trained]
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": mask.long()}
    return Pack(inputs, torch.tensor(sources), targets(group))


def packed(group: Group, dtype: torch.dtype = torch.float32) -> Pack:
    """One sequence with no padding, in which the rows' common opening appears once.

    Chat templates begin every row with the same system prompt, which is half of a short row.
    """
    ids, positions, owners, sources = end_to_end(group, shared := _shared(group))
    inputs = {
        "input_ids": torch.tensor([ids]),
        "position_ids": torch.tensor([positions]),
        "attention_mask": attention_mask(torch.tensor([owners]), dtype),
    }
    return Pack(inputs, torch.tensor(sources), targets(group), shared)


def joined(group: Group, shared: int | None = None) -> Pack:
    """As ``packed``, for ``row_attention``, which needs no mask."""
    if shared is None:
        shared = common if (common := _shared(group)) >= _SHORTEST_OPENING else 0
    ids, positions, _, sources = end_to_end(group, shared)
    inputs = {
        "input_ids": torch.tensor([ids]),
        "position_ids": torch.tensor([positions]),
        "attention_mask": torch.zeros(1, 1, 1, 1),  # unused, but transformers then builds none
        "row_lengths": (shared, *(len(row.ids) - 1 - shared for row in group)),
    }
    return Pack(inputs, torch.tensor(sources), targets(group), shared)


def by_row(pack: Pack, group: Group, states: Tensor) -> list[Tensor]:
    """A copy of each row's states, from those of a pass."""
    lengths = [len(row.ids) - 1 for row in group]
    if pack.shared is None:
        return [own[:length].clone() for length, own in zip(lengths, states, strict=True)]
    opening, *rest = states[0].split([pack.shared, *(each - pack.shared for each in lengths)])
    return [torch.cat([opening, own]) for own in rest]


def from_rows(pack: Pack, states: list[Tensor]) -> Tensor:
    """The inverse of ``by_row``."""
    if pack.shared is None:
        return pad_sequence(states, batch_first=True)
    return torch.cat([states[0], *(own[pack.shared :] for own in states[1:])])[None]


def end_to_end(group: Group, shared: int | None = None) -> Sequenced:
    shared = _shared(group) if shared is None else shared
    ids, positions, owners = list(group[0].ids[:shared]), list(range(shared)), [-1] * shared
    sources: list[int] = []
    for index, row in enumerate(group):
        sources += [len(ids) + at - 1 - shared for at in row.trained]
        ids += row.ids[shared:-1]
        positions += range(shared, len(row.ids) - 1)
        owners += [index] * (len(ids) - len(owners))
    return Sequenced(ids, positions, owners, sources)


def attention_mask(owners: Tensor, dtype: torch.dtype) -> Tensor:
    """For a batch of packs: a token sees the common opening, and its own row so far."""
    sees = ((owners[:, :, None] == owners[:, None]) | (owners[:, None] < 0)).tril()
    blank = torch.zeros(sees.shape, dtype=dtype, device=owners.device)
    return blank.masked_fill(~sees, torch.finfo(dtype).min)[:, None]


def pack_groups(rows: Sequence[Tokens], most: int) -> Iterator[Group]:
    """``rows`` in order, in groups of up to ``most`` tokens when laid end to end."""
    shared = _shared(rows)
    group: list[Tokens] = []
    length = shared
    for row in rows:
        own = len(row.ids) - 1 - shared
        if group and length + own > most:
            yield tuple(group)
            group, length = [], shared
        group.append(row)
        length += own
    yield tuple(group)


def _shared(rows: Sequence[Tokens]) -> int:
    openings = [row.ids[: row.trained[0] - 1] for row in rows]
    return len(os.path.commonprefix(openings))  # noqa: RUF071 (these are not paths)


def targets(group: Group) -> Tensor:
    return torch.tensor([row.ids[at] for row in group for at in row.trained])
