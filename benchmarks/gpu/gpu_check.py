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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

import fedrobust
from benchmarks.common import adapters, random_models
from benchmarks.common.measuring import RUNS, median_seconds, table
from benchmarks.gpu import gpu_paths
from benchmarks.speed import training_speed
from fedrobust import files
from fedrobust.api import capacity
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample
from fedrobust.errors import first_line
from fedrobust.federation.defence import Defence
from fedrobust.simulation.scenario.demo_task import demo_task
from fedrobust.training import devices
from fedrobust.training.settings import LoraSettings, ModelSettings


@dataclass(frozen=True)
class Sizes:
    """What the benchmarks run on."""

    large: random_models.Shape
    """The model of the one member that trains alone."""
    lengths: tuple[int, int]
    """That member's shortest and longest row, in tokens."""
    small: random_models.Shape
    """The model of the many members."""
    members: int
    rounds: int
    steps: int
    modules: list[tuple[int, int]]
    """The shapes of the modules whose adapters are merged."""


FULL = Sizes(
    large=random_models.LLAMA_7B,
    lengths=(40, 1024),
    small=random_models.SMOLLM2_135M,
    members=10,
    rounds=16,
    steps=8,
    modules=adapters.LLAMA_7B,
)
TINY = Sizes(
    large=random_models.TINY,
    lengths=(8, 40),
    small=random_models.TINY,
    members=4,
    rounds=1,
    steps=2,
    modules=[(64, 64)] * 4,
)


def check_paths(folder: Path, device: torch.device) -> Iterator[list[object]]:
    """Run each of ``gpu_paths.CHECKS``, and yield its row of the table."""
    bench = gpu_paths.Bench(folder, device)
    for name, check in gpu_paths.CHECKS.items():
        try:
            error = check.error(bench)
            yield [name, error, check.allowed, "passed" if error <= check.allowed else "FAILED"]
        except gpu_paths.UnavailableError as why:
            yield [name, None, None, f"not run: {why}"]
        except Exception as error:  # noqa: BLE001 (the other paths are still worth running)
            yield [name, None, None, _report_failure(error)]


def time_one_member(sizes: Sizes, folder: Path, device: torch.device) -> str:
    name = random_models.saved(
        sizes.large, folder / "large", str(device), devices.dtype_for(device)
    )
    model = ModelSettings(name=name, device=str(device), max_length=max(16, sizes.lengths[1]))
    lora = LoraSettings(rank=16, top_layers=0, modules=["all-linear"])
    fastest_way = capacity.needs(model, lora.rank)["ways"][0]
    foreseen = fastest_way["tokens_per_second"]
    rows = random_models.batches(sizes.steps + 4, 8, sizes.lengths)
    speeds = training_speed.compare_trainers(model, lora, [rows])
    return (
        f"It is {_describe_shape(sizes.large)}, with rank 16 on all linear modules, and batches "
        f"of 8 rows of {sizes.lengths[0]} to {sizes.lengths[1]:,} tokens. `doctor` foresaw "
        f"{foreseen:,.0f} tokens a second.\n\n{training_speed.speed_table(speeds)}"
    )


def _lengthen(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Repeat each prompt three times, to make rows about as long as the consortium's."""
    return [{"messages": row.rewritten(prompt=f"{row.prompt} " * 3).messages} for row in samples]


def time_many_members(sizes: Sizes, folder: Path, device: torch.device) -> str:
    name = random_models.saved(sizes.small, folder / "small", str(device))
    model = ModelSettings(name=name, device=str(device))
    count = sizes.members
    members = [
        random_models.batches(sizes.steps, 8, (40, 100), seed, opening=21) for seed in range(count)
    ]
    speeds = training_speed.compare_trainers(model, LoraSettings(top_layers=0), members, trl=False)

    keys = {
        "model.name": name,
        "model.device": str(device),
        "lora.top_layers": 0,
        "rounds": sizes.rounds,
        "train.steps": sizes.steps,
        "train.learning_rate": 1e-3,
        "members.count": count,
        "members.partition": "iid",
        "evaluation.every": 0,
    }
    train_rows, test_rows = demo_task()
    train = _lengthen(train_rows)
    test = _lengthen(test_rows[:50])
    with fedrobust.Simulation(keys, folder / "federation", train=train, test=test) as run:
        began = time.perf_counter()
        while run.rounds_left:
            run.step()
        took = time.perf_counter() - began
    return (
        f"{count} members of {_describe_shape(sizes.small)}, with rows as long as the "
        "consortium's. Plain PEFT trains them one by one.\n\n"
        f"{training_speed.speed_table(speeds)}\n\n"
        f"A federation of {sizes.rounds} rounds of {sizes.steps} steps took {took:.1f} s, with "
        "loading the model, the default defence and the ledger."
    )


def time_merging(sizes: Sizes, _folder: Path, device: torch.device) -> str:
    base, models = adapters.make_adapters(10, sizes.modules, rank=16)
    rule = Defence().for_roster(fedrobust.rule("auto"), len(models)).rule
    places = dict.fromkeys([devices.merge_device(str(device)) or "cpu", "cpu"])
    rows = []
    for place in places:
        moved_base = adapters.move_adapter(base, place)
        moved_models = [adapters.move_adapter(model, place) for model in models]
        merge = partial(fedrobust.aggregate, moved_models, rule, base=moved_base)
        rows.append([devices.description(torch.device(place)), median_seconds(merge, budget=10)])
    about = f"Ten adapters of rank 16 on {len(sizes.modules)} modules, with the default defence."
    return f"{about}\n\n{table(['On', 'Seconds'], rows)}"


BENCHMARKS: dict[str, Callable[[Sizes, Path, torch.device], str]] = {
    "Many members": time_many_members,
    "Merging": time_merging,
    "One member": time_one_member,
}


def run(device: torch.device, out: Path, *, paths: bool = True) -> bool:
    """Run everything and write the page to ``out``. Returns whether everything passed."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    sizes = FULL if device.type == "cuda" else TINY
    origin = f"Written by `make gpu-check` on: {devices.description(device)}, with {versions}."
    if sizes is TINY:
        origin += " The shapes are tiny, so the times mean nothing."
    parts = ["# The GPU check", origin]

    def write_section(title: str, text: str) -> None:
        parts.extend([f"## {title}", text])
        files.write_bytes(out, "\n\n".join(parts).encode() + b"\n")
        print(f"\n## {title}\n\n{text}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        if paths:
            header = ["Path", "Error beside float32 on a CPU", "Allowed", ""]
            write_section("Paths", table(header, check_paths(Path(scratch), device)))
        for title, benchmark in BENCHMARKS.items():
            try:
                write_section(title, benchmark(sizes, Path(scratch), device))
            except Exception as error:  # noqa: BLE001 (likewise)
                write_section(title, _report_failure(error))
    return not any("FAILED" in part for part in parts)


def _report_failure(error: Exception) -> str:
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}: {first_line(error)}"


def _describe_shape(shape: random_models.Shape) -> str:
    return f"a Llama with {shape['num_hidden_layers']} layers of width {shape['hidden_size']:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda:1, mps or cpu")
    parser.add_argument("--out", type=Path, help="the page to write")
    arguments = parser.parse_args()
    device = devices.named(arguments.device)[0]
    default_folder = Path(__file__).parent if device.type == "cuda" else RUNS
    out = arguments.out or default_folder / "gpu-check.md"
    transformers.logging.disable_progress_bar()
    passed = run(device, out)
    print(f"\nWrote {os.path.relpath(out)}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    tune_process()
    main()
