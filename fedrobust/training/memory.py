"""Estimate the memory that training, scoring and generating take, from a model's shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

import torch

CHUNK_TOKENS = 512
"""The most tokens whose logits are held at once."""
CACHE_COPIES = 2
"""While a batch is put together for generating, a turn's keys are in its stream and the batch."""
_CHUNK_LOGITS = 1 << 25
"""The most logits that are held at once, so a large vocabulary has fewer tokens in a chunk."""
_ACTIVATION_BYTES_16_BIT = 48
_ACTIVATION_BYTES_32_BIT = 84
"""What the backward pass keeps for each token, layer and unit of width."""
_USUAL_MLP_RATIO = 8 / 3
"""Those two allow for an MLP that is this many times as wide as the model, as in Llama 2."""
_VALUES_PER_MLP_FEATURE = 4
"""What is kept of each further feature: the gate, its activation, its factor and their product."""
_LOGIT_BYTES = 12
"""A float32 logit, its log-probability, and its gradient."""
_NF4_BYTES = 0.5625
"""Four bits, and a float32 scale for each block of 64."""
_ADAPTER_VALUE_BYTES = 16
"""A float32 value, its gradient, and AdamW's two moments."""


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
    mlp_width: int
    vocabulary: int
    key_width: int
    """The features of one token's keys in one layer, over all heads."""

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
        heads = getattr(config, "num_attention_heads", 1)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        mlp_width = getattr(config, "intermediate_size", None)
        return cls(
            parameters=model.num_parameters(),
            linear_parameters=linear_parameters,
            adapter_values_per_rank=sum(sum(shape) for shape in linear_shapes),
            active_parameters=linear_parameters + active_expert_parameters + head.weight.numel(),
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            mlp_width=mlp_width if isinstance(mlp_width, int) else 0,
            vocabulary=config.vocab_size,
            key_width=key_heads * head_width,
        )

    def weight_bytes(self, dtype: torch.dtype, *, four_bit: bool = False) -> int:
        quantised = self.linear_parameters if four_bit else 0
        return int(quantised * _NF4_BYTES) + (self.parameters - quantised) * dtype.itemsize

    def token_bytes(self, dtype: torch.dtype, *, checkpointing: bool = False) -> int:
        """The activations of one token, with LoRA on every layer."""
        unit_bytes = _ACTIVATION_BYTES_16_BIT if dtype.itemsize == 2 else _ACTIVATION_BYTES_32_BIT
        further_features = max(0, self.mlp_width - round(_USUAL_MLP_RATIO * self.width))
        further_bytes = further_features * _VALUES_PER_MLP_FEATURE * dtype.itemsize
        layer_bytes = self.width * unit_bytes + further_bytes
        if not checkpointing:
            return self.layers * layer_bytes
        layer_input_bytes = self.layers * self.width * dtype.itemsize
        return layer_input_bytes + 2 * layer_bytes

    def cache_token_bytes(self, dtype: torch.dtype) -> int:
        """What generating keeps of one token: a key and a value in each layer."""
        return 2 * self.layers * self.key_width * dtype.itemsize

    @property
    def chunk_tokens(self) -> int:
        """The tokens whose logits are held at once, if there is memory for them."""
        return min(CHUNK_TOKENS, _CHUNK_LOGITS // self.vocabulary)

    def logit_bytes(self, tokens: int) -> int:
        return tokens * self.vocabulary * _LOGIT_BYTES

    def step_bytes(
        self, dtype: torch.dtype, tokens: int, adapter_values: int, *, checkpointing: bool
    ) -> int:
        """All but the weights, for a training pass of ``tokens``."""
        pass_bytes = self._pass_bytes(dtype, tokens, checkpointing=checkpointing)
        return pass_bytes + adapter_values * _ADAPTER_VALUE_BYTES

    def scoring_bytes(self, dtype: torch.dtype, tokens: int, adapter_values: int) -> int:
        """All but the weights, for a pass with no gradients. Checkpointing holds as much."""
        pass_bytes = self._pass_bytes(dtype, tokens, checkpointing=True)
        return pass_bytes + adapter_values * torch.float32.itemsize

    def generation_bytes(self, dtype: torch.dtype, tokens: int, adapter_values: int) -> int:
        """All but the weights, for one prompt and its answer, which have ``tokens`` together."""
        cache_bytes = CACHE_COPIES * tokens * self.cache_token_bytes(dtype)
        return cache_bytes + self.scoring_bytes(dtype, tokens, adapter_values)

    def _pass_bytes(self, dtype: torch.dtype, tokens: int, *, checkpointing: bool) -> int:
        activations = tokens * self.token_bytes(dtype, checkpointing=checkpointing)
        return activations + self.logit_bytes(min(tokens, self.chunk_tokens))


def fused_expert_weights(model: Any) -> list[torch.Tensor]:
    """The parameters that hold one weight of all of a layer's experts, indexed by expert."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and "expert" in name
    ]
