"""One forward pass over a group of rows, which computes only what the loss needs.

Callers usually go through ``scoring.Scorer``, which decides what rows a pass gets. There are six
savings here, and none changes the result:

1. Logits are made for the trained tokens only.
2. So is the output of the last layer's MLP.
3. When there are many trained tokens, their logits are left for the scorer to make in chunks.
4. Rows lie end to end, with no padding (``batches.py``).
5. The frozen lower layers' output is kept from one epoch to the next (``lower_layers.py``).
6. Norms and MLPs are compiled (``compiling.py``).

All but the first assume things of the architecture. So each is tried on the two ``TRIAL_ROWS``
rows, and is used only if it reproduces the plain logits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from fedrobust.data.tokens import Tokens
from fedrobust.errors import InputError
from fedrobust.training import compiling, devices
from fedrobust.training.batches import (
    JOINED_LENGTH,
    PACK_LENGTH,
    Group,
    Pack,
    joined,
    left_padded,
    merge_row_states,
    pack_groups,
    packed,
    padded,
    split_row_states,
)
from fedrobust.training.budget import MemoryBudget
from fedrobust.training.checkpointing import is_checkpointed
from fedrobust.training.frozen_linear import FrozenLinears
from fedrobust.training.loading import decoder_layers, rope_switch
from fedrobust.training.lower_layers import LowerLayers, OutputCache, trained_parameters
from fedrobust.training.row_attention import set_row_attention
from fedrobust.training.scoring import Predictions
from fedrobust.training.settings import Hardware

_MAX_PADDING_SHARE = 0.1
"""Up to this share of padding, one call of attention for all rows beats a call for each."""
_GPU_IDLE_FEATURES = 1 << 22
"""Padded tokens times width. Below this a GPU waits for Python, so padding costs it nothing."""
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")

TRIAL_ROWS = (
    Tokens((70, 71, 72, 73, 74, 75, 76, 77, 78, 79), (5, 8, 9)),
    Tokens((70, 71, 72, 80, 81, 82), (4, 5)),
)
"""Two rows on which a saving must reproduce the plain logits."""


class _Outputs(NamedTuple):
    """What one call of the model gives for the trained tokens."""

    hidden: Tensor
    """The input of the output layer."""
    logits: Tensor | None
    """In float32. None if the output layer was skipped."""


class Forward:
    """Runs ``model`` on groups of rows, with the savings that its architecture allows."""

    can_chunk_logits: bool
    """Whether logits can be made from the hidden states, outside the model's own call."""
    joins: bool
    """Whether rows can lie end to end with no mask, through ``row_attention.py``."""
    packs: bool
    """Whether a batch is cut into small groups of rows that lie end to end. Only on a CPU."""

    def __init__(self, model: Any, hardware: Hardware) -> None:
        self._model = model
        self.budget = MemoryBudget(model)
        self.linears = FrozenLinears.of(model, allows_bf16=hardware.dtype == "auto")
        self.layers = decoder_layers(model).layers
        self.rope_switch = rope_switch(model)
        self.idle_tokens = 0
        """A padded pass of up to this many tokens is no slower than one without padding."""
        if model.device.type != "cpu":
            self.idle_tokens = _GPU_IDLE_FEATURES // model.config.get_text_config().hidden_size
        self._compiles = hardware.compile
        if hardware.compile is None:
            self._compiles = compiling.is_worthwhile(model)
        self._lower_layers = LowerLayers(model, self.layers)
        self._cache = OutputCache(hardware.cache_mb << 20)
        """The lower layers' output: for whole groups, and for the single rows of
        ``run_lower_layers``."""
        self._row_cache: OutputCache | None = None
        """Their output for single rows, while ``reusing_rows`` lasts."""
        self._last_mlp: torch.nn.Module | None = None
        self._choose_savings()

    def predictions(self, group: Group) -> Predictions:
        """Run the model on ``group``, using and filling the cache of the lower layers' output."""
        pack = self._lay_out(group)
        cache_key = (group, self.linears.mixed)
        if self._row_cache is None:
            lower_output = self._cache.get(cache_key)
        else:
            lower_output = self._lower_output_by_row(pack, group, self._row_cache)
        if lower_output is not None:
            return self.run_upper_layers(pack, group, lower_output)

        with self._lower_layers.recording() as recorded:
            predictions = self._predict(pack, group)
        if recorded:
            self._cache.keep(cache_key, recorded[0])
        return predictions

    def __call__(self, group: Group) -> tuple[Tensor, Tensor]:
        """The logits of all of the group's trained tokens at once, and the tokens to predict."""
        predictions = self.predictions(group)
        return predictions.logits, predictions.targets

    def groups(self, rows: Sequence[Tokens]) -> Iterator[Group]:
        """Cut a batch, in order, into the groups that one call of the model takes.

        Rows on different sides of ``rope_switch`` never share a group.
        """
        max_tokens = JOINED_LENGTH if self.joins else PACK_LENGTH
        for _, similar_rows in groupby(rows, key=lambda row: len(row.ids) - 1 > self.rope_switch):
            if self.packs:
                yield from pack_groups(tuple(similar_rows), max_tokens)
            else:
                yield tuple(similar_rows)

    @property
    def skips_work(self) -> bool:
        """Whether it compiles modules or reuses the lower layers' output."""
        return bool(self._compiles or self._lower_layers)

    @property
    def cache_dtype(self) -> torch.dtype:
        """The type for cached keys and values. Only ``row_attention.py`` can read narrower ones."""
        return torch.bfloat16 if self.linears.mixed and self.joins else self._model.dtype

    def can_join(self, length: int) -> bool:
        """Whether rows of up to ``length`` tokens can lie end to end with no mask."""
        return self.joins and may_pack(self._model, length)

    def run_lower_layers(self, pack: Pack, group: Group) -> Tensor | None:
        """The first half of a pass: the lower layers' output, cached for any mix of rows.

        None if this model's lower layers cannot be run apart from the rest.
        """
        if not self._can_cache_rows:
            return None
        return self._lower_output_by_row(pack, group, self._cache)

    def run_upper_layers(
        self, pack: Pack, group: Group, lower_output: Tensor | None
    ) -> Predictions:
        """The rest of the pass that ``run_lower_layers`` began. Given None, the whole pass."""
        if lower_output is None:
            return self._predict(pack, group)
        with self._lower_layers.skipping(lower_output):
            return self._predict(pack, group)

    def next_token_logits(
        self, inputs: dict[str, Any], chunk_rows: int
    ) -> tuple[Iterator[Tensor], Any]:
        """Run the model on ``inputs`` with a key-value cache, for a caller that decodes by itself.

        Returns the logits after each row's last token, ``chunk_rows`` at a time, and the cache.
        """
        head_inputs: list[Tensor] = []

        def record_hidden(_module: object, args: tuple[Tensor, ...]) -> Tensor:
            head_inputs.append(args[0][:, -1])
            # The model always calls its output layer. To skip it, give it a single row.
            return args[0][:1] if self.can_chunk_logits else args[0]

        with self._model.get_output_embeddings().register_forward_pre_hook(record_hidden):
            output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        if self.can_chunk_logits:
            return map(self._head, head_inputs[0].split(chunk_rows)), output.cache
        return iter(output.logits[:, -1].float().split(chunk_rows)), output.cache

    @contextmanager
    def training(self) -> Iterator[None]:
        """Use the compiled modules and mixed precision, which round more coarsely, for a step."""
        with compiling.replacing_forwards(self.compiled), self.linears.mixed_precision():
            yield

    @contextmanager
    def reusing_rows(self) -> Iterator[None]:
        """Run the lower layers once for each row, for work that meets a row in many groups.

        A row's output is rounded as in the group where it first came. So it is forgotten
        afterwards, or later results would depend on what the model had been used for.
        """
        outer_cache = self._row_cache
        if outer_cache is None and self._can_cache_rows:
            self._row_cache = OutputCache(self._cache.free_bytes)
        try:
            yield
        finally:
            self._row_cache = outer_cache

    @cached_property
    def compiled(self) -> compiling.Forwards:
        """The compiled forward passes of norms and MLPs. Empty if compiling is off, or fails."""
        if not self._compiles:
            return {}
        with torch.no_grad():
            expected = self._logits(padded(TRIAL_ROWS))

        def trial() -> bool:
            with torch.enable_grad():
                logits = self._logits(padded(TRIAL_ROWS))
                torch.autograd.grad(
                    logits.sum(), trained_parameters(self._model), allow_unused=True
                )
            return reproduces(expected, logits.detach, self._model.dtype)

        return compiling.compile_layers(self.layers, trial)

    @cached_property
    def is_all_attention(self) -> bool:
        """Whether every layer caches keys and values, and none has a recurrent state."""
        layers = transformers.DynamicCache(config=self._model.config).layers
        attention_layers = (transformers.DynamicLayer, DynamicSlidingWindowLayer)
        return all(type(layer) in attention_layers for layer in layers)

    @cached_property
    def ignores_left_padding(self) -> bool:
        """Whether masked padding before a prompt leaves its answer alone. Some recurrent layers
        carry the padding into their state."""

        def logits_of_last_prompt(prompts: Sequence[Sequence[int]]) -> Tensor:
            ids, mask = left_padded(prompts, self._model.device)
            output = self._model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=2,
                output_logits=True,
                return_dict_in_generate=True,
            )
            return torch.stack(output.logits)[:, -1]

        # Much padding before a short prompt makes a leak as large as it can be.
        long, short = TRIAL_ROWS[0].ids * 5, TRIAL_ROWS[1].ids[:2]
        expected = logits_of_last_prompt([short])
        return reproduces(expected, lambda: logits_of_last_prompt([long, short]), self._model.dtype)

    @torch.no_grad()
    def _choose_savings(self) -> None:
        """Switch on each saving with which the model still gives the trial's plain logits."""
        model = self._model
        trial = padded(TRIAL_ROWS)
        expected = self._logits(trial)
        if model.dtype == torch.float16 and not expected.isfinite().all():
            raise InputError('This model overflows in float16. Set model.dtype to "float32".')

        def is_exact(logits_with_saving: Callable[[], Tensor]) -> bool:
            return reproduces(expected, logits_with_saving, model.dtype)

        def logits_from_hidden() -> Tensor:
            return self._head(self._run(trial, skip_head=True).hidden)

        def logits_from_cache() -> Tensor:
            with self._lower_layers.recording() as recorded:
                self._logits(trial)
            with self._lower_layers.skipping(recorded[0]):
                return self._logits(trial)

        self._last_mlp = getattr(self.layers[-1], "mlp", None)
        if not is_exact(lambda: self._logits(trial)):
            self._last_mlp = None

        self.can_chunk_logits = is_exact(logits_from_hidden)

        set_row_attention(model, on=True)
        self.joins = may_pack(model, 0) and is_exact(lambda: self._logits(joined(TRIAL_ROWS)))
        set_row_attention(model, on=self.joins)

        # A GPU takes a whole batch in one pass, and gains nothing from a dense mask.
        self.packs = model.device.type == "cpu" and may_pack(model, PACK_LENGTH)
        if self.packs and not self.joins:
            self.packs = is_exact(lambda: self._logits(packed(TRIAL_ROWS, model.dtype)))

        if self._lower_layers and not is_exact(logits_from_cache):
            self._lower_layers.disable()

    @cached_property
    def _can_cache_rows(self) -> bool:
        """Whether the lower layers' output can be kept row by row, and put together again."""
        if not self._lower_layers:
            return False

        def logits_from_rows() -> Tensor:
            pack = self._lay_out(TRIAL_ROWS)
            lower_output = self._lower_output_by_row(pack, TRIAL_ROWS, OutputCache(0))
            with self._lower_layers.skipping(lower_output):
                return self._logits(pack)

        with torch.no_grad():
            return reproduces(self._logits(padded(TRIAL_ROWS)), logits_from_rows, torch.bfloat16)

    def _lower_output_by_row(self, pack: Pack, group: Group, cache: OutputCache) -> Tensor:
        """The lower layers' output, laid out as ``pack``. Only rows not in ``cache`` are run."""
        states = {row.ids: cache[row.ids] for row in group if row.ids in cache}
        missing = {row.ids: row for row in group if row.ids not in states}
        if missing:
            new_rows = tuple(missing.values())
            new_pack = self._lay_out(new_rows)
            lower = self._lower_layers
            with torch.no_grad(), lower.without_upper_layers(), lower.recording() as recorded:
                self._run(new_pack, skip_head=True)
            new_states = split_row_states(new_pack, new_rows, recorded[0])
            for row, row_states in zip(new_rows, new_states, strict=True):
                states[row.ids] = row_states
                cache.keep(row.ids, row_states)
        return merge_row_states(pack, [states[row.ids] for row in group])

    def _lay_out(self, group: Group) -> Pack:
        """Choose the fastest of the layouts in ``batches.py`` that this model allows."""
        if len(group) == 1:
            return padded(group)
        lengths = [len(row.ids) for row in group]
        padded_tokens = max(lengths) * len(group)
        padding_is_costly = (
            padded_tokens > self.idle_tokens
            and sum(lengths) < (1 - _MAX_PADDING_SHARE) * padded_tokens
        )
        if (self.packs or padding_is_costly) and self.can_join(max(lengths)):
            return joined(group)
        if self.packs and not self.joins:
            return packed(group, self._model.dtype)
        return padded(group)

    def _predict(self, pack: Pack, group: Group) -> Predictions:
        chunk_tokens = self.budget.chunk_tokens
        needs_chunks = self.can_chunk_logits and len(pack.targets) > chunk_tokens
        hidden, logits = self._run(pack, skip_head=needs_chunks)
        targets = devices.send(pack.targets, hidden.device)
        if logits is None:
            return Predictions(
                group, hidden, targets, head=self._head, hidden=hidden, chunk_tokens=chunk_tokens
            )
        return Predictions(group, logits, targets, hidden=hidden, chunk_tokens=chunk_tokens)

    def _head(self, hidden: Tensor) -> Tensor:
        """Make float32 logits: the output layer, and what some architectures do after it."""
        config = self._model.config.get_text_config()
        logits = self._model.get_output_embeddings()(hidden).float()
        if config.model_type.startswith("cohere"):
            logits = logits * getattr(config, "logit_scale", 1)
        if config.model_type.startswith("granite"):
            logits = logits / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)  # Gemma
        return cap * (logits / cap).tanh() if cap else logits

    def _logits(self, pack: Pack) -> Tensor:
        logits = self._run(pack, skip_head=False).logits
        assert logits is not None, "the output layer was not skipped"
        return logits

    def _run(self, pack: Pack, *, skip_head: bool) -> _Outputs:
        """Call the model, with hooks that give its last modules only the trained tokens."""
        inputs = pack.on(self._model.device)
        sources = devices.send(pack.sources, self._model.device)
        shape = inputs["input_ids"].shape
        head_inputs: list[Tensor] = []

        def select_trained(_module: object, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, 1)[sources.to(args[0].device)][None]

        def scatter_back(_module: object, _args: object, output: Tensor) -> Tensor:
            blank = output.new_zeros(shape.numel(), output.shape[-1])
            return blank.index_copy(0, sources.to(output.device), output[0]).unflatten(0, shape)

        def record_hidden(_module: object, args: tuple[Tensor, ...]) -> Tensor:
            head_inputs.append(args[0][0])
            # The model always calls its output layer. To skip it, give it a single token.
            return args[0][:, :1] if skip_head else args[0]

        with ExitStack() as hooks:
            head = self._model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(select_trained))
            hooks.enter_context(head.register_forward_pre_hook(record_hidden))
            # A checkpointed layer runs again in the backward pass, when the hooks are gone.
            if self._last_mlp is not None and not is_checkpointed(self.layers[-1]):
                hooks.enter_context(self._last_mlp.register_forward_pre_hook(select_trained))
                hooks.enter_context(self._last_mlp.register_forward_hook(scatter_back))
            logits = self._model(**inputs, use_cache=False).logits[0].float()
        return _Outputs(head_inputs[0], None if skip_head else logits)


def may_pack(model: Any, length: int) -> bool:
    """Whether the architecture allows sequences of ``length`` tokens to lie end to end.

    Recurrent layers would mix the rows, and a pack would override a narrower attention window.
    """
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ()
    if not _ATTENTION_LAYER_TYPES.issuperset(layer_types):
        return False
    windows = [getattr(config, name, None) for name in _WINDOW_SETTINGS]
    return not any(isinstance(window, int) and window < length for window in windows)


def reproduces(expected: Tensor, shortcut: Callable[[], Tensor], dtype: torch.dtype) -> bool:
    """Whether ``shortcut`` gives the ``expected`` logits, within the round-off of ``dtype``."""
    tolerance = max(1e-3, 6 * torch.finfo(dtype).eps) * expected.abs().max()
    try:
        return bool((shortcut() - expected).abs().max() <= tolerance)
    except Exception:  # noqa: BLE001 (however an architecture objects, the plain way still works)
        return False
