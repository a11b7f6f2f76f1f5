"""Time a member's trainer beside plain PEFT and TRL, on the same rows and modules.

As a command, it does so on the consortium's rows, on a CPU. `gpu_check` uses it for a GPU.
"""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import NamedTuple

import peft
import torch

from benchmarks.common.measuring import SHARED_DATA, median_seconds, publish, table
from benchmarks.speed import plain_training as plain
from fedrobust import read_samples
from fedrobust.cli.process import tune_process
from fedrobust.training import devices
from fedrobust.training.batches import Batch, joined
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from fedrobust.training.stacked import Job

CONSORTIUM = SHARED_DATA / "consortium"
WARM_UP = 2
SETTINGS = TrainSettings(learning_rate=plain.LEARNING_RATE)

METHOD = """\
SmolLM2-135M-Instruct, with LoRA of rank 8 on `q`, `v`, `o` and `down` of all 30 layers. Each of the
consortium's ten organisations takes two steps of 8 rows, which is {tokens:,} tokens with the chat
template. All run in one process with the same threads, after a warm-up. fedrobust multiplies the
frozen weights in bf16 where the processor can, so the peers are timed with bf16 autocast. TRL
packs rows, with as many tokens in a step."""

Members = Sequence[Sequence[Batch]]
"""Each member's batches."""


class Speed(NamedTuple):
    tokens_per_second: float
    peak_gb: float | None


def measure_speed(work: Callable[[], float], device: torch.device) -> Speed:
    """``work`` loads a model and returns its speed. Only a GPU's memory is known."""
    gc.collect()
    if device.type != "cuda":
        return Speed(work(), None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return Speed(work(), torch.cuda.max_memory_allocated(device) / 1e9)


def time_training(
    train: Callable[[Members], object], members: Members, device: torch.device
) -> float:
    """Return tokens a second. On a GPU the warm-up is the whole job, which compiles each shape."""
    cuda = device.type == "cuda"
    train(members if cuda else [members[0][:WARM_UP]])
    if cuda:
        torch.cuda.synchronize(device)
    began = time.perf_counter()
    train(members)
    if cuda:
        torch.cuda.synchronize(device)
    return count_tokens(members) / (time.perf_counter() - began)


def all_batches(members: Members) -> list[Batch]:
    return list(chain.from_iterable(members))


def count_tokens(members: Members) -> int:
    return sum(len(row.ids) for row in chain.from_iterable(all_batches(members)))


def time_fedrobust(
    model: ModelSettings, lora: LoraSettings, members: Members, *, stacked: bool
) -> float:
    """Return tokens a second. With ``stacked``, all members train in one batch."""
    learner = Learner(model, lora)
    start = learner.initial(0)
    train_jobs = learner.stacked.train if stacked else learner.train_all

    def train(members: Members) -> None:
        if not train_jobs([Job(start, batches) for batches in members], SETTINGS):
            raise RuntimeError("These members cannot be trained in one batch.")

    return time_training(train, members, learner.model.device)


def time_peft(
    name: str, lora: LoraSettings, members: Members, device: torch.device, half: torch.dtype
) -> float:
    """Return plain PEFT's tokens a second, under autocast to ``half``."""
    base = plain.load_base_model(name, device, devices.dtype_for(device))
    model = peft.get_peft_model(base, plain.lora_config(lora))

    def train(members: Members) -> None:
        for batches in members:
            plain.train_plainly(model, batches, half)

    return time_training(train, members, device)


def compare_trainers(
    model: ModelSettings, lora: LoraSettings, members: Members, *, trl: bool = True
) -> dict[str, Speed]:
    """Each trainer's speed, fedrobust's first. Members train one after another under the peers."""
    (device,) = devices.named(model.device)
    dtype = torch.bfloat16 if device.type == "cpu" else devices.dtype_for(device)
    dtype_name = devices.dtype_name(dtype)
    trainers = {"fedrobust": partial(time_fedrobust, model, lora, members, stacked=False)}
    trainers[f"Plain PEFT, {dtype_name}"] = partial(
        time_peft, model.name, lora, members, device, dtype
    )
    if trl and find_spec("trl"):
        trainers[f"TRL, {dtype_name}"] = partial(
            plain.time_trl, model.name, lora, all_batches(members), device, dtype, WARM_UP
        )
    return {name: measure_speed(trainer, device) for name, trainer in trainers.items()}


def speed_table(speeds: dict[str, Speed]) -> str:
    """Tabulate each speed beside fedrobust's, and each peak of memory where it is known."""
    ours = speeds["fedrobust"]
    header = ["", "Tokens a second", "fedrobust's speed ÷ this"]
    if ours.peak_gb:
        header += ["Peak GB", "Its memory ÷ this"]
    rows = []
    for name, speed in speeds.items():
        row = [name, speed.tokens_per_second, ours.tokens_per_second / speed.tokens_per_second]
        if ours.peak_gb and speed.peak_gb:
            row += [speed.peak_gb, ours.peak_gb / speed.peak_gb]
        rows.append(row)
    return table(header, rows)


def describe_share_of_peak(learner: Learner, members: Members, tokens_per_second: float) -> str:
    """Compare training's frozen products, forward and backward, with one large bf16 product."""
    footprint = learner.budget.footprint
    head_parameters = footprint.active_parameters - footprint.linear_parameters
    operations = 0
    for batch in all_batches(members):
        for group in learner.forward.groups(batch):
            pack = joined(group)
            operations += 4 * footprint.linear_parameters * pack.inputs["input_ids"].numel()
            operations += 4 * head_parameters * len(pack.targets)
    reached = operations * tokens_per_second / count_tokens(members) / 1e9
    matrix = torch.randn(2048, 2048).bfloat16()
    peak = 2 * len(matrix) ** 3 / median_seconds(lambda: matrix @ matrix) / 1e9
    return (
        f"fedrobust's products with frozen weights come to {reached:.0f} GFLOP/s over the whole "
        f"time. That is {reached / peak:.0%} of the {peak:.0f} that one large bf16 product reaches."
    )


def main() -> None:
    model = ModelSettings(device="cpu")
    lora = LoraSettings(top_layers=0)
    learner = Learner(model, lora)
    members = []
    for path in sorted(CONSORTIUM.glob("*/train.jsonl")):
        members.append(learner.batches(list(read_samples(path)), 8, seed=0).take(0, 2))
    speeds = compare_trainers(model, lora, members)
    stacked_speed = time_fedrobust(model, lora, members, stacked=True)
    speeds["fedrobust, all ten in one batch"] = Speed(stacked_speed, peak_gb=None)
    method = METHOD.format(tokens=count_tokens(members))
    share = describe_share_of_peak(learner, members, speeds["fedrobust"].tokens_per_second)
    publish("training-speed", "The speed of training on a CPU", method, speed_table(speeds), share)


if __name__ == "__main__":
    tune_process()
    main()
