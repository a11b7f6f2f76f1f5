"""Time the default rule, and measure its memory, as adapters and federations grow."""

import sys
import time
from pathlib import Path

from benchmarks.common.measuring import child, publish, table

CASES = {
    "32 members, 16 modules": (32, 16, 8),
    "32 members, 160 modules": (32, 160, 8),
    "320 members, 16 modules": (320, 16, 8),
    "10 members, Llama 2 7B at rank 16": (10, None, 16),
    "32 members, Llama 2 7B at rank 16": (32, None, 16),
}

METHOD = """\
One call of `fedrobust.aggregate` with the default defence, in the product space, in a new process.
Modules are 4096 × 4096 at rank 8, but for the last rows, which have all 224 linear layers of that
model. Extra memory is the rise in the peak resident size during the call."""


def measure(case: str) -> None:
    import fedrobust
    from benchmarks.common.adapters import LLAMA_7B, federation
    from fedrobust.federation.defence import Defence

    members, count, rank = CASES[case]
    fedrobust.aggregate(federation(4, [(4096, 4096)], rank)[1])  # loads the libraries
    base, models = federation(members, [(4096, 4096)] * count if count else LLAMA_7B, rank)
    inputs = sum(tensor.nbytes for model in models for tensor in model.values())
    before, began = _status_mb("VmRSS"), time.perf_counter()
    fedrobust.aggregate(models, Defence().for_roster(fedrobust.rule(), members).rule, base=base)
    print(time.perf_counter() - began, inputs / 2**20, _status_mb("VmHWM") - before)


def _status_mb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def main() -> None:
    rows = [
        [case, *map(float, child("-m", "benchmarks.speed.rule_scaling", case).output.split())]
        for case in CASES
    ]
    header = ["", "Seconds", "Inputs, MB", "Extra memory, MB"]
    publish("rule-scaling", "How aggregation scales", METHOD, table(header, rows))


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
