"""Four organisations tune SmolLM2-1.7B from end to end, with default settings and few rows."""

import json
import shutil
from pathlib import Path

from benchmarks.common.measuring import RUNS, SHARED_DATA, publish, run_python, table

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FOLDER = RUNS / "larger-model"
ROWS = {"train.jsonl": 40, "test.jsonl": 20, "unanswered.jsonl": 100}
KINDS = ("base", "alone", "shared", "personal")

METHOD = """\
`fedrobust simulate` with SmolLM2-1.7B-Instruct, and otherwise default settings. Each of the
consortium's two banks is split into two organisations, which have 40 rows, 100 unanswered prompts
and 20 test rows. So one score's standard error is up to 0.11. Then `ask`, `export` and `verify` run
on the result. Times are the processor's."""


def write_organisations(folder: Path) -> None:
    for bank in ("bank-north", "bank-south"):
        for file_name, count in ROWS.items():
            lines = (SHARED_DATA / "consortium" / bank / file_name).read_text().splitlines()
            for half in (0, 1):
                path = folder / f"{bank}-{half}" / file_name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("\n".join(lines[half * count : (half + 1) * count]))


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_organisations(FOLDER / "data")
    run = FOLDER / "run"
    personal = run / "personal" / "bank-north-0"
    keys = [f"--set=model.name={MODEL}", f"--set=data.organisations={FOLDER / 'data'}"]
    commands = [
        ["simulate", *keys, "--out", run],
        ["ask", personal, "Where is my new card?", "--max-tokens=16"],
        ["export", personal, "--out", FOLDER / "exported"],
        ["verify", run, "--replay"],
    ]
    costs = []
    for command in commands:
        process = run_python("-m", "fedrobust", *command)
        costs.append([f"`{command[0]}`", process.cpu_seconds, process.peak_mb / 1024])
    shutil.rmtree(FOLDER / "exported")

    organisations = json.loads((run / "summary.json").read_text())["organisations"]
    scores = [
        [name, *(f"{entry[kind]['score']:.2f}" for kind in KINDS), entry["kept"]]
        for name, entry in organisations.items()
    ]
    publish(
        "larger-model",
        "A larger model",
        METHOD,
        table(["Organisation", *map(str.capitalize, KINDS), "Kept"], scores),
        table(["Command", "Seconds", "Peak GB"], costs),
    )


if __name__ == "__main__":
    main()
