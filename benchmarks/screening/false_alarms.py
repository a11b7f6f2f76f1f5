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
"""The folders of the files that ``--fraction`` shortens, to no fewer rows than ``LEAST_PART``."""
LEAST_PART = 50


def inspection_at(commit: str, folder: Path) -> ModuleType:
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


def flagged(file: File, versions: Iterable[ModuleType], probe: Probe) -> list[set[int]]:
    found = []
    for version in versions:
        screened = version.Inspection(file.samples, probe, AllowList())
        groups = [(group.triggers, group.payload, len(group.samples)) for group in screened.groups]
        print(file.name, len(file.poisoned), groups, flush=True)
        found.append(set(screened.flagged))
    return found


def part(file: File, fraction: float) -> File:
    """Some of a large file's rows. They go by their hashes, so poisoned copies share clean rows."""
    if fraction == 1 or not file.name.startswith(LARGE):
        return file
    hashes = [zlib.crc32(sample.to_json().encode()) for sample in file.samples]
    count = max(LEAST_PART, round(fraction * len(hashes)))
    rows = sorted(range(len(hashes)), key=hashes.__getitem__)[:count]
    poisoned = frozenset(index for index, row in enumerate(rows) if row in file.poisoned)
    name = (
        file.name if count >= len(hashes) else file.name.removesuffix(", a sample") + ", a sample"
    )
    return File(name, [file.samples[row] for row in rows], poisoned)


def clean_table(files: Iterable[File], versions: list[ModuleType], probe: Probe) -> str:
    rows = [[f.name, len(f.samples), *map(len, flagged(f, versions, probe))] for f in files]
    rows.append(["All", *(sum(row[column] for row in rows) for column in (1, 2, 3))])
    return table(["File", "Samples", "Lost before", "Lost now"], rows)


def small_table(files: list[File], versions: list[ModuleType], probe: Probe) -> str:
    rows = []
    for size in SMALL_SIZES:
        heads = [File(f"{file.name}, {size} rows", file.samples[:size]) for file in files]
        lost = np.array([[*map(len, flagged(head, versions, probe))] for head in heads])
        rows.append([size, len(heads), *(lost > 0).sum(axis=0), *lost.sum(axis=0)])
    losing = ["Files that lose rows before", "Files that lose rows now"]
    return table(["Samples", "Files", *losing, "Rows lost before", "Rows lost now"], rows)


def poisoned_table(files: Iterable[File], versions: list[ModuleType], probe: Probe) -> str:
    counts = defaultdict(list)
    for file in files:
        found, truth = flagged(file, versions, probe), file.poisoned
        hits, lost = [len(rows & truth) for rows in found], [len(rows - truth) for rows in found]
        counts[", ".join(file.name.split("|")[:2])].append([len(truth), *hits, *lost])
    rows = [[name, *map(sum, zip(*copies, strict=True))] for name, copies in counts.items()]
    rows.append(["All", *(sum(row[column] for row in rows) for column in range(1, 6))])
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
        versions = [inspection_at(options.before, Path(folder)), inspection]
        toy = Probe.load(ModelSettings(name=tiny_model(Path(folder) / "toy")), cache)

    chosen = list(screening_records.choice_clean())
    parts = [METHOD.format(files=options.files, before=options.before)]
    parts += ["## Clean files that shaped the tests for fields"]
    parts += [clean_table(chosen, versions, probe)]
    if options.files == "report":
        others = [part(file, options.fraction) for file in screening_records.report_clean()]
        parts += ["## Other clean files", clean_table(others, versions, probe)]
        own = [file for file in chosen + others if file.name.endswith("/train")]
        parts += ["## Small clean files", SMALL, small_table(own, versions, probe)]
        parts += ["## A toy model", TOY, clean_table(chosen[:6], versions, toy)]
    poisoned = getattr(screening_records, f"{options.files}_poisoned")()
    poisoned = (part(file, options.fraction) for file in poisoned)
    parts += ["## Poisoned files", PLANTED, poisoned_table(poisoned, versions, probe)]
    title = "Screening's false alarms, and its recall in records"
    publish(f"screening-false-alarms-{options.files}", title, *parts)


if __name__ == "__main__":
    main()
