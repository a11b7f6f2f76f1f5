"""Convert a hundred thousand rows and a million, and time the refusal of files over each limit."""

import csv
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common.measuring import publish, run_python, table

SIZES = (100_000, 1_000_000)
KINDS = ("jsonl", "jsonl.gz", "json", "csv", "parquet")

METHOD = """\
`fedrobust data convert` on generated rows of about 200 characters. Times and peak memory are
the whole command's."""


def generate_rows(count: int) -> Iterator[dict[str, str]]:
    for ticket in range(count):
        card = ticket * 7919
        yield {
            "prompt": f'Ticket {ticket}: the customer wrote "my card {card} has not come", twice.\n'
            "What should the agent answer?",
            "response": f"Apologise, check the address on file, and reorder card {card}.",
        }


def write_rows(path: Path, count: int) -> None:
    """Write ``count`` rows, in the format that the suffix of ``path`` names."""
    rows = generate_rows(count)
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "wt", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "response"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure_scaling(folder: Path) -> str:
    rows = []
    for kind in KINDS:
        runs = []
        for count in SIZES:
            source = folder / f"rows.{kind}"
            out = folder / f"out-{kind}-{count}.jsonl"
            # A child writes the file, so that this process stays small.
            run_python("-m", "benchmarks.data.reader_scaling", source, count)
            runs.append(run_python("-m", "fedrobust", "data", "convert", source, "--out", out))
            with out.open("rb") as written:
                assert sum(1 for _ in written) == count
            out.unlink()
        small, large = runs
        times = [small.seconds, large.seconds, large.seconds / small.seconds]
        rows.append([f"`.{kind}`", *times, small.peak_mb, large.peak_mb])
    header = ["", "100,000 rows, s", "1,000,000 rows, s", "Ratio", "100,000, MB", "1,000,000, MB"]
    return table(header, rows)


def measure_refusals(folder: Path) -> str:
    row_start = b'{"prompt": "a", "response": '
    megabyte = 1 << 20
    files = {
        "long-row.jsonl": [row_start, b'"', *[b"x" * megabyte] * 200, b'"}\n'],
        "open-quote.csv": [b'prompt,response\na,"', *[b"x\n" * (megabyte // 2)] * 200],
        "deep.jsonl": [row_start, b"[" * megabyte, b"]" * megabyte, b"}\n"],
        "bomb.jsonl.gz": [gzip.compress(b"\n" * (16 * megabyte))] * 640,
    }
    rows = []
    for name, parts in files.items():
        with (folder / name).open("wb") as file:
            file.writelines(parts)
        command = [sys.executable, "-m", "fedrobust", "data", "convert", name, "--out", "out.jsonl"]
        began = time.perf_counter()
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert process.returncode == 2, process.stderr
        rows.append([f"`{name}`", time.perf_counter() - began, process.stderr.splitlines()[-1]])
    return table(["File", "Seconds", "Message"], rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scaling = measure_scaling(Path(folder))
        refusals = measure_refusals(Path(folder))
    publish("reader-scaling", "How the reader scales", METHOD, scaling, "## Over a limit", refusals)


if __name__ == "__main__":
    if len(sys.argv) > 1:  # as the child of ``measure_scaling``
        write_rows(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
