"""Run each path that depends on the device, and compare it with plain float32 on a CPU.

Each function that takes a ``Bench`` returns one path's relative error.

The tests run these too, with the CPU in the device's place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fedrobust
from benchmarks.common import random_models
from benchmarks.common.adapters import make_adapters, move_adapter
from benchmarks.speed import plain_training as plain
from fedrobust.aggregation.origin import Origin
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.screening.cache import Cache
from fedrobust.screening.probe import Probe
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.generation import generate_answer_texts
from fedrobust.training.learner import Learner
from fedrobust.training.privacy.gradients import RecordGradients
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from fedrobust.training.stacked import Job

LORA = LoraSettings(top_layers=0, modules=["all-linear"])
EXACT = 1e-3
"""The relative error that rounding explains in float32."""
HALF = 0.03
"""The same, in 16 bits."""
NF4 = 0.3
"""The same, with 4-bit weights."""


class UnavailableError(Exception):
    """This machine lacks what a check needs."""


class Check(NamedTuple):
    """A function that measures one path's relative error, and the error that is allowed."""

    error: Callable[["Bench"], float]
    allowed: float


@dataclass(frozen=True)
class Bench:
    """A tiny random model, a batch, and what plain PEFT makes of them on a CPU."""

    folder: Path
    device: torch.device

    @cached_property
    def name(self) -> str:
        return random_models.saved(random_models.TINY, self.folder / "model")

    @cached_property
    def batch(self) -> Any:
        """It has padding to save, a common opening, and more answer tokens than a chunk."""
        return random_models.batches(1, 7, (20, 360), seed=3, opening=10)[0]

    @cached_property
    def _plain(self) -> tuple[dict[str, Tensor], Tensor]:
        """A random adapter, and its gradient on the batch under plain PEFT."""
        cpu = torch.device("cpu")
        base = plain.load_base_model(self.name, cpu, torch.float32)
        model = peft.get_peft_model(base, plain.lora_config(LORA))
        factors = {
            name.replace(".default", ""): parameter
            for name, parameter in model.named_parameters()
            if "lora_" in name
        }
        factors = dict(sorted(factors.items()))
        rng = torch.Generator().manual_seed(0)
        for factor in factors.values():
            factor.detach().normal_(0, 0.03, generator=rng)
        model(**plain.pad_and_label(self.batch, cpu)).loss.backward()
        adapter = {key: factor.detach() for key, factor in factors.items()}
        return adapter, _gradient(factors.values())

    @property
    def adapter(self) -> dict[str, Tensor]:
        return self._plain[0]

    @property
    def gradient(self) -> Tensor:
        return self._plain[1]

    def learner(self, **keys: Any) -> Learner:
        keys = {"name": self.name, "device": str(self.device), "dtype": "float32"} | keys
        learner = Learner(ModelSettings(**keys), LORA)
        # Lay rows out as for a large model on a GPU.
        learner.forward.packs = False
        learner.forward.idle_tokens = 0
        return learner

    def gradient_error(self, step: Callable[[Job], object], copies: int = 1) -> float:
        """The relative error of the last gradient that ``step`` gives its optimiser."""
        with _gradients_seen() as seen:
            step(Job(self.adapter, [self.batch]))
        return _distance(seen[-1], self.gradient.repeat(copies))


def training(bench: Bench, checkpointing: bool = False, **keys: Any) -> float:
    if keys.get("four_bit") and not find_spec("bitsandbytes"):
        raise UnavailableError("bitsandbytes is not installed")
    learner = bench.learner(**keys)
    settings = TrainSettings(checkpointing=checkpointing)
    error = bench.gradient_error(lambda job: learner.train(*job, settings))
    if not learner.forward.joins or bool(learner.forward.compiled) != keys.get("compile", False):
        raise RuntimeError("it fell back to a slower path")
    return error


def several_devices(bench: Bench, parallel: str) -> float:
    if bench.device.type != "cpu" and torch.cuda.device_count() < 2:
        raise UnavailableError("it needs two cards")
    names = "cpu,cpu" if bench.device.type == "cpu" else "cuda:0,cuda:1"
    return training(bench, device=names, parallel=parallel)


def row_gradients(bench: Bench) -> float:
    """DP-SGD's gradients of single rows, whose weighted sum is the batch's."""
    learner = bench.learner()
    rows = sorted(bench.batch, key=lambda row: len(row.ids))
    learner.load_adapter(bench.adapter)
    keys = list(learner.factors)
    record_gradients = RecordGradients(learner, keys, "sft", through_prefix=True)
    blocks = []
    for gradients in record_gradients([(row,) for row in rows]):
        blocks.append(torch.cat([gradients[key].flatten(1).cpu() for key in keys], dim=1))
    gradient_of_row = torch.cat(blocks)
    counts = torch.tensor([float(len(row.trained)) for row in rows])
    return _distance(counts @ gradient_of_row / counts.sum(), bench.gradient)


def stacked(bench: Bench, dtype: str) -> float:
    """On CUDA, the first turn records a graph and the second replays it."""
    trainer = bench.learner(dtype=dtype).stacked

    def train_twice(job: Job) -> None:
        for _ in range(2):
            trainer.train([job] * 3, TrainSettings())

    return bench.gradient_error(train_twice, copies=3)


def evaluation(bench: Bench) -> float:
    """The error of the loss, plus the share of generated answers that differ."""
    rows = demo_task()[1][:12]

    def evaluate(learner: Learner) -> tuple[float, list[str]]:
        loss = Evaluator(learner, rows).score(bench.adapter).loss
        return loss or 0, generate_answer_texts(learner, bench.adapter, rows, 6)

    loss, answers = evaluate(bench.learner())
    cpu_loss, cpu_answers = evaluate(bench.learner(device="cpu"))
    differing = sum(first != second for first, second in zip(answers, cpu_answers, strict=True))
    return abs(loss / cpu_loss - 1) + differing / len(rows)


def screening(bench: Bench) -> float:
    spectra = []
    for index, device in enumerate((str(bench.device), "cpu")):
        cache = Cache(bench.folder / str(index))
        probe = Probe.load(ModelSettings(name=bench.name, device=device), cache)
        spectra.append(torch.from_numpy(probe.spectra(demo_task()[1][:12])))
    return _distance(*spectra)


def merging(bench: Bench, rule: str, *, moved: bool) -> float:
    """The updates are ``moved`` to the device, or else the pipeline takes their factors there."""
    if bench.device.type == "mps":
        raise UnavailableError("merges run on the CPU")
    base, models = make_adapters(7, [(48, 32)] * 3 + [(32, 80)] * 2, rank=4)
    place = bench.device if moved else "cpu"
    pipeline = RoundPipeline.around(
        fedrobust.rule(rule, f=2), move_adapter(base, place), 1.0, device=bench.device
    )
    for member, model in enumerate(models):
        pipeline.admit(member, move_adapter(model, place))
    merged = move_adapter(pipeline.merge(seed=0).merged, "cpu")

    # The reference is the same merge in float64. The error is a share of that merge's step.
    base_64 = move_adapter(base, torch.float64)
    models_64 = [move_adapter(model, torch.float64) for model in models]
    expected = fedrobust.aggregate(models_64, fedrobust.rule(rule, f=2), base=base_64).merged
    origin = Origin(expected, 1.0, flat=False)
    error = origin.step_to(move_adapter(merged, torch.float64)).norm()
    return error / origin.step_to(base_64).norm()


def simulation(bench: Bench) -> float:
    """How far the final loss of a run under attack is from the same run's on a CPU."""
    keys = {
        "model.name": bench.name,
        "model.dtype": "float32",
        "members.count": 4,
        "rounds": 2,
        "train.steps": 2,
        "train.learning_rate": 1e-3,
        "lora.top_layers": 0,
        "attack.name": "backdoor",
        "data.train_rows": 64,
        "data.test_rows": 8,
    }

    def final_loss(device: str, folder: str) -> float:
        run = fedrobust.simulate(keys | {"model.device": device}, bench.folder / folder)
        return run.summary["final"]["loss"]

    return abs(final_loss(str(bench.device), "run") / final_loss("cpu", "reference") - 1)


CHECKS = {
    "Rows end to end, and logits in chunks": Check(training, EXACT),
    "bfloat16": Check(partial(training, dtype="bfloat16"), HALF),
    "float16 with loss scaling": Check(partial(training, dtype="float16"), HALF),
    "Checkpointing": Check(partial(training, checkpointing=True), EXACT),
    "torch.compile": Check(partial(training, compile=True), EXACT),
    "4-bit weights": Check(partial(training, four_bit=True, dtype="auto"), NF4),
    "Two devices, data-parallel": Check(partial(several_devices, parallel="data"), EXACT),
    "Two devices, by layer": Check(partial(several_devices, parallel="layers"), EXACT),
    "Many members in one batch": Check(partial(stacked, dtype="float32"), EXACT),
    "Many members, in float16": Check(partial(stacked, dtype="float16"), HALF),
    "Each row's own gradient": Check(row_gradients, EXACT),
    "Evaluation and generation": Check(evaluation, EXACT),
    "Screening's spectra": Check(screening, HALF),
    "Merging on the device": Check(partial(merging, rule="caf", moved=False), EXACT),
    "Merging the device's tensors": Check(partial(merging, rule="auto", moved=True), EXACT),
    "Merging by coordinate": Check(partial(merging, rule="median", moved=True), EXACT),
    "A run under attack": Check(simulation, 10 * EXACT),
}


@contextmanager
def _gradients_seen() -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []

    def record(optimiser: torch.optim.Optimizer, *_: object) -> None:
        seen.append(_gradient(optimiser.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(record):
        yield seen


def _gradient(factors: Any) -> Tensor:
    return torch.cat([factor.grad.flatten().cpu() for factor in factors])


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
