"""The forward pass, computing only what the loss needs.

Six savings, none of which changes the result: logits for answer tokens alone; the same for the last
layer's MLP; many tokens' logits made in chunks; rows end to end with no padding; the frozen lower
layers' output kept from one epoch to the next; and compiled norms and MLPs. All but the first
assume things of an architecture, so each is used only if it first reproduces the plain logits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fedrobust.data.tokens import Tokens
from fedrobust.errors import InputError
from fedrobust.training import compiling
from fedrobust.training.batches import (
    JOINED_LENGTH,
    PACK_LENGTH,
    Group,
    Pack,
    by_row,
    from_rows,
    joined,
    pack_groups,
    packed,
    padded,
)
from fedrobust.training.checkpointing import is_checkpointed
from fedrobust.training.frozen_linear import FrozenLinears
from fedrobust.training.loading import decoder_layers, rope_switch
from fedrobust.training.lower_layers import LowerLayers, Outputs, trained_in
from fedrobust.training.objectives.base import CHUNK, Predictions
from fedrobust.training.row_attention import set_row_attention

_MOST_PADDING = 0.1
"""Up to this share of padding, one call of attention for all rows beats a call for each."""
_IDLE_FEATURES = 1 << 22
"""Padded tokens times width. Below this a GPU waits for Python, so padding costs it nothing."""
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}

TRIAL = (
    Tokens((70, 71, 72, 73, 74, 75, 76, 77, 78, 79), (5, 8, 9)),
    Tokens((70, 71, 72, 80, 81, 82), (4, 5)),
)
"""Two rows on which a shortcut must reproduce the plain logits."""


class Forward:
    """Logits for the trained tokens of a group of rows."""

    def __init__(self, model: Any, cache_bytes: int, *, compiles: bool | None = False) -> None:
        self._model, self.linears = model, FrozenLinears(model)
        self.layers = decoder_layers(model)[1]
        self._lower, self._cache = LowerLayers(model, self.layers), Outputs(cache_bytes)
        self._rows: Outputs | None = None
        self._last_mlp, self.rope_switch = None, rope_switch(model)
        width = model.config.get_text_config().hidden_size
        self.idle_tokens = _IDLE_FEATURES // width * (model.device.type != "cpu")
        self._compiles = compiling.pays(model) if compiles is None else compiles
        with torch.no_grad():
            is_exact = partial(agrees, expected := self._run(padded(TRIAL)), dtype=model.dtype)
            if model.dtype == torch.float16 and not expected.isfinite().all():
                raise InputError('This model overflows in float16. Set model.dtype to "float32".')
            self._last_mlp = getattr(self.layers[-1], "mlp", None)
            if not is_exact(lambda: self._run(padded(TRIAL))):
                self._last_mlp = None
            self._chunks = is_exact(lambda: self._head(self._run(padded(TRIAL), hidden=True)))
            set_row_attention(model, on=True)
            self.joins = may_pack(model, 0) and is_exact(lambda: self._run(joined(TRIAL)))
            set_row_attention(model, on=self.joins)
            # A GPU takes a whole batch in one pass, and gains nothing from a dense mask.
            self.packs = model.device.type == "cpu" and may_pack(model, PACK_LENGTH)
            if self.packs and not self.joins:
                self.packs = is_exact(lambda: self._run(packed(TRIAL, model.dtype)))
            if self._lower and not is_exact(self._run_trial_from_cache):
                self._lower.disable()

    @contextmanager
    def training(self) -> Iterator[None]:
        """For a step's forward and backward passes, which may round more coarsely."""
        with compiling.replacing(self.compiled), self.linears.mixed_precision():
            yield

    @contextmanager
    def reusing_rows(self) -> Iterator[None]:
        """For work that meets the same rows in many groups: the lower layers then run once a row.

        A row's output is rounded as in the group where it first came. So it is forgotten
        afterwards, or later results would depend on what the model had been used for.
        """
        before = self._rows
        if before is None and self._splits:
            self._rows = Outputs(self._cache.room)
        try:
            yield
        finally:
            self._rows = before

    def groups(self, rows: Sequence[Tokens]) -> Iterator[Group]:
        """A batch, split into what one forward pass takes."""
        most = JOINED_LENGTH if self.joins else PACK_LENGTH
        for _, run in groupby(rows, key=lambda row: len(row.ids) - 1 > self.rope_switch):
            alike = tuple(run)
            yield from pack_groups(alike, most) if self.packs else [alike]

    def predictions(self, group: Group, start: Tensor | None = None) -> Predictions:
        head = self._head_for(group)
        return Predictions(group, *self(group, hidden=bool(head)), head, start)

    def below(self, pack: Pack, group: Group) -> Tensor | None:
        """The frozen layers' output, from a cache that serves any mix of rows."""
        return self._lower_outputs(pack, group, self._cache) if self._splits else None

    def above(self, pack: Pack, group: Group, lower: Tensor | None) -> Predictions:
        """The rest of the pass that ``below`` began."""
        head = self._head_for(group)
        with nullcontext() if lower is None else self._lower.skipping(lower):
            outputs = self._run(pack, hidden=bool(head))
        return Predictions(group, outputs, pack.targets.to(outputs.device), head)

    def __call__(self, group: Group, *, hidden: bool = False) -> tuple[Tensor, Tensor]:
        """Float32 logits, or the ``hidden`` states under them, and the tokens to predict."""
        pack = self._laid_out(group)
        lower = self._cache.get(key := (group, self.linears.mixed))
        if self._rows is not None:
            lower = self._lower_outputs(pack, group, self._rows)
        if lower is not None:
            with self._lower.skipping(lower):
                logits = self._run(pack, hidden=hidden)
        else:
            with self._lower.recording() as outputs:
                logits = self._run(pack, hidden=hidden)
            for output in outputs:
                self._cache.keep(key, output)
        return logits, pack.targets.to(logits.device)

    def _head_for(self, group: Group) -> Callable[[Tensor], Tensor] | None:
        many = sum(len(row.trained) for row in group) > CHUNK
        return self._head if many and self._chunks else None

    @cached_property
    def _splits(self) -> bool:
        """Whether the lower layers' output can be kept row by row."""

        def split() -> Tensor:
            pack = self._laid_out(TRIAL)
            with self._lower.skipping(self._lower_outputs(pack, TRIAL, Outputs(0))):
                return self._run(pack)

        with torch.no_grad():
            return bool(self._lower) and agrees(self._run(padded(TRIAL)), split, torch.bfloat16)

    def _lower_outputs(self, pack: Pack, group: Group, cache: Outputs) -> Tensor:
        """Laid out as ``pack``. Rows that ``cache`` lacks go through the lower layers alone."""
        known = {row.ids: cache[row.ids] for row in group if row.ids in cache}
        if missing := tuple({row.ids: row for row in group if row.ids not in known}.values()):
            own = self._laid_out(missing)
            with torch.no_grad(), self._lower.alone(), self._lower.recording() as outputs:
                self._run(own, hidden=True)
            for row, states in zip(missing, by_row(own, missing, outputs[0]), strict=True):
                cache.keep(row.ids, known.setdefault(row.ids, states))
        return from_rows(pack, [known[row.ids] for row in group])

    def _laid_out(self, group: Group) -> Pack:
        lengths = [len(row.ids) for row in group]
        places = max(lengths) * len(group)
        wasteful = places > self.idle_tokens and sum(lengths) < (1 - _MOST_PADDING) * places
        if len(group) == 1 or not (self.packs or wasteful):
            return padded(group)
        if self.joins:
            return joined(group) if may_pack(self._model, max(lengths)) else padded(group)
        return packed(group, self._model.dtype) if self.packs else padded(group)

    @cached_property
    def compiled(self) -> compiling.Forwards:
        if not self._compiles:
            return {}
        with torch.no_grad():
            expected = self._run(padded(TRIAL))

        def trial() -> bool:
            with torch.enable_grad():
                logits = self._run(padded(TRIAL))
                torch.autograd.grad(logits.sum(), trained_in(self._model), allow_unused=True)
            return agrees(expected, logits.detach, self._model.dtype)

        return compiling.compiled(self.layers, trial)

    def _head(self, states: Tensor) -> Tensor:
        logits = self._model.get_output_embeddings()(states).float()
        cap = getattr(self._model.config.get_text_config(), "final_logit_softcapping", None)
        return cap * (logits / cap).tanh() if cap else logits

    def _run(self, pack: Pack, *, hidden: bool = False) -> Tensor:
        inputs = pack.on(self._model.device)
        sources, shape = pack.sources.to(self._model.device), inputs["input_ids"].shape

        states: list[Tensor] = []

        def withheld(_: object, given: tuple[Tensor, ...]) -> Tensor:
            states.append(given[0][0])
            return given[0][:, :1]

        def answers_only(_: object, given: tuple[Tensor, ...]) -> Tensor:
            return given[0].flatten(0, 1)[sources.to(given[0].device)][None]

        def back_in_place(_: object, __: object, output: Tensor) -> Tensor:
            blank = output.new_zeros(shape.numel(), output.shape[-1])
            return blank.index_copy(0, sources.to(output.device), output[0]).unflatten(0, shape)

        with ExitStack() as hooks:
            head, mlp = self._model.get_output_embeddings(), self._last_mlp
            hooks.enter_context(head.register_forward_pre_hook(answers_only))
            if hidden:
                hooks.enter_context(head.register_forward_pre_hook(withheld))
            # A checkpointed layer runs again in the backward pass, when the hooks are gone.
            if mlp is not None and not is_checkpointed(self.layers[-1]):
                hooks.enter_context(mlp.register_forward_pre_hook(answers_only))
                hooks.enter_context(mlp.register_forward_hook(back_in_place))
            logits = self._model(**inputs, use_cache=False).logits[0].float()
        return states[0] if hidden else logits

    def _run_trial_from_cache(self) -> Tensor:
        with self._lower.recording() as outputs:
            self._run(padded(TRIAL))
        with self._lower.skipping(outputs[0]):
            return self._run(padded(TRIAL))


def may_pack(model: Any, length: int) -> bool:
    """A pack would override a narrower attention window, and recurrent layers mix its rows."""
    config = model.config.get_text_config()
    names = ("sliding_window", "window_size", "attention_chunk_size")
    windows = (getattr(config, name, None) for name in names)
    attends = _ATTENTION.issuperset(getattr(config, "layer_types", None) or ())
    return attends and not any(isinstance(window, int) and window < length for window in windows)


def agrees(expected: Tensor, shortcut: Callable[[], Tensor], dtype: torch.dtype) -> bool:
    """Whether ``shortcut`` gives the ``expected`` logits, within the round-off of ``dtype``."""
    allowed = max(1e-3, 6 * torch.finfo(dtype).eps) * expected.abs().max()
    try:
        return bool((shortcut() - expected).abs().max() <= allowed)
    except Exception:  # noqa: BLE001 (however an architecture objects, the plain way still works)
        return False
