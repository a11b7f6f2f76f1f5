"""What every benchmark shares: a stopwatch, a child process's peak memory, and the results page."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCENARIOS = ROOT / "simulations"
RUNS = ROOT / "runs"
SHARED_DATA = ROOT.parent / "shared" / "data"

FIXED = {
    "rounds": 8,
    "lora.top_layers": 4,
    "train.steps": 3,
    "train.learning_rate": 1e-2,
    "defence.rule": "caf",
    "schedule.server_step": 1.0,
}
"""For benchmarks that must not move with the choices that a run makes for itself."""


def seconds(work: Callable[[], object], budget: float = 1.5) -> float:
    """The median of up to 15 calls after a warm-up. A call over ``budget`` is timed only once."""
    times = [_timed(work)]
    if times[0] > budget:
        return times[0]
    while len(times) < 16 and (len(times) < 4 or sum(times) < budget):
        times.append(_timed(work))
    return statistics.median(times[1:])


@dataclass(frozen=True)
class Child:
    seconds: float
    peak_mb: float
    output: str


def child(*arguments: object) -> Child:
    """Run Python with ``arguments``. Call it from a small process, whose peak Linux counts too."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Child(time.perf_counter() - began, usage.ru_maxrss / 1024, output)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def machine() -> str:
    import torch  # which a benchmark of memory must not load before its children have run

    card = f"one {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "no GPU"
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of an {_processor()}, {card}, torch {version('torch')}"


def publish(name: str, title: str, *parts: str, on: str | None = None) -> None:
    """Write ``NAME.md`` beside the running script, headed by its command and its machine."""
    script = Path(sys.argv[0])
    command = " ".join([f"-m benchmarks {script.parent.name}/{script.stem}", *sys.argv[1:]])
    written = f"Written by `python {command}` on {on or machine()}."
    page = "\n\n".join([f"# {title}", written, *parts])
    (script.parent / f"{name}.md").write_text(page + "\n")
    print(page)


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
