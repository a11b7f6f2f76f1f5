"""A benchmark in cells, each of which is measured once and stored, so that many can run at once."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from scipy import stats

from benchmarks.common.measuring import RUNS, machine
from fedrobust import files
from fedrobust.auditing.findings import Rate
from fedrobust.cli.process import tune_process

FULL = torch.cuda.is_available()
"""Without a GPU, a benchmark has fewer tasks, and its page says so."""
Results = dict[str, list[dict[str, Any]]]
"""By cell, with one result for each seed that is stored."""


@dataclass(frozen=True)
class Cells:
    """``measure`` is given a cell's name, a seed, and a folder of its own."""

    name: str
    cells: Sequence[str]
    measure: Callable[[str, int, Path], dict[str, Any]]
    seeds: Sequence[int]

    def main(self, write: Callable[[Results, str], None]) -> None:
        """``write`` makes the page, from the results and the machines that they are from."""
        parser = argparse.ArgumentParser(epilog="With no arguments, it runs all and publishes.")
        parser.add_argument("only", nargs="*", help=f"CELL:SEED, of {', '.join(self.cells)}")
        parser.add_argument("--stored", action="store_true", help="publish, and run nothing")
        given = parser.parse_args()
        tune_process()
        every = [f"{cell}:{seed}" for seed in self.seeds for cell in self.cells]
        for cell, _, seed in (each.partition(":") for each in given.only or every):
            if not (given.stored or (path := self._path(cell, int(seed))).exists()):
                found = self.measure(cell, int(seed), path.with_suffix(""))
                files.write_json(path, found | {"machine": machine()})
        if not given.only:
            results = {cell: own for cell in self.cells if (own := self._stored(cell))}
            machines = {each["machine"] for own in results.values() for each in own}
            write(results, " and ".join(sorted(machines)))

    def _stored(self, cell: str) -> list[dict[str, Any]]:
        paths = {seed: path for seed in self.seeds if (path := self._path(cell, seed)).exists()}
        return [json.loads(path.read_text()) | {"seed": seed} for seed, path in paths.items()]

    def _path(self, cell: str, seed: int) -> Path:
        return RUNS / self.name / f"{cell}-{seed}.json"


def tasks_of(seed: int, count: int) -> range:
    """Held-out tasks that no other seed has, so that an interval over seeds covers both."""
    return range(seed * count, (seed + 1) * count)


def interval(values: Iterable[float], digits: int = 2) -> str:
    """The mean over seeds, with half of its 95% t-interval."""
    own = list(values)
    half = f" ± {stats.t.ppf(0.975, len(own) - 1) * stats.sem(own):.{digits}f}" if own[1:] else ""
    return f"{fmean(own):.{digits}f}{half}"


def rate(seeds: Iterable[Sequence[bool]]) -> str:
    """Of the tasks that were solved under each seed. One seed gets a Wilson interval over tasks."""
    first, *others = seeds
    if others:
        return interval(map(fmean, [first, *others]))
    own = Rate.of(first)
    return f"{fmean(first):.2f} ({own.low:.2f}–{own.high:.2f})"


def outcomes(share: float, tasks: int) -> list[bool]:
    """What ``rate`` takes, where a summary has kept only the share that was solved."""
    return [at < round(share * tasks) for at in range(tasks)]


def intervals(results: Results) -> str:
    """What ``rate`` shows, in words."""
    counts, wilson = set(map(len, results.values())), "its 95% Wilson interval over tasks"
    if counts == {1}:
        return f"There is one seed, and a rate has {wilson}."
    single = f" With one seed, it has {wilson}." * (1 in counts)
    return f"A rate is a mean over seeds, ± half of its 95% t-interval.{single}"
