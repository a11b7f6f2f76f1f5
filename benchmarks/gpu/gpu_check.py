"""`make gpu-check`: every path that depends on the device, and then the speed benchmarks.

It uses random weights and no network. With no GPU it runs the same code on tiny shapes, whose
times mean nothing. The page is written after each part, so a run that is cut short leaves one.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

import fedrobust
from benchmarks.common import adapters, random_models
from benchmarks.common.measuring import RUNS, seconds, table
from benchmarks.gpu import gpu_paths
from benchmarks.speed import training_speed
from fedrobust import files
from fedrobust.api import capacity
from fedrobust.cli.process import tune_process
from fedrobust.errors import first_line
from fedrobust.federation.defence import Defence
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training import devices
from fedrobust.training.settings import LoraSettings, ModelSettings


@dataclass(frozen=True)
class Sizes:
    """What the benchmarks run on."""

    large: random_models.Shape
    lengths: tuple[int, int]
    small: random_models.Shape
    members: int
    rounds: int
    steps: int
    modules: list[tuple[int, int]]


FULL = Sizes(
    random_models.LLAMA_7B, (40, 1024), random_models.SMOLLM2_135M, 10, 16, 8, adapters.LLAMA_7B
)
TINY = Sizes(random_models.TINY, (8, 40), random_models.TINY, 4, 1, 2, [(64, 64)] * 4)


def checks(folder: Path, device: torch.device) -> Iterator[list[object]]:
    bench = gpu_paths.Bench(folder, device)
    for name, check in gpu_paths.CHECKS.items():
        try:
            error = check.error(bench)
            yield [name, error, check.allowed, "passed" if error <= check.allowed else "FAILED"]
        except gpu_paths.UnavailableError as why:
            yield [name, None, None, f"not run: {why}"]
        except Exception as error:  # noqa: BLE001 (the other paths are still worth running)
            yield [name, None, None, _failed(error)]


def one_member(sizes: Sizes, folder: Path, device: torch.device) -> str:
    name = random_models.saved(
        sizes.large, folder / "large", str(device), devices.dtype_for(device)
    )
    model = ModelSettings(name=name, device=str(device), max_length=max(16, sizes.lengths[1]))
    lora = LoraSettings(rank=16, top_layers=0, modules=["all-linear"])
    foreseen = capacity.needs(model, lora.rank)["ways"][0]["tokens_per_second"]
    rows = random_models.batches(sizes.steps + 4, 8, sizes.lengths)
    speeds = training_speed.compared(model, lora, [rows])
    return (
        f"It is {_named(sizes.large)}, with rank 16 on all linear modules, and batches of 8 "
        f"rows of {sizes.lengths[0]} to {sizes.lengths[1]:,} tokens. `doctor` foresaw "
        f"{foreseen:,.0f} tokens a second.\n\n{training_speed.speed_table(speeds)}"
    )


def many_members(sizes: Sizes, folder: Path, device: torch.device) -> str:
    name = random_models.saved(sizes.small, folder / "small", str(device))
    model, count = ModelSettings(name=name, device=str(device)), sizes.members
    rows = [random_models.batches(sizes.steps, 8, (40, 100), n, opening=21) for n in range(count)]
    speeds = training_speed.compared(model, LoraSettings(top_layers=0), rows, trl=False)
    keys = {"model.name": name, "model.device": str(device), "lora.top_layers": 0}
    keys |= {"rounds": sizes.rounds, "train.steps": sizes.steps, "train.learning_rate": 1e-3}
    keys |= {"members.count": count, "members.partition": "iid", "evaluation.every": 0}
    train, test = (
        [row.rewritten(prompt=f"{row.prompt} " * 3).messages for row in own] for own in demo_task()
    )
    data = {"train": [{"messages": m} for m in train], "test": [{"messages": m} for m in test[:50]]}
    with fedrobust.Simulation(keys, folder / "federation", **data) as run:
        began = time.perf_counter()
        while run.rounds_left:
            run.step()
        took = time.perf_counter() - began
    return (
        f"{count} members of {_named(sizes.small)}, with rows as long as the consortium's. Plain "
        f"PEFT trains them one by one.\n\n{training_speed.speed_table(speeds)}\n\nA federation of "
        f"{sizes.rounds} rounds of {sizes.steps} steps took {took:.1f} s, with loading the model, "
        "the default defence and the ledger."
    )


def merging(sizes: Sizes, _: Path, device: torch.device) -> str:
    base, models = adapters.federation(10, sizes.modules, rank=16)
    rule, rows = Defence().for_roster(fedrobust.rule("auto"), len(models)).rule, []
    for place in dict.fromkeys([devices.merge_device(str(device)) or "cpu", "cpu"]):
        first, *others = ({k: own.to(place) for k, own in each.items()} for each in (base, *models))
        merge = partial(fedrobust.aggregate, others, rule, base=first)
        rows.append([devices.description(torch.device(place)), seconds(merge, budget=10)])
    about = f"Ten adapters of rank 16 on {len(sizes.modules)} modules, with the default defence."
    return f"{about}\n\n{table(['On', 'Seconds'], rows)}"


BENCHMARKS: dict[str, Callable[[Sizes, Path, torch.device], str]] = {
    "Many members": many_members,
    "Merging": merging,
    "One member": one_member,
}


def run(device: torch.device, out: Path, *, paths: bool = True) -> bool:
    """Returns whether everything passed."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    sizes = FULL if device.type == "cuda" else TINY
    parts = [
        "# The GPU check",
        f"Written by `make gpu-check` on: {devices.description(device)}, with {versions}."
        + " The shapes are tiny, so the times mean nothing." * (sizes is TINY),
    ]

    def write(title: str, text: str) -> None:
        parts.extend([f"## {title}", text])
        files.write_bytes(out, "\n\n".join(parts).encode() + b"\n")
        print(f"\n## {title}\n\n{text}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        if paths:
            header = ["Path", "Error beside float32 on a CPU", "Allowed", ""]
            write("Paths", table(header, checks(Path(scratch), device)))
        for title, benchmark in BENCHMARKS.items():
            try:
                write(title, benchmark(sizes, Path(scratch), device))
            except Exception as error:  # noqa: BLE001 (likewise)
                write(title, _failed(error))
    return not any("FAILED" in part for part in parts)


def _failed(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}: {first_line(error)}"


def _named(shape: random_models.Shape) -> str:
    return f"a Llama with {shape['num_hidden_layers']} layers of width {shape['hidden_size']:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda:1, mps or cpu")
    parser.add_argument("--out", type=Path, help="the page to write")
    asked = parser.parse_args()
    device = devices.named(asked.device)[0]
    usual = Path(__file__).parent if device.type == "cuda" else RUNS
    transformers.logging.disable_progress_bar()
    passed = run(device, out := asked.out or usual / "gpu-check.md")
    print(f"\nWrote {os.path.relpath(out)}")
    sys.exit(not passed)


if __name__ == "__main__":
    tune_process()
    main()
