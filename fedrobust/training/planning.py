"""Choose the settings that a user has left out, from the model, the device and the data.

``plan`` chooses the adapted layers, the rounds, the steps and AdamW's settings, and
``max_length_for`` the length of a row. These suit the median member, and ``member_steps`` then fits
the steps to each member's own rows. The choice never depends on a timing, so one scenario gets one
plan on every CPU. Only ``operations_per_second``, for estimates of time, measures the machine.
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
from fedrobust.training.frozen_linear import has_bf16
from fedrobust.training.memory import Footprint
from fedrobust.training.metrics import are_labels
from fedrobust.training.objectives import AUTO, takes_preferences
from fedrobust.training.settings import DEFAULT_MAX_LENGTH, ModelSettings, TrainSettings

_EPOCHS = 3
_MIN_AUTO_EPOCHS, _MAX_AUTO_EPOCHS = 1, 9
"""Members that have from a third of the median's rows to three times them take the same steps."""
_MIN_ROUNDS, _MAX_ROUNDS = 8, 16
_MIN_STEPS, _MAX_STEPS = 3, 64
"""In one round."""
_MAX_STEPS_FOR_EPOCHS = 1000
"""In one round, where the median member needs more than ``_MAX_STEPS`` for its epochs."""
_STEPS_WITHOUT_DATA = 8
"""In one round, where nothing is known of members' rows."""
_MAX_FEW_LABELS = 20
_LAYERS_FOR_FEW_LABELS = 4
_ALL_LAYERS = 0
"""The value of ``lora.top_layers`` that adapts every layer."""
_MIN_STEPS_FOR_MOMENTUM = 20
_CPU_BUDGET = 1e14
"""Floating-point operations for a federation's training: a quarter of an hour on two cores."""

_REFERENCE_WIDTH = 576
_REFERENCE_RATE = 3e-3
_MAX_RATE = 1e-2
_PREFERENCE_RATE_FACTOR = 0.2
"""At the full rate, DPO on HH-RLHF ended with a higher validation loss than it began with."""

_BYTES_PER_TOKEN = 3.6
_TEMPLATE_TOKENS_PER_MESSAGE = 4
_TRAINING_EFFICIENCY = 0.5
"""The share of a bare matrix product's speed that training reaches."""
_BUSY_WIDTH = 2048
"""In a narrower model, matrix products do not keep a device busy."""
_CPU_TIMED_SIDE = 512
_GPU_TIMED_SIDE = 4096
"""The side of the square matrices whose product is timed."""
_TIMED_PRODUCTS = 8

MAX_CHOSEN_LENGTH = 8192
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
        """Measure the model ``name`` from its configuration, without loading its weights."""
        from fedrobust.training import loading  # transformers takes seconds to import

        skeleton = loading.load_skeleton(name, revision)
        layers = loading.decoder_layers(skeleton).layers
        return ModelSize.of_model(skeleton, layers, devices.named(device)[0])

    @staticmethod
    def of_model(model: Any, layers: torch.nn.ModuleList, device: torch.device) -> "ModelSize":
        """Measure a loaded model or a skeleton, whose decoder has these ``layers``."""
        return ModelSize(
            layers=len(layers),
            width=model.get_input_embeddings().embedding_dim,
            parameters=sum(map(_value_count, layers.parameters())),
            device=device,
        )

    def adapted_layer_share(self, top_layers: int) -> float:
        """The share of the layers that this value of ``lora.top_layers`` adapts."""
        if top_layers == _ALL_LAYERS:
            return 1.0
        return min(1.0, top_layers / self.layers)


@dataclass(frozen=True)
class Workload:
    """What a plan needs to know of members' rows."""

    members: int
    rows: float
    """The number of rows that the median member has."""
    tokens: float
    """In a row, on average. It is estimated from the text, which needs no tokenizer."""
    few_labels: bool
    """Whether all members answer from one small set, which a model's last layers can learn."""
    preferences: bool = False
    """Whether most rows are pairs or labelled."""
    mean_rows: float | None = None
    """The mean number of rows. By default it is ``rows``."""

    @staticmethod
    def of(rows_by_member: Sequence[Sequence[Sample]]) -> "Workload":
        rows = [row for member_rows in rows_by_member for row in member_rows]
        answers = [row.answer for row in rows]
        return Workload(
            members=len(rows_by_member),
            rows=median(map(len, rows_by_member)),
            tokens=fmean(map(_estimated_tokens, rows)),
            few_labels=len(set(answers)) <= _MAX_FEW_LABELS and are_labels(answers),
            preferences=2 * sum(row.is_preference for row in rows) > len(rows),
            mean_rows=len(rows) / len(rows_by_member),
        )

    def operations(self, size: ModelSize, top_layers: int, rows: float) -> float:
        """The floating-point operations for every member to train on ``rows`` rows.

        Adapted layers run forward and backward for each. Frozen layers are cached, so they run
        only once for each distinct row.
        """
        adapted_share = size.adapted_layer_share(top_layers)
        passes = 2 * adapted_share * rows + (1 - adapted_share) * min(rows, self.rows)
        return 2 * size.parameters * self.members * self.tokens * passes


def plan(
    given: Mapping[str, Any], step_rows: int, size: ModelSize, work: Workload | None
) -> dict[str, Any]:
    """Choose the layers, rounds, steps and AdamW's settings, by their dotted keys.

    Those that the user has ``given`` stand, and the others fit around them. ``step_rows`` is the
    number of rows in one step. ``work`` is None if nothing is known of members' rows.
    """
    top_layers, total_steps = _layers_and_total_steps(given, step_rows, size, work)
    rounds_needed = total_steps / given.get("train.steps", _MIN_STEPS)
    rounds = given.get("rounds", round(_clamp(rounds_needed, _MIN_ROUNDS, _MAX_ROUNDS)))
    steps = given.get("train.steps", _clamp(round(total_steps / rounds), _MIN_STEPS, _MAX_STEPS))

    epochs = given.get("train.epochs")
    if epochs is None and "train.steps" not in given and _affords_one_pass(size, top_layers, work):
        epochs = "auto"
    if work and epochs and "train.steps" not in given:
        train = TrainSettings(steps=steps, epochs=epochs)
        steps = min(member_steps(train, rounds, work.rows / step_rows), _MAX_STEPS_FOR_EPOCHS)

    if given.get("privacy.hide_updates") and not given.get("model.adapter"):
        rounds += 1  # while B is zero, hiding leaves over half of an update out

    chosen = {
        "lora.top_layers": top_layers,
        "rounds": rounds,
        "train.steps": steps,
        "train.epochs": epochs,
        "train.learning_rate": _learning_rate(given, top_layers, size, work),
    }
    if work and not work.few_labels and "train.learning_rate" not in given:
        chosen["train.beta1"] = beta1_for(steps)
    return chosen | {key: given[key] for key in chosen if key in given}


def member_steps(train: TrainSettings, rounds: int, epoch_steps: float) -> int:
    """The steps in a round, for a member that needs ``epoch_steps`` for one pass over its rows."""

    def steps_for(epochs: float) -> int:
        return max(1, math.ceil(epochs * epoch_steps / rounds))

    if train.epochs is None:
        return train.steps
    if train.epochs != "auto":
        return steps_for(train.epochs)
    max_steps = max(_MIN_STEPS, steps_for(_MAX_AUTO_EPOCHS))
    return max(steps_for(_MIN_AUTO_EPOCHS), min(train.steps, max_steps))


def _affords_one_pass(size: ModelSize, top_layers: int, work: Workload | None) -> bool:
    if work is None or size.on_gpu:
        return True
    return work.operations(size, top_layers, work.mean_rows or work.rows) <= _CPU_BUDGET


def _layers_and_total_steps(
    given: Mapping[str, Any], step_rows: int, size: ModelSize, work: Workload | None
) -> tuple[int, float]:
    """``lora.top_layers``, and the steps that a member takes in the whole run.

    A CPU that would exceed its budget first adapts half of the layers, and then takes fewer steps.
    """
    if work is None:
        return given.get("lora.top_layers", _ALL_LAYERS), _MAX_ROUNDS * _STEPS_WITHOUT_DATA
    min_total = _MIN_ROUNDS * _MIN_STEPS
    epochs = given.get("train.epochs")
    if epochs in (None, "auto"):
        epochs = _EPOCHS
    total_steps = _clamp(epochs * work.rows / step_rows, min_total, _MAX_ROUNDS * _MAX_STEPS)
    default_layers = _LAYERS_FOR_FEW_LABELS if work.few_labels else _ALL_LAYERS
    top_layers = given.get("lora.top_layers", default_layers)
    if size.on_gpu:
        return top_layers, total_steps

    def is_over_budget() -> bool:
        return work.operations(size, top_layers, total_steps * step_rows) > _CPU_BUDGET

    if "lora.top_layers" not in given and top_layers == _ALL_LAYERS and is_over_budget():
        top_layers = size.layers // 2
    while total_steps > min_total and is_over_budget():
        total_steps *= 0.95
    return top_layers, total_steps


def _learning_rate(
    given: Mapping[str, Any], top_layers: int, size: ModelSize, work: Workload | None
) -> float:
    """The rate for these layers and the run's objective, rounded to two digits."""
    adapted_share = size.adapted_layer_share(top_layers)
    if work and work.members == 1:
        # With no merge to average its noise away, the faster rate of a few layers can diverge.
        adapted_share = 1
    rate = default_learning_rate(size.width, adapted_share)

    objective = given.get("train.objective", AUTO)
    if objective == AUTO:
        trains_preferences = work is not None and work.preferences
    else:
        trains_preferences = takes_preferences(objective)
    if trains_preferences:
        rate *= _PREFERENCE_RATE_FACTOR
    return float(f"{rate:.2g}")


def max_length_for(model: ModelSettings, rows: Iterable[Sample], batch_size: int) -> int:
    """A value for ``model.max_length``: 512, doubled until it holds the longest of ``rows``.

    It stops short of that at the model's context, and where training would take too much memory.
    """
    from fedrobust.training import loading, tokenizers  # transformers takes seconds to import
    from fedrobust.training.forward import may_pack

    encoder = Encoder(tokenizers.load_tokenizer(model.name, model.revision, model.adapter))
    longest = _longest_row_tokens(rows, encoder)
    if longest <= DEFAULT_MAX_LENGTH:
        return DEFAULT_MAX_LENGTH

    skeleton = loading.load_skeleton(model.name, model.revision)
    footprint = Footprint.of(skeleton)
    if devices.named(model.device)[0].type != "cpu":
        affordable = _GPU_ACTIVATION_BYTES // footprint.token_bytes(torch.bfloat16)
    else:
        affordable = _CPU_ACTIVATION_BYTES // footprint.token_bytes(torch.float32)
        if not may_pack(skeleton, PACK_LENGTH):  # such a model takes a whole batch in one pass
            affordable //= batch_size
    length = DEFAULT_MAX_LENGTH
    while length < longest and 2 * length <= min(affordable, MAX_CHOSEN_LENGTH):
        length *= 2
    return min(length, loading.context_length(skeleton) or length)


def _longest_row_tokens(rows: Iterable[Sample], encoder: Encoder) -> int:
    """The tokens in the longest row, where each side of a preference pair is a row."""
    sides = []
    for row in rows:
        sides.append(row)
        if row.rejected:
            sides.append(row.flipped())
    measured = heapq.nlargest(_MEASURED_ROWS, sides, key=lambda row: len(row.to_json().encode()))
    return max((len(encoder.encode(row).ids) for row in measured), default=0)


def default_learning_rate(width: int, adapted: float) -> float:
    """AdamW's learning rate for a model of this ``width``, with this share of layers adapted."""
    # 3e-3 was measured at width 576, and 2e-4 is the usual rate at 4,096. This joins the two.
    rate = _REFERENCE_RATE * (_REFERENCE_WIDTH / width) ** 1.38
    rate *= max(1, (0.6 / adapted) ** 0.8)  # few layers must each move further
    return min(_MAX_RATE, rate)


def beta1_for(steps: int) -> float:
    """AdamW's momentum for rounds of so many steps.

    It starts afresh in each round, and at 0.9 it takes ten steps to forget the first batch. In a
    shorter round that batch far outweighs the last, and a long server step multiplies its noise.
    """
    return 0.0 if steps < _MIN_STEPS_FOR_MOMENTUM else 0.9


def operations_per_second(device: torch.device, width: int) -> float:
    """Estimate the speed of training a model of this ``width``, by timing a few matrix products."""
    on_gpu = device.type != "cpu"
    side = _GPU_TIMED_SIDE if on_gpu else _CPU_TIMED_SIDE
    matrix = torch.ones(side, side, dtype=devices.dtype_for(device), device=device)
    best_seconds = math.inf
    for _ in range(_TIMED_PRODUCTS):
        began = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()  # reading a value waits for a GPU
        best_seconds = min(best_seconds, time.perf_counter() - began)
    speed = _TRAINING_EFFICIENCY * 2 * side**3 / best_seconds
    busy_share = min(1, width / _BUSY_WIDTH)
    if on_gpu:
        return speed * busy_share
    if has_bf16():  # which doubles the speed of the products, but not of the rest
        return speed * (1 + busy_share)
    return speed


def describe_duration(seconds: float) -> str:
    """An estimate of time, in words that are no more exact than it is."""
    minutes = seconds / 60
    if minutes < 1.5:
        return "about a minute or less"
    if minutes < 120:
        return f"about {minutes:.0f} minutes"
    return f"about {minutes / 60:.0f} hours"


def _value_count(parameter: torch.Tensor) -> int:
    """A 4-bit weight is stored packed, and its ``quant_state`` has its true shape."""
    quantised = getattr(parameter, "quant_state", None)
    return math.prod(quantised.shape if quantised else parameter.shape)


def _estimated_tokens(row: Sample) -> float:
    """A row's tokens, going by the bytes of its messages and of any rejected answer."""
    messages = [*row.messages, *row.rejected[-1:]]
    return sum(
        len(message["content"].encode()) / _BYTES_PER_TOKEN + _TEMPLATE_TOKENS_PER_MESSAGE
        for message in messages
    )


def _clamp(value: float, low: int, high: int) -> float:
    return min(max(value, low), high)
