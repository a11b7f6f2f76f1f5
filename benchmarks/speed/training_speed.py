"""Time a member's trainer beside plain PEFT and TRL, on the same rows and modules.

As a command, it does so on the consortium's rows, on a CPU. `gpu_check` uses it for a GPU.
"""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import peft
import torch

from benchmarks.common.measuring import SHARED_DATA, publish, table
from benchmarks.speed import plain_training as plain
from fedrobust import read_samples
from fedrobust.cli.process import tune_process
from fedrobust.training import devices
from fedrobust.training.batches import Batch
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from fedrobust.training.stacked import Job

CONSORTIUM = SHARED_DATA / "consortium"
WARM_UP = 2
SETTINGS = TrainSettings(learning_rate=plain.RATE)

METHOD = """\
SmolLM2-135M-Instruct, with LoRA of rank 8 on `q`, `v`, `o` and `down` of all 30 layers. Each of the
consortium's ten organisations takes two steps of 8 rows, which is {tokens:,} tokens with the chat
template. All run in one process with the same threads, after a warm-up. fedrobust multiplies the
frozen weights in bf16 where the processor can, so the peers are timed with bf16 autocast too. TRL
packs rows, with as many tokens in a step."""

Members = Sequence[Sequence[Batch]]


class Speed(NamedTuple):
    tokens: float
    """In a second."""
    peak_gb: float | None


def measured(work: Callable[[], float], device: torch.device) -> Speed:
    """``work`` loads a model and returns its speed. Only a GPU's memory is known."""
    gc.collect()
    if device.type != "cuda":
        return Speed(work(), None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return Speed(work(), torch.cuda.max_memory_allocated(device) / 1e9)


def timed(train: Callable[[Members], object], members: Members, device: torch.device) -> float:
    """Tokens a second. On a GPU the warm-up is the whole job, which compiles each shape."""
    cuda = device.type == "cuda"
    train(members if cuda else [members[0][:WARM_UP]])
    torch.cuda.synchronize(device) if cuda else None
    began = time.perf_counter()
    train(members)
    torch.cuda.synchronize(device) if cuda else None
    return tokens_in(members) / (time.perf_counter() - began)


def tokens_in(members: Members) -> int:
    return sum(len(row.ids) for own in members for batch in own for row in batch)


def ours(model: ModelSettings, lora: LoraSettings, members: Members, *, stacked: bool) -> float:
    learner = Learner(model, lora)
    start, train = learner.initial(0), learner.stacked.train if stacked else learner.train_all

    def run(own: Members) -> None:
        if not train([Job(start, batches) for batches in own], SETTINGS):
            raise RuntimeError("These members cannot be trained in one batch.")

    return timed(run, members, learner.model.device)


def peft_speed(
    name: str, lora: LoraSettings, members: Members, device: torch.device, half: torch.dtype | None
) -> float:
    base = plain.base_model(name, device, devices.dtype_for(device))
    model = peft.get_peft_model(base, plain.lora_config(lora))
    return timed(lambda own: [plain.plain_steps(model, b, half) for b in own], members, device)


def compared(
    model: ModelSettings, lora: LoraSettings, members: Members, *, trl: bool = True
) -> dict[str, Speed]:
    """Each trainer's speed, fedrobust's first. Members train one after another under the peers."""
    (device,) = devices.named(model.device)
    half = None if device.type == "cpu" else devices.dtype_for(device)
    work = {"fedrobust": partial(ours, model, lora, members, stacked=False)}
    for dtype in [half] if half else [None, torch.bfloat16]:
        label = f", {devices.dtype_name(dtype or torch.float32)}"
        work[f"Plain PEFT{label}"] = partial(peft_speed, model.name, lora, members, device, dtype)
        if trl and find_spec("trl"):
            batches = [batch for own in members for batch in own]
            arguments = model.name, lora, batches, device, dtype, WARM_UP
            work[f"TRL{label}"] = partial(plain.trl_speed, *arguments)
    return {name: measured(own, device) for name, own in work.items()}


def speed_table(speeds: dict[str, Speed]) -> str:
    first, rows = speeds["fedrobust"], []
    for name, own in speeds.items():
        memory = [own.peak_gb, first.peak_gb / own.peak_gb] if first.peak_gb and own.peak_gb else []
        rows.append([name, own.tokens, first.tokens / own.tokens, *memory])
    header = ["", "Tokens a second", "fedrobust's speed ÷ this", "Peak GB", "Its memory ÷ this"]
    return table(header[: len(rows[0])], rows)


def main() -> None:
    model, lora = ModelSettings(device="cpu"), LoraSettings(top_layers=0)
    learner, files = Learner(model, lora), sorted(CONSORTIUM.glob("*/train.jsonl"))
    members = [learner.batches(list(read_samples(file)), 8, seed=0).take(0, 2) for file in files]
    speeds = compared(model, lora, members)
    together = Speed(ours(model, lora, members, stacked=True), None)
    speeds["fedrobust, all ten in one batch"] = together
    method = METHOD.format(tokens=tokens_in(members))
    publish("training-speed", "The speed of training on a CPU", method, speed_table(speeds))


if __name__ == "__main__":
    tune_process()
    main()
