"""Time `fedrobust export` beside PEFT's merge and save, and compare their peak memory."""

import os
import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common.measuring import RUNS, FinishedProcess, publish, run_python, table

CASES = (
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", 3),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "bfloat16", 1),
)
"""Each model, the dtype to export it in, and how many times to do so."""
PEFT = "PEFT"

METHOD = """\
The adapter has rank 8 on `q`, `v`, `o` and `down` of every layer. Each figure is for a whole
process, imports included. It is the median of three runs that took turns, or one run for the larger
model. The base model is stored in bfloat16, and its files had just been read. Peak memory is the
resident size, which counts the pages of a mapped file. CPU time is the steadier figure: wall time
also depends on the disk, and on other work on the machine. PEFT writes no GGUF, so that row is
compared with its 16-bit folder."""


def run_plain(function: str, *arguments: object) -> FinishedProcess:
    call = f"from benchmarks.speed.plain_export import {function}; {function}(*sys.argv[1:])"
    return run_python("-c", f"import sys; {call}", *arguments)


def export(way: str, model: str, adapter: Path, dtype: str) -> FinishedProcess:
    """``way`` is ``PEFT``, or one of fedrobust's formats."""
    out = adapter.with_name("out")
    if way == PEFT:
        process = run_plain("merge_and_save", model, adapter, out, dtype)
    else:
        options = ["--out", out, "--dtype", dtype, "--format", way]
        process = run_python("-m", "fedrobust", "export", adapter, *options)
    shutil.rmtree(out)
    return process


def compare(model: str, adapter: Path, dtype: str, repeats: int) -> list[list[object]]:
    """A row of the table for each way to export."""
    labels = {PEFT: PEFT, "transformers": "fedrobust"}
    if dtype != "float32":
        labels["gguf"] = "fedrobust, GGUF"
    runs: dict[str, list[FinishedProcess]] = {way: [] for way in labels}
    for _ in range(repeats):
        for way in labels:
            runs[way].append(export(way, model, adapter, dtype))

    def figure(way: str, name: str) -> float:
        return median(getattr(run, name) for run in runs[way])

    rows = []
    for way, label in labels.items():
        row: list[object] = [model.partition("/")[2], dtype, label]
        for name in ("cpu_seconds", "seconds", "peak_mb"):
            row += [figure(way, name), f"{figure(way, name) / figure(PEFT, name):.2f}"]
        rows.append(row)
    return rows


def main() -> None:
    RUNS.mkdir(exist_ok=True)  # /tmp may be in memory
    rows = []
    for model, dtype, repeats in CASES:
        with tempfile.TemporaryDirectory(dir=RUNS) as folder:
            adapter = Path(folder, "adapter")
            run_plain("save_random_adapter", model, adapter)  # downloads the model, if need be
            os.environ["HF_HUB_OFFLINE"] = "1"
            rows += compare(model, adapter, dtype, repeats)
            del os.environ["HF_HUB_OFFLINE"]
    header = ["Model", "dtype", "Exported by"]
    for name in ("CPU seconds", "Wall seconds", "Peak MB"):
        header += [name, "÷ PEFT's"]
    publish("export-speed", "The speed and the memory of an export", METHOD, table(header, rows))


if __name__ == "__main__":
    main()
