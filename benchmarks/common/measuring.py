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
"""Settings for benchmarks that must not change with the plan that a run would choose for itself."""


def median_seconds(work: Callable[[], object], budget: float = 1.5) -> float:
    """Time 3 to 15 calls after a warm-up. A call over ``budget`` seconds is timed only once."""
    warm_up = _time_call(work)
    if warm_up > budget:
        return warm_up
    times = [_time_call(work) for _ in range(3)]
    while len(times) < 15 and warm_up + sum(times) < budget:
        times.append(_time_call(work))
    return statistics.median(times)


@dataclass(frozen=True)
class FinishedProcess:
    """A child process's time, peak resident memory and standard output."""

    seconds: float
    cpu_seconds: float
    """The processor's time, summed over threads. Other work on the machine hardly changes it."""
    peak_mb: float
    output: str


def run_python(*arguments: object, allowed: int = 0) -> FinishedProcess:
    """Run Python with ``arguments``, and measure it. Any exit status but 0 or ``allowed`` raises.

    Call this from a small process, because Linux counts the parent's memory in the child's peak.
    """
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, allowed):
        raise subprocess.CalledProcessError(process.returncode, command)
    seconds = time.perf_counter() - began
    return FinishedProcess(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table. A float under 100 gets three digits, and None an empty cell."""
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        cells = [_format_cell(value) for value in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def describe_machine() -> str:
    import torch  # which a benchmark of memory must not load before its children have run

    card = f"one {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "no GPU"
    core_count = len(os.sched_getaffinity(0))
    cores = "1 core" if core_count == 1 else f"{core_count} cores"
    return f"{cores} of an {_processor_name()}, {card}, torch {version('torch')}"


def publish(name: str, title: str, *parts: str, on: str | None = None) -> None:
    """Write ``NAME.md`` beside the running script, headed by its command and its machine.

    ``on`` names the machine that the figures are from. By default it is this one.
    """
    script = Path(sys.argv[0])
    command = " ".join([f"-m benchmarks {script.parent.name}/{script.stem}", *sys.argv[1:]])
    origin = f"Written by `python {command}` on {on or describe_machine()}."
    page = "\n\n".join([f"# {title}", origin, *parts])
    (script.parent / f"{name}.md").write_text(page + "\n")
    print(page)


def _time_call(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return str(value)


def _processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(": ")[2]
    return platform.machine()
