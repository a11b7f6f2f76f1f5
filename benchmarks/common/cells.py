"""Run a benchmark that is made of cells, and format its figures.

A cell is one case of a benchmark. Each cell is measured once for each seed, and the result is
stored as JSON under ``runs/``. So several processes can measure different cells at once, and an
interrupted benchmark goes on where it stopped. A script ends with:

    Cells("my-benchmark", ["clean", "attacked"], measure, seeds=(0, 1, 2)).main(write_page)
"""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from scipy import stats

from benchmarks.common.measuring import RUNS, describe_machine
from fedrobust import files
from fedrobust.auditing.findings import Rate
from fedrobust.cli.process import tune_process

ON_GPU = torch.cuda.is_available()
"""Without a GPU, a benchmark has fewer tasks, and its page says so."""

Result = dict[str, Any]
"""What was measured for one cell and one seed. A stored result also has its seed and machine."""
Results = dict[str, list[Result]]
"""By cell, with one result for each seed that is stored."""


@dataclass(frozen=True)
class Cells:
    """A benchmark's cells and seeds, and how to measure them."""

    name: str
    """The folder under ``runs/`` that holds the results."""
    cells: Sequence[str]
    measure: Callable[[str, int, Path], Result]
    """Takes a cell's name, a seed, and a folder that no other measurement uses."""
    seeds: Sequence[int]

    def main(self, write_page: Callable[[Results, str], None]) -> None:
        """Run the command line. ``write_page`` takes the results, and the machines they ran on."""
        parser = argparse.ArgumentParser(epilog="With no arguments, it runs all and publishes.")
        parser.add_argument("only", nargs="*", help=f"CELL:SEED, of {', '.join(self.cells)}")
        parser.add_argument("--stored", action="store_true", help="publish, and run nothing")
        arguments = parser.parse_args()
        tune_process()

        if not arguments.stored:
            everything = [f"{cell}:{seed}" for seed in self.seeds for cell in self.cells]
            for wanted in arguments.only or everything:
                cell, _, seed = wanted.partition(":")
                self._measure_unless_stored(cell, int(seed))

        if not arguments.only:
            results = self._read_results()
            machines: set[str] = set()
            for runs in results.values():
                machines.update(run["machine"] for run in runs)
            write_page(results, " and ".join(sorted(machines)))

    def _measure_unless_stored(self, cell: str, seed: int) -> None:
        path = self._path(cell, seed)
        if not path.exists():
            result = self.measure(cell, seed, path.with_suffix(""))
            files.write_json(path, result | {"machine": describe_machine()})

    def _read_results(self) -> Results:
        """Read what is stored. A cell that has no result is left out."""
        results: Results = {}
        for cell in self.cells:
            for seed in self.seeds:
                path = self._path(cell, seed)
                if path.exists():
                    result = json.loads(path.read_text()) | {"seed": seed}
                    results.setdefault(cell, []).append(result)
        return results

    def _path(self, cell: str, seed: int) -> Path:
        return RUNS / self.name / f"{cell}-{seed}.json"


def held_out_tasks(seed: int, count: int) -> range:
    """Number tasks that no other seed has, so that an interval over seeds covers tasks too."""
    return range(seed * count, (seed + 1) * count)


def format_interval(values_by_seed: Iterable[float], digits: int = 2) -> str:
    """Format the mean over seeds, with half of its 95% t-interval if there are several."""
    values = list(values_by_seed)
    mean = f"{fmean(values):.{digits}f}"
    if len(values) == 1:
        return mean
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{mean} ± {half_width:.{digits}f}"


def format_rate(outcomes_by_seed: Iterable[Sequence[bool]]) -> str:
    """Format the share of tasks that were solved. One seed gets a Wilson interval over tasks."""
    seeds = list(outcomes_by_seed)
    if len(seeds) > 1:
        return format_interval(fmean(outcomes) for outcomes in seeds)
    rate = Rate.of(seeds[0])
    return f"{fmean(seeds[0]):.2f} ({rate.low:.2f}–{rate.high:.2f})"


def outcomes_from_share(share: float, tasks: int) -> list[bool]:
    """Make outcomes for ``format_rate``, where a result has only the share that was solved."""
    solved = round(share * tasks)
    return [task < solved for task in range(tasks)]


def explain_intervals(results: Results) -> str:
    """Tell a page's reader which intervals ``format_rate`` gives for these results."""
    seed_counts = {len(runs) for runs in results.values()}
    wilson = "its 95% Wilson interval over tasks"
    if seed_counts == {1}:
        return f"There is one seed, and a rate has {wilson}."
    text = "A rate is a mean over seeds, ± half of its 95% t-interval."
    if 1 in seed_counts:
        text += f" With one seed, it has {wilson}."
    return text


def format_seeds(runs: Sequence[Result], key: str, digits: int = 2) -> str:
    """The mean of one figure, and then each seed's."""
    by_seed = ", ".join(f"{run[key]:.{digits}f}" for run in runs)
    return f"{fmean(run[key] for run in runs):.{digits}f} ({by_seed})"
