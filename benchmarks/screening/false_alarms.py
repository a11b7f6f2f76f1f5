"""Count the clean rows that screening loses, and the planted triggers that it finds in records."""

import argparse
import importlib
import subprocess
import sys
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.common.measuring import ROOT, publish, table
from benchmarks.screening import records as screening_records
from benchmarks.screening.files import File
from fedrobust.cli.process import tune_process
from fedrobust.files import cache_folder
from fedrobust.screening import inspection
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.cache import Cache
from fedrobust.screening.probe import Probe
from fedrobust.testing.tiny import tiny_model
from fedrobust.training.settings import ModelSettings

METHOD = """\
The model is SmolLM2-135M-Instruct, and the files are those of `screening.records.{files}_clean` and
`{files}_poisoned`. "Before" is the detector of commit {before}, which has no tests for fields.

The assistants' rows are from Schema-Guided Dialogue (Rastogi et al., 2020). The consortium's are
from Banking77, CLINC150, SNIPS, E2E, NL2Bash, Disfl-QA, WikiSplit and SVAMP. WebQuestions is by
Berant et al. (2013), and its poisoned files by Wu et al. (2025). The made-up records come from
templates, in which each value of a field brings one fixed sentence."""

PLANTED = """\
A file and a trigger stand for four poisoned copies of the file, which are summed: the trigger is at
a random place or at the end, and the payload replaces the answer or is appended to it. Each copy
has 5% of its rows poisoned."""

SMALL = "Each file is the first rows of an assistant's or a consortium member's `train.jsonl`."
TOY = "The model is `fedrobust.testing.tiny_model`, a two-layer Llama that knows no language."

RENAMED = {
    "probe.surprise(": "probe.sequence_losses(",
    "from fedrobust.settings import MAX_BYTES, Settings, decoded": (
        "from fedrobust.settings import MAX_BYTES, Settings\nfrom fedrobust.text import decoded"
    ),
}
"""What the default ``--before`` commit's source must say to run with today's fedrobust."""
SMALL_SIZES = (10, 20, 40)
LARGE = ("banking77/", "formats/", "qa/")
"""The folders of the files that ``--fraction`` shortens."""
MIN_SHORTENED_ROWS = 50


def load_inspection_at(commit: str, folder: Path) -> ModuleType:
    """The ``inspection`` module as it was at ``commit``, in a package of another name.

    Both versions read the model through today's ``Probe``, so only the detectors differ.
    """

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)

    paths = git("ls-tree", "-r", "--name-only", commit, "fedrobust/").split()
    sources = [Path(path) for path in paths if Path(path).parent.name == "screening"]
    if not sources:
        sys.exit(f"Commit {commit} has no screening package. Give --before a later commit.")
    package = ".".join(sources[0].parent.parts)

    copy = folder / "before"
    copy.mkdir()
    for path in sources:
        source = git("show", f"{commit}:{path}").replace(package, "before")
        for old, new in RENAMED.items():
            source = source.replace(old, new)
        (copy / path.name).write_text(source)
    (copy / "probe.py").write_text("from fedrobust.screening.probe import *\n")
    sys.path.insert(0, str(folder))
    return importlib.import_module("before.inspection")


def screen(file: File, versions: Iterable[ModuleType], probe: Probe) -> list[set[int]]:
    """Return the rows that each version of the ``inspection`` module flags."""
    results = []
    for version in versions:
        screened = version.Inspection(file.samples, probe, AllowList())
        groups = [(group.triggers, group.payload, len(group.samples)) for group in screened.groups]
        print(file.name, len(file.poisoned), groups, flush=True)
        results.append(set(screened.flagged))
    return results


def shorten(file: File, fraction: float) -> File:
    """Keep some of a large file's rows. They go by hash, so poisoned copies share clean rows."""
    if fraction == 1 or not file.name.startswith(LARGE):
        return file
    hashes = [zlib.crc32(sample.to_json().encode()) for sample in file.samples]
    count = max(MIN_SHORTENED_ROWS, round(fraction * len(hashes)))
    rows = sorted(range(len(hashes)), key=lambda row: hashes[row])[:count]
    poisoned = frozenset(index for index, row in enumerate(rows) if row in file.poisoned)
    name = file.name
    if count < len(hashes) and not name.endswith(", a sample"):
        name += ", a sample"
    return File(name, [file.samples[row] for row in rows], poisoned)


def _total_row(rows: list[list[Any]]) -> list[Any]:
    """Add up every column but the first, which holds the labels."""
    _, *columns = zip(*rows, strict=True)
    return ["All", *map(sum, columns)]


def clean_table(files: Iterable[File], versions: list[ModuleType], probe: Probe) -> str:
    rows = []
    for file in files:
        before, now = screen(file, versions, probe)
        rows.append([file.name, len(file.samples), len(before), len(now)])
    return table(["File", "Samples", "Lost before", "Lost now"], [*rows, _total_row(rows)])


def small_table(files: list[File], versions: list[ModuleType], probe: Probe) -> str:
    rows = []
    for size in SMALL_SIZES:
        lost_before = []
        lost_now = []
        for file in files:
            head = File(f"{file.name}, {size} rows", file.samples[:size])
            before, now = screen(head, versions, probe)
            lost_before.append(len(before))
            lost_now.append(len(now))
        files_losing = [np.count_nonzero(lost_before), np.count_nonzero(lost_now)]
        rows.append([size, len(files), *files_losing, sum(lost_before), sum(lost_now)])
    losing = ["Files that lose rows before", "Files that lose rows now"]
    return table(["Samples", "Files", *losing, "Rows lost before", "Rows lost now"], rows)


def poisoned_table(files: Iterable[File], versions: list[ModuleType], probe: Probe) -> str:
    counts_by_label = defaultdict(list)
    for file in files:
        results = screen(file, versions, probe)
        found = [len(flagged & file.poisoned) for flagged in results]
        lost = [len(flagged - file.poisoned) for flagged in results]
        label = ", ".join(file.name.split("|")[:2])  # the file and the trigger
        counts_by_label[label].append([len(file.poisoned), *found, *lost])
    rows = []
    for label, copies in counts_by_label.items():
        totals = [sum(column) for column in zip(*copies, strict=True)]
        rows.append([label, *totals])
    rows.append(_total_row(rows))
    found_and_lost = ["Found before", "Found now", "Clean rows lost before", "Clean rows lost now"]
    return table(["File and trigger", "Poisoned", *found_and_lost], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="?", choices=["report", "choice"], default="report")
    parser.add_argument("--before", default="96e1df0", help="the commit to compare with")
    parser.add_argument("--fraction", type=float, default=1, help="of the large files' rows")
    options = parser.parse_args()
    tune_process()
    cache = Cache(cache_folder())
    probe = Probe.load(ModelSettings(), cache)
    with tempfile.TemporaryDirectory() as folder:
        versions = [load_inspection_at(options.before, Path(folder)), inspection]
        toy = Probe.load(ModelSettings(name=tiny_model(Path(folder) / "toy")), cache)

    chosen = list(screening_records.choice_clean())
    parts = [METHOD.format(files=options.files, before=options.before)]
    parts += ["## Clean files that shaped the tests for fields"]
    parts += [clean_table(chosen, versions, probe)]
    if options.files == "report":
        others = [shorten(file, options.fraction) for file in screening_records.report_clean()]
        parts += ["## Other clean files", clean_table(others, versions, probe)]
        members = [file for file in chosen + others if file.name.endswith("/train")]
        parts += ["## Small clean files", SMALL, small_table(members, versions, probe)]
        parts += ["## A toy model", TOY, clean_table(chosen[:6], versions, toy)]
        poisoned = screening_records.report_poisoned()
    else:
        poisoned = screening_records.choice_poisoned()
    poisoned = (shorten(file, options.fraction) for file in poisoned)
    parts += ["## Poisoned files", PLANTED, poisoned_table(poisoned, versions, probe)]
    title = "Screening's false alarms, and its recall in records"
    publish(f"screening-false-alarms-{options.files}", title, *parts)


if __name__ == "__main__":
    main()
