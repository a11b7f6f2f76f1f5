"""Time the default rule, and measure its memory, as adapters and federations grow."""

import sys
import time
from pathlib import Path

from benchmarks.common.measuring import publish, run_python, table

CASES = {
    "32 members, 16 modules": (32, 16, 8),
    "32 members, 160 modules": (32, 160, 8),
    "320 members, 16 modules": (320, 16, 8),
    "10 members, Llama 2 7B at rank 16": (10, None, 16),
    "32 members, Llama 2 7B at rank 16": (32, None, 16),
}
"""Each case's members, modules and rank. With None, the modules are those of Llama 2 7B."""

METHOD = """\
One call of `fedrobust.aggregate` with the default defence, in the product space, in a new process.
Modules are 4096 × 4096 at rank 8, but for the last rows, which have all 224 linear layers of that
model. Extra memory is the rise in the peak resident size during the call."""


def measure(case: str) -> None:
    """Print the seconds of one merge, the size of its inputs, and the memory that it adds."""
    import fedrobust
    from benchmarks.common.adapters import LLAMA_7B, make_adapters
    from fedrobust.federation.defence import Defence

    members, module_count, rank = CASES[case]
    modules = [(4096, 4096)] * module_count if module_count else LLAMA_7B
    fedrobust.aggregate(make_adapters(4, [(4096, 4096)], rank)[1])  # loads the libraries
    base, models = make_adapters(members, modules, rank)
    input_bytes = 0
    for model in models:
        input_bytes += sum(tensor.nbytes for tensor in model.values())

    mb_before = _status_mb("VmRSS")
    began = time.perf_counter()
    rule = Defence().for_roster(fedrobust.rule(), members).rule
    fedrobust.aggregate(models, rule, base=base)
    print(time.perf_counter() - began, input_bytes / 2**20, _status_mb("VmHWM") - mb_before)


def _status_mb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def main() -> None:
    rows = []
    for case in CASES:
        process = run_python("-m", "benchmarks.speed.rule_scaling", case)
        rows.append([case, *map(float, process.output.split())])
    header = ["", "Seconds", "Inputs, MB", "Extra memory, MB"]
    publish("rule-scaling", "How aggregation scales", METHOD, table(header, rows))


if __name__ == "__main__":
    if len(sys.argv) > 1:  # as the child of ``main``
        measure(sys.argv[1])
    else:
        main()
