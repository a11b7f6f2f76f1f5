"""Choose the settings that a user has left out, from the model, the device and the data.

The choice never depends on a timing, so one scenario gets one plan on every CPU. Only the estimate
of its time measures the machine.
"""

import heapq
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import torch

from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Encoder
from fedrobust.lora.matmul import matmul
from fedrobust.training import devices
from fedrobust.training.batches import PACK_LENGTH
from fedrobust.training.memory import Footprint
from fedrobust.training.metrics import are_labels
from fedrobust.training.objectives import AUTO, takes_preferences
from fedrobust.training.settings import DEFAULT_MAX_LENGTH, ModelSettings

_PASSES = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 8, 16
_FEWEST_STEPS, _MOST_STEPS, _BLIND_STEPS = 3, 64, 8
_FEW_LAYERS, _FEW_LABELS = 4, 20
_MOMENTUM_STEPS = 20
_CPU_BUDGET = 1e14
"""Floating-point operations for a federation's training: a quarter of an hour on two cores."""
_REFERENCE_WIDTH, _REFERENCE_RATE, _FASTEST_RATE = 576, 3e-3, 1e-2
_PREFERENCE_RATE = 0.2
"""Of the usual rate, at which DPO on HH-RLHF ended with a higher validation loss than it began."""
_BYTES_PER_TOKEN, _FRAMING_TOKENS = 3.6, 4
_ACHIEVED = 0.5
"""The share of a bare matrix product's speed that training reaches."""
_BUSY_WIDTH = 2048
"""A narrower model leaves a GPU partly idle."""
_LONGEST_CHOSEN = 8192
"""Tokens. A node accepts no more unless its policy says so."""
_CPU_ACTIVATION_BYTES, _GPU_ACTIVATION_BYTES = 4 << 30, 8 << 30
"""What the smallest training pass may take. It is fixed, so that a plan is too."""
_MEASURED_ROWS = 64
"""Only so many rows, those with the most text, are tokenised to find the longest."""


@dataclass(frozen=True)
class ModelSize:
    """What a plan needs to know of a model."""

    layers: int
    width: int
    parameters: int
    """In the layers, which leaves out the embeddings."""
    device: torch.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    @staticmethod
    def of(name: str, revision: str | None, device: str) -> "ModelSize":
        from fedrobust.training import loading  # transformers takes seconds to import

        model = loading.load_skeleton(name, revision)
        layers, width = loading.decoder_layers(model)[1], model.get_input_embeddings().embedding_dim
        count = sum(parameter.numel() for parameter in layers.parameters())
        return ModelSize(len(layers), width, count, devices.named(device)[0])

    def adapted(self, top_layers: int) -> float:
        """The share of the layers that this value of ``lora.top_layers`` adapts."""
        return min(1.0, top_layers / self.layers) or 1.0


@dataclass(frozen=True)
class Workload:
    """What a plan needs to know of members' rows."""

    members: int
    rows: float
    """The median member's."""
    tokens: float
    """In a row, on average. It is estimated from the text, which needs no tokenizer."""
    few_labels: bool
    """Whether all members answer from one small set, which a model's last layers can learn."""
    preferences: bool = False
    """Whether most rows are pairs or labelled."""

    @staticmethod
    def of(shares: Sequence[Sequence[Sample]]) -> "Workload":
        rows = [row for own in shares for row in own]
        answers = [row.answer for row in rows]
        labels = len(set(answers)) <= _FEW_LABELS and are_labels(answers)
        preferences = 2 * sum(row.is_preference for row in rows) > len(rows)
        return Workload(
            len(shares), median(map(len, shares)), mean_tokens(rows), labels, preferences
        )

    def operations(self, size: ModelSize, top_layers: int, rows: float) -> float:
        """For each member to train on ``rows`` rows. The frozen layers run once for each row."""
        share = size.adapted(top_layers)
        passes = 2 * share * rows + (1 - share) * min(rows, self.rows)
        return 2 * size.parameters * self.members * self.tokens * passes


def plan(
    given: Mapping[str, Any], batch: int, size: ModelSize, work: Workload | None
) -> dict[str, Any]:
    """Layers, rounds, steps and AdamW's settings, around those that are ``given`` by dotted key.

    ``batch`` is the rows in one step. ``work`` is None for a coordinator, which has no data.
    """
    total = _PASSES * work.rows / batch if work else _MOST_ROUNDS * _BLIND_STEPS
    total = min(max(total, _FEWEST_ROUNDS * _FEWEST_STEPS), _MOST_ROUNDS * _MOST_STEPS)
    top = given.get("lora.top_layers", _FEW_LAYERS if work and work.few_labels else 0)
    if work and not size.on_gpu:
        if "lora.top_layers" not in given and not top and _cost(work, size, 0, total * batch) > 1:
            top = size.layers // 2
        while total > _FEWEST_ROUNDS * _FEWEST_STEPS and _cost(work, size, top, total * batch) > 1:
            total *= 0.95
    usual = total / given.get("train.steps", _FEWEST_STEPS)
    rounds = given.get("rounds", round(min(max(usual, _FEWEST_ROUNDS), _MOST_ROUNDS)))
    # With no merge to average its noise away, the faster rate of a few layers can diverge.
    adapted = 1 if work and work.members == 1 else size.adapted(top)
    rate, objective = usual_rate(size.width, adapted), given.get("train.objective", AUTO)
    if (work and work.preferences) if objective == AUTO else takes_preferences(objective):
        rate *= _PREFERENCE_RATE
    chosen = {
        "lora.top_layers": top,
        "rounds": rounds,
        "train.steps": min(max(round(total / rounds), _FEWEST_STEPS), _MOST_STEPS),
        "train.learning_rate": float(f"{rate:.2g}"),
    }
    if work and not work.few_labels and "train.learning_rate" not in given:
        chosen["train.beta1"] = beta1_for(given.get("train.steps", chosen["train.steps"]))
    return chosen | {key: given[key] for key in chosen if key in given}


def max_length_for(model: ModelSettings, rows: Iterable[Sample], batch_size: int) -> int:
    """A value for ``model.max_length``: 512, doubled until it holds the longest of ``rows``.

    It stops short of that at the model's context, and where training would take too much memory.
    """
    from fedrobust.training import loading, tokenizers  # transformers takes seconds to import
    from fedrobust.training.forward import may_pack

    encoder = Encoder(tokenizers.load_tokenizer(model.name, model.revision, model.adapter))
    sides = [side for row in rows for side in ([row, row.flipped()] if row.rejected else [row])]
    measured = heapq.nlargest(_MEASURED_ROWS, sides, key=lambda row: len(row.to_json().encode()))
    longest = max((len(encoder.encode(row).ids) for row in measured), default=0)
    if longest <= DEFAULT_MAX_LENGTH:
        return DEFAULT_MAX_LENGTH

    skeleton = loading.load_skeleton(model.name, model.revision)
    footprint = Footprint.of(skeleton)
    if devices.named(model.device)[0].type != "cpu":
        affordable = _GPU_ACTIVATION_BYTES // footprint.token(torch.bfloat16)
    else:
        affordable = _CPU_ACTIVATION_BYTES // footprint.token(torch.float32)
        if not may_pack(skeleton, PACK_LENGTH):  # such a model takes a whole batch in one pass
            affordable //= batch_size
    length = DEFAULT_MAX_LENGTH
    while length < longest and 2 * length <= min(affordable, _LONGEST_CHOSEN):
        length *= 2
    return min(length, loading.positions(skeleton) or length)


def usual_rate(width: int, adapted: float) -> float:
    """AdamW's, for a model so wide with this share of its layers adapted."""
    # 3e-3 was measured at width 576, and 2e-4 is the usual rate at 4,096. This joins the two.
    rate = _REFERENCE_RATE * (_REFERENCE_WIDTH / width) ** 1.38
    rate *= max(1, (0.6 / adapted) ** 0.8)  # few layers must each move further
    return min(_FASTEST_RATE, rate)


def beta1_for(steps: int) -> float:
    """AdamW's momentum for rounds of so many steps.

    It starts afresh in each round, and at 0.9 it takes ten steps to forget the first batch. In a
    shorter round that batch far outweighs the last, and a long server step multiplies its noise.
    """
    return 0.0 if steps < _MOMENTUM_STEPS else 0.9


def mean_tokens(rows: Iterable[Sample]) -> float:
    return fmean(
        sum(len(m["content"].encode()) / _BYTES_PER_TOKEN + _FRAMING_TOKENS for m in turns)
        for turns in ([*row.messages, *row.rejected[-1:]] for row in rows)
    )


def operations_per_second(device: torch.device, width: int) -> float:
    """What training achieves there, going by a moment of matrix products."""
    on_gpu = device.type != "cpu"
    side, best = 4096 if on_gpu else 512, math.inf
    matrix = torch.ones(side, side, dtype=devices.dtype_for(device), device=device)
    for _ in range(8):
        began = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return _ACHIEVED * (min(1, width / _BUSY_WIDTH) if on_gpu else 1) * 2 * side**3 / best


def _cost(work: Workload, size: ModelSize, top_layers: int, rows: float) -> float:
    return work.operations(size, top_layers, rows) / _CPU_BUDGET
