"""Estimate the memory that training takes, from a model's shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from fedrobust.training.scoring import CHUNK_TOKENS

_ACTIVATION_BYTES_16_BIT = 48
_ACTIVATION_BYTES_32_BIT = 84
"""What the backward pass keeps for each token, layer and unit of width."""
_LOGIT_BYTES = 12
_NF4_BYTES = 0.5625
"""Four bits, and a float32 scale for each block of 64."""
_ADAPTER_VALUE_BYTES = 16
"""A float32 value, its gradient, and AdamW's two moments."""
_USABLE_SHARE = 0.75
"""The share of the free memory that a pass is planned to take."""
_MAX_PASS_FEATURES = 1 << 24
"""Tokens times width. A larger pass would take more memory, and be hardly faster."""


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, and the bytes that follow from them."""

    parameters: int
    linear_parameters: int
    """The parameters that ``model.four_bit`` covers: those of linear modules, but the head."""
    adapter_values_per_rank: int
    """The summed input and output widths of those modules: the size of a rank-1 adapter on all."""
    active_parameters: int
    """The parameters that multiply a token, which leaves out the experts that it is not sent to."""
    layers: int
    width: int
    vocabulary: int

    @classmethod
    def of(cls, model: Any) -> Self:
        """Measure ``model``, which may be a skeleton with no weights."""
        from transformers.pytorch_utils import Conv1D  # transformers takes seconds to import

        head = model.get_output_embeddings()
        config = model.config.get_text_config()
        linear_shapes = [
            module.weight.shape
            for module in model.modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        ]
        linear_parameters = sum(shape.numel() for shape in linear_shapes)
        one_expert_per_layer = sum(weight[0].numel() for weight in fused_expert_weights(model))
        active_expert_parameters = one_expert_per_layer * getattr(config, "num_experts_per_tok", 1)
        return cls(
            parameters=model.num_parameters(),
            linear_parameters=linear_parameters,
            adapter_values_per_rank=sum(sum(shape) for shape in linear_shapes),
            active_parameters=linear_parameters + active_expert_parameters + head.weight.numel(),
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            vocabulary=config.vocab_size,
        )

    def weight_bytes(self, dtype: torch.dtype, *, four_bit: bool = False) -> int:
        quantised = self.linear_parameters if four_bit else 0
        return int(quantised * _NF4_BYTES) + (self.parameters - quantised) * dtype.itemsize

    def token_bytes(self, dtype: torch.dtype, *, checkpointing: bool = False) -> int:
        """The activations of one token, with LoRA on every layer."""
        unit_bytes = _ACTIVATION_BYTES_16_BIT if dtype.itemsize == 2 else _ACTIVATION_BYTES_32_BIT
        layer_bytes = self.width * unit_bytes
        if not checkpointing:
            return self.layers * layer_bytes
        layer_input_bytes = self.layers * self.width * dtype.itemsize
        return layer_input_bytes + 2 * layer_bytes

    def logit_bytes(self, tokens: int = CHUNK_TOKENS) -> int:
        return tokens * self.vocabulary * _LOGIT_BYTES

    def step_bytes(
        self, dtype: torch.dtype, tokens: int, adapter_values: int, *, checkpointing: bool
    ) -> int:
        """All but the weights, for a training pass of ``tokens``."""
        activations = tokens * self.token_bytes(dtype, checkpointing=checkpointing)
        return activations + self.logit_bytes() + adapter_values * _ADAPTER_VALUE_BYTES

    def pass_tokens(self, free_bytes: int, dtype: torch.dtype, *, checkpointing: bool) -> int:
        """The tokens that one training pass should take, with ``free_bytes`` beside the weights."""
        for_activations = _USABLE_SHARE * free_bytes - self.logit_bytes()
        fitting = for_activations / self.token_bytes(dtype, checkpointing=checkpointing)
        return max(1, int(min(fitting, _MAX_PASS_FEATURES / self.width)))


def fused_expert_weights(model: Any) -> list[torch.Tensor]:
    """The parameters that hold one weight of all of a layer's experts, indexed by expert."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and "expert" in name
    ]
