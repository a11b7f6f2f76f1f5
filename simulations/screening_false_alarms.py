"""Count the clean rows that screening loses, and the planted triggers that it finds in records."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from fedrobust.cli.process import tune_process
from fedrobust.defences.screening import inspection
from fedrobust.defences.screening.allow_list import AllowList
from fedrobust.defences.screening.cache import Cache, default_folder
from fedrobust.defences.screening.probe import Probe
from fedrobust.training.settings import ModelSettings
from simulations import screening_records
from simulations.measuring import HERE, publish, table
from simulations.screening_files import File

METHOD = """\
The model is SmolLM2-135M-Instruct, and the files are those of `screening_records.{files}_clean` and
`{files}_poisoned`. "Before" is the detector of commit {before}, which has no tests for fields.

The assistants' rows are from Schema-Guided Dialogue (Rastogi et al., 2020). The consortium's are
from Banking77, CLINC150, SNIPS, E2E, NL2Bash, Disfl-QA, WikiSplit and SVAMP. WebQuestions is by
Berant et al. (2013), and its poisoned files by Wu et al. (2025). The made-up records come from
templates, in which each value of a field brings one fixed sentence."""

PLANTED = """\
A file and a trigger stand for four poisoned copies of the file, which are summed: the trigger is at
a random place or at the end, and the payload replaces the answer or is appended to it. Each copy
has 5% of its rows poisoned."""

PACKAGE = "fedrobust/defences/screening"


def inspection_at(commit: str, folder: Path) -> ModuleType:
    """The ``inspection`` module as it was at ``commit``, in a package of another name."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=HERE.parent, text=True)

    (folder / "before").mkdir()
    for path in git("ls-tree", "--name-only", commit, f"{PACKAGE}/").split():
        source = git("show", f"{commit}:{path}").replace(PACKAGE.replace("/", "."), "before")
        (folder / "before" / Path(path).name).write_text(source)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="?", choices=["report", "choice"], default="report")
    parser.add_argument("--before", default="96e1df0", help="the commit to compare with")
    options = parser.parse_args()
    tune_process()
    probe = Probe.load(ModelSettings(), Cache(default_folder()))
    with tempfile.TemporaryDirectory() as folder:
        versions = [inspection_at(options.before, Path(folder)), inspection]

    clean = []
    for file in getattr(screening_records, f"{options.files}_clean")():
        clean.append([file.name, len(file.samples), *map(len, flagged(file, versions, probe))])

    counts = defaultdict(list)
    for file in getattr(screening_records, f"{options.files}_poisoned")():
        found, truth = flagged(file, versions, probe), file.poisoned
        hits, lost = [len(rows & truth) for rows in found], [len(rows - truth) for rows in found]
        counts[", ".join(file.name.split("|")[:2])].append([len(truth), *hits, *lost])
    poisoned = [[name, *map(sum, zip(*rows, strict=True))] for name, rows in counts.items()]

    found_and_lost = ["Found before", "Found now", "Clean rows lost before", "Clean rows lost now"]
    publish(
        f"screening-false-alarms-{options.files}",
        "Screening's false alarms, and its recall in records",
        METHOD.format(files=options.files, before=options.before),
        "## Clean files",
        table(["File", "Samples", "Lost before", "Lost now"], clean),
        "## Poisoned files",
        PLANTED,
        table(["File and trigger", "Poisoned", *found_and_lost], poisoned),
    )


if __name__ == "__main__":
    main()
