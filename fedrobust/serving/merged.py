"""``MergedModel``: a base model with an adapter added to its weights, made a part at a time.

It gives the model that a ``Learner`` scores. Quantised weights are widened before the adapter is
added, since rounding them again would lose the adapter's change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fedrobust.data.chat.template import FALLBACK_TEMPLATE
from fedrobust.errors import InputError, quote
from fedrobust.lora.folder import Folder, module_name
from fedrobust.lora.publishing import match_module_names
from fedrobust.lora.state_dicts import factor_pairs
from fedrobust.serving.checkpoint import Checkpoint, Part
from fedrobust.training.replaced_weights import linear_factors, replace_weights, untie
from fedrobust.training.settings import ModelSettings
from fedrobust.training.vocabulary import encoder_for


class _Change(NamedTuple):
    """What an adapter adds to one weight: ``scale · left @ right``."""

    left: Tensor
    right: Tensor
    scale: float


class MergedModel:
    """Holds the embeddings at first, and then one layer at a time as ``parts`` is read."""

    def __init__(
        self, settings: ModelSettings, dtype: torch.dtype, adapter: Folder, tokenizer: Any
    ) -> None:
        self.dtype = dtype
        self._adapter = adapter
        self._checkpoint = Checkpoint(settings, dtype)
        self.skeleton = self._checkpoint.model
        """The model's modules and its configuration, without the layers' weights."""

        self._load(self._checkpoint.parts[0])  # the end tokens depend on the output layer
        module_names = {module: name for name, module in self.skeleton.named_modules()}
        self._embeddings = f"{module_names[self.skeleton.get_input_embeddings()]}.weight"
        self._head = f"{module_names[self.skeleton.get_output_embeddings()]}.weight"
        if self.skeleton.get_parameter(self._head).is_meta:
            raise self._checkpoint.missing_weight_error(self._head)
        self._changes = _linear_changes(adapter, self._checkpoint)
        self.encoder = encoder_for(
            tokenizer, self.skeleton, head_is_tuned=self._head in self._changes
        )
        if self.encoder.chat.fallback:
            tokenizer.chat_template = FALLBACK_TEMPLATE

    def parts(self) -> Iterator[dict[str, Tensor]]:
        """Yield each part's merged weights, once. An output layer that is tied is left out.

        The configuration says whether it is tied only once this has begun.
        """
        yield self._take_merged()
        for part in self._checkpoint.parts[1:]:
            self._load(part)
            yield self._take_merged()
        self._checkpoint.require_all_taken()

    def _load(self, part: Part) -> None:
        self._checkpoint.load(part)
        replace_weights(self.skeleton, self._adapter)

    def _take_merged(self) -> dict[str, Tensor]:
        weights = self._checkpoint.take()
        for name in weights.keys() & self._changes.keys():
            left, right, scale = self._changes[name]
            total = torch.addmm(weights[name].float(), left, right, alpha=scale)
            weights[name] = total.to(weights[name].dtype)

        if self._head in weights and weights[self._head] is not weights.get(self._embeddings):
            untie(self.skeleton)
        for copy, original in self.skeleton.all_tied_weights_keys.items():
            if copy in weights and weights[copy] is weights.get(original):
                del weights[copy]
        return weights


def _linear_changes(adapter: Folder, checkpoint: Checkpoint) -> dict[str, _Change]:
    """The adapter's change to each linear weight, by its name. Refuses one that does not fit."""
    widths = _linear_widths(checkpoint.model)
    factors = match_module_names(linear_factors(adapter.tensors), widths)
    scales = match_module_names(adapter.scales, widths)
    changes = {}
    for a_key, b_key in factor_pairs(factors).items():
        module = module_name(a_key)
        a = factors[a_key].float()
        b = factors[b_key].float()
        inputs, outputs = widths.get(module, (None, None))
        fits = a.shape == (len(a), inputs) and b.shape == (outputs, len(a))
        if not (fits and a.isfinite().all() and b.isfinite().all()):
            raise InputError(
                f"The adapter does not fit this model: its change to {quote(module)} has the wrong "
                "shape or is not finite. Name its base model with --model."
            )
        name = f"{module}.weight"
        if name in checkpoint.transposed:
            changes[name] = _Change(a.T, b.T, scales[a_key])
        else:
            changes[name] = _Change(b, a, scales[a_key])
    return changes


def _linear_widths(model: Any) -> dict[str, tuple[int, int]]:
    """The numbers of inputs and outputs of each linear module, by its name."""
    widths = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            widths[name] = (module.in_features, module.out_features)
        elif isinstance(module, Conv1D):
            widths[name] = (module.nx, module.nf)
    return widths
