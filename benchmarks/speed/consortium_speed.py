"""A whole simulation with both baselines: today's code beside the first release's."""

import argparse
import io
import json
import shutil
import subprocess
import tarfile
from contextlib import chdir
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common.measuring import ROOT, RUNS, SHARED_DATA, publish, run_python, table

RELEASE = "96e1df0"
DATA = SHARED_DATA / "consortium"
FOLDER = RUNS / "consortium-speed"
KINDS = ("alone", "shared", "personal", "pooled")
SETTINGS = {
    "evaluation.baselines": '["alone","pooled"]',
    # The plan that all ten organisations get. Fewer would be given more layers.
    "rounds": 16,
    "train.steps": 6,
    "train.learning_rate": 0.0035,
    "lora.top_layers": 15,
}

METHOD = """\
`fedrobust simulate` with both baselines, on these organisations of
[the consortium](../learning/consortium.md): {names}.
Both versions get the plan that all ten would get, and otherwise their defaults. The time is the
processor's, for the whole command. Scores are means over the organisations."""


def measure(label: str, source: Path, data: Path) -> dict[str, Any]:
    """Run the fedrobust in ``source``. A run takes long, so its result is kept."""
    result_file = data.with_name(f"{label}.json")
    if not result_file.exists():
        out = data.with_name(label)
        shutil.rmtree(out, ignore_errors=True)  # a resumed run would seem fast
        keys = {**SETTINGS, "data.organisations": data}
        options = [f"--set={key}={value}" for key, value in keys.items()]
        with chdir(source):
            process = run_python("-m", "fedrobust", "simulate", *options, "--out", out)
        organisations = json.loads((out / "summary.json").read_text())["organisations"].values()
        result = {"minutes": process.cpu_seconds / 60, "peak_gb": process.peak_mb / 1024}
        for kind in KINDS:
            result[kind] = fmean(entry[kind]["score"] for entry in organisations)
        result_file.write_text(json.dumps(result))
    return json.loads(result_file.read_text())


def unpack_release() -> Path:
    folder = FOLDER / RELEASE
    archive = subprocess.check_output(["git", "archive", RELEASE, "fedrobust"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder)
    return folder


def main(names: list[str]) -> None:
    data = FOLDER / "+".join(names) / "data"
    for name in names:
        (data / name).mkdir(parents=True, exist_ok=True)
        for file in (DATA / name).iterdir():
            (data / name / file.name).unlink(missing_ok=True)
            (data / name / file.name).symlink_to(file)

    results = {RELEASE: measure("release", unpack_release(), data)}
    results["Today"] = measure("today", ROOT, data)
    rows = []
    for label, result in results.items():
        scores = [f"{result[kind]:.2f}" for kind in KINDS]
        ratio = result["minutes"] / results[RELEASE]["minutes"]
        rows.append([label, result["minutes"], f"{ratio:.2f}", result["peak_gb"], *scores])
    header = ["Code", "Minutes", "÷ the release", "Peak GB", *map(str.capitalize, KINDS)]
    publish(
        "consortium-speed",
        "The speed of a whole simulation",
        METHOD.format(names=", ".join(names)),
        table(header, rows),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("organisations", nargs="*", help="by default, all ten")
    main(parser.parse_args().organisations or sorted(folder.name for folder in DATA.iterdir()))
