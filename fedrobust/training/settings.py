"""Settings for the model, its adapter and local training."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from fedrobust.errors import quote
from fedrobust.settings import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_LENGTH = 512

_CARD = r"cuda:(0|[1-9]\d?)"
_DEVICES = re.compile(rf"auto|cuda|mps|{_CARD}(, ?{_CARD})*|cpu(, ?cpu)*")
"""The CPU may be named several times, to try ``model.parallel`` without cards."""


def _known_devices(setting: str) -> str:
    cards = re.findall(r"cuda:\d+", setting)
    if not _DEVICES.fullmatch(setting) or len(set(cards)) < len(cards):
        raise ValueError(
            f'model.device cannot be {quote(setting)}. Write "auto", "cpu", "mps", "cuda" or '
            '"cuda:1", or different cards with commas: "cuda:0,cuda:1".'
        )
    return setting


class Hardware(Settings):
    """The keys of a ``[model]`` table that belong to a machine, and that a run may change."""

    device: Annotated[str, AfterValidator(_known_devices)] = "auto"
    """`cpu`, `mps`, `cuda`, `cuda:1`, or several, as in `cuda:0,cuda:1`. `auto` takes the first
    CUDA card, or else the CPU."""
    parallel: Literal["auto", "data", "layers"] = "auto"
    """With several devices, `data` gives each a copy of the model and a part of every batch, and
    `layers` spreads one copy over them. `auto` takes `data` if the weights fit one card well."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The base model's. `auto` is `float32` on a CPU, `bfloat16` on a card that has it natively,
    and else `float16`, with loss scaling."""
    compile: bool | None = None
    """Train with `torch.compile`. By default, on CUDA for a billion parameters or more."""
    cache_mb: int = Field(1024, ge=0)
    """Memory for the frozen lower layers' outputs. It changes results by rounding at most."""


class Weights(Hardware):
    """What decides where a base model's weights go."""

    four_bit: bool = False
    """Hold the base model's linear modules in 4-bit NF4. Needs the `4bit` extra."""


class ModelSettings(Weights):
    """The ``[model]`` table."""

    name: str = Field(DEFAULT_MODEL, min_length=1)
    """A causal language model with safetensors weights: its name on the hub, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    adapter: str | None = None
    """A PEFT folder to start from. Its modules and rank replace those of `lora`."""
    max_length: int = Field(DEFAULT_MAX_LENGTH, ge=16)
    """The most tokens in a training sequence. Longer samples become windows that keep every answer
    token. It does not limit generated answers."""


class LoraSettings(Settings):
    """The ``[lora]`` table."""

    rank: int = Field(8, ge=1, le=1024)
    """The rank of each adapted module."""
    scale: float = Field(2.0, gt=0)
    """What multiplies `B·A`: PEFT's `lora_alpha / r`."""
    top_layers: int = Field(4, ge=0)
    """Adapt only this many of the last layers, which is faster and learns less. 0 adapts all."""
    modules: list[str] | None = Field(None, min_length=1)
    """Names of the modules to adapt, or `["all-linear"]`. By default `q_proj`, `v_proj`, `o_proj`
    and `down_proj` where a model has them all, or else every linear module."""
    freeze_a: bool = False
    """FFA-LoRA: keep `A` as it starts, and train and exchange `B` alone."""


class TrainSettings(Settings):
    """The ``[train]`` table."""

    objective: str = "auto"
    """The loss. `auto` takes `dpo` for pairs, `kto` for labelled rows, and else `sft`."""
    steps: int = Field(3, ge=1)
    """AdamW steps that each member takes in a round."""
    batch_size: int = Field(8, ge=1)
    """Sequences, or preference pairs, in a batch."""
    accumulation: int = Field(1, ge=1)
    """Batches whose gradients are summed for each step."""
    learning_rate: float = Field(1e-2, gt=0, le=10)
    """AdamW's rate, before the cool-down."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's momentum, which starts afresh in each round."""
    cooldown: float = Field(0.5, ge=0, le=1)
    """The last share of the rounds, over which the learning rate falls in even steps towards 0."""
    checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    proximal: float = Field(0.0, ge=0)
    """FedProx's μ: the loss gains `μ/2` times the squared length of the factors' step."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """Member-side momentum: send this share of the last step sent, and the rest of the new one."""

    def cooled(self, number: int, rounds: int) -> float:
        """The share of the learning rate that round ``number`` of ``rounds`` has."""
        return min(1.0, (rounds - number + 1) / (self.cooldown * rounds + 1))

    def in_round(self, number: int, rounds: int) -> Self:
        """These settings with the learning rate of round ``number`` of ``rounds``."""
        rate = self.cooled(number, rounds) * self.learning_rate
        return self.model_copy(update={"learning_rate": rate})


class RecordPrivacy(Settings):
    """The keys of a ``[privacy]`` table that are for DP-SGD."""

    epsilon: float | None = Field(None, ge=0.05, le=1000)
    """Train by DP-SGD, so that all of a member's updates together spend this much for each row."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The δ at which ε holds. Keep it well under one over the number of rows."""
    batch_size: int | None = Field(None, ge=1)
    """The rows in a private step, on average. A run makes five passes over them, by default in
    one step a round, in at least 16 steps, and with up to 1,024 rows in each."""
    learning_rate: float = Field(1.0, gt=0, le=100)
    """The length of a private step, beside the usual one. `train.learning_rate` does not apply."""
    record_clip: float = Field(1.0, ge=1e-6, le=1e6)
    """The length to which each row's gradient is clipped, beside the usual one."""

    def require_alone(self, uncovered: Mapping[str, object]) -> None:
        """``uncovered`` are settings under which one row can change what others contribute."""
        for key in (key for key, value in uncovered.items() if value and self.epsilon):
            raise ValueError(f"privacy.epsilon does not hold with {key}. Leave one of them out.")
