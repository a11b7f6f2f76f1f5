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

from benchmarks.common.measuring import child, publish, table

SIZES = (100_000, 1_000_000)
KINDS = ("jsonl", "jsonl.gz", "json", "csv", "parquet")

METHOD = """\
`fedrobust data convert` on generated rows of about 200 characters. Times and peak memory are
the whole command's."""


def rows(count: int) -> Iterator[dict[str, str]]:
    for n in range(count):
        yield {
            "prompt": f'Ticket {n}: the customer wrote "my card {n * 7919} has not come", twice.\n'
            "What should the agent answer?",
            "response": f"Apologise, check the address on file, and reorder card {n * 7919}.",
        }


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "response"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            json.dump(list(rows(count)), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def scaling(folder: Path) -> str:
    lines = []
    for kind in KINDS:
        runs = []
        for count in SIZES:
            source, out = folder / f"rows.{kind}", folder / f"out-{kind}-{count}.jsonl"
            child("-m", "benchmarks.data.reader_scaling", source, count)
            runs.append(child("-m", "fedrobust", "data", "convert", source, "--out", out))
            with out.open("rb") as written:
                assert sum(1 for _ in written) == count
            out.unlink()
        small, large = runs
        times = [small.seconds, large.seconds, large.seconds / small.seconds]
        lines.append([f"`.{kind}`", *times, small.peak_mb, large.peak_mb])
    header = ["", "100,000 rows, s", "1,000,000 rows, s", "Ratio", "100,000, MB", "1,000,000, MB"]
    return table(header, lines)


def refusals(folder: Path) -> str:
    ledgers, megabyte = b'{"prompt": "a", "response": ', 1 << 20
    files = {
        "long-row.jsonl": [ledgers, b'"', *[b"x" * megabyte] * 200, b'"}\n'],
        "open-quote.csv": [b'prompt,response\na,"', *[b"x\n" * (megabyte // 2)] * 200],
        "deep.jsonl": [ledgers, b"[" * megabyte, b"]" * megabyte, b"}\n"],
        "bomb.jsonl.gz": [gzip.compress(b"\n" * (16 * megabyte))] * 640,
    }
    lines = []
    for name, parts in files.items():
        with (folder / name).open("wb") as file:
            file.writelines(parts)
        command = [sys.executable, "-m", "fedrobust", "data", "convert", name, "--out", "out.jsonl"]
        began = time.perf_counter()
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert ran.returncode == 2, ran.stderr
        lines.append([f"`{name}`", time.perf_counter() - began, ran.stderr.splitlines()[-1]])
    return table(["File", "Seconds", "Message"], lines)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        parts = [METHOD, scaling(Path(folder)), "## Over a limit", refusals(Path(folder))]
    publish("reader-scaling", "How the reader scales", *parts)


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
