"""Run a matrix's cells, here or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fedrobust.errors import FedrobustError
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import READING, REVIEW
from fedrobust.progress import Progress, silent
from fedrobust.settings import changed
from fedrobust.simulation.matrices.matrix import Cell
from fedrobust.simulation.run_folder import Learners, RunFolder
from fedrobust.simulation.scenario.corpus import Corpus, load_corpus
from fedrobust.simulation.scenario.settings import DataSettings, Scenario
from fedrobust.simulation.scenario.setup import Setup, prepare, recorded_in
from fedrobust.training.metrics import AUTO, PREFERENCE, metric_for

if TYPE_CHECKING:
    from fedrobust.training.learner import Learner

CELLS = "cells"
MEASURED_EVERY_ROUND = ("exact_match", PREFERENCE)
_METRIC = "evaluation.metric"

Corpora = Callable[[str, int], Corpus]


def run_cells(cells: Sequence[Cell], folder: Path, progress: Progress, *, ray: bool) -> None:
    """Each cell is a run folder of its own, so a matrix resumes as a run does."""
    learners, corpora, left = Learners(), _corpora(), []
    for cell in cells:
        if (history := History.find(folder / CELLS / cell.folder)) and history.finish:
            _run(cell, folder, learners, corpora)  # trains nothing, and refuses a changed scenario
        else:
            left.append(cell)
    progress("Cells", len(cells) - len(left), len(cells))
    done = _on_ray(left, folder) if ray and left else _here(left, folder, learners, corpora)
    for count, _ in enumerate(done, len(cells) - len(left) + 1):
        progress("Cells", count, len(cells))


def _corpora() -> Corpora:
    """Cells of one seed are next to each other, and share one reading of the files."""
    return lru_cache(1)(
        lambda data, seed: load_corpus(DataSettings.model_validate_json(data), seed)
    )


def _run(
    cell: Cell, folder: Path, learners: Callable[[Scenario], "Learner"], corpora: Corpora
) -> None:
    path = folder / CELLS / cell.folder
    scenario, recorded = cell.scenario, recorded_in(path)
    stored = History.find(path)
    if cell.usual_review and stored:  # it keeps what it began with
        scenario = changed(scenario, {REVIEW: stored.start.scenario["defence"]["review"]}, path)
    same = recorded.get(READING, scenario.data.reading) == scenario.data.reading
    corpus = None
    if same and not scenario.defence.spot_check:  # which reads the traffic's answers too
        corpus = corpora(scenario.data.model_dump_json(), scenario.seed)
    setup = prepare(scenario, corpus=corpus, recorded=recorded)
    if scenario.evaluation.metric == AUTO and not scenario.scores_organisations:
        metric = stored.start.identity.get(_METRIC, AUTO) if stored else _ranking_metric(setup)
        if metric != AUTO:
            scenario = changed(scenario, {_METRIC: metric}, path)
            setup = prepare(scenario, corpus=corpus, recorded=recorded)
    with closing(RunFolder(setup, path, silent, learners)) as run:
        run.finish(setup.rule)


def _ranking_metric(setup: Setup) -> str:
    """Free text never matches exactly, so it needs a metric of its own to rank defences by."""
    metric = metric_for(AUTO, setup.corpus.metric_rows(""))
    return AUTO if metric in MEASURED_EVERY_ROUND or setup.sampler.environments else metric


def _here(
    cells: Sequence[Cell], folder: Path, learners: Learners, corpora: Corpora
) -> Iterator[None]:
    for cell in cells:
        _run(cell, folder, learners, corpora)
        yield


def _on_ray(cells: Sequence[Cell], folder: Path) -> Iterator[None]:
    """Each worker has this process's number of threads, so that results are the same."""
    import fedrobust.flower  # noqa: F401 (switches Flower's telemetry off before it is imported)
    from fedrobust.simulation.ray.cluster import cluster
    from fedrobust.simulation.ray.runtime import worker_learner

    threads, place = torch.get_num_threads(), folder.absolute()

    def run(cell: Cell) -> FedrobustError | None:
        torch.set_num_threads(threads)
        try:
            _run(cell, place, worker_learner, _corpora())
        except FedrobustError as error:
            return error
        return None

    with cluster() as ray:
        have = ray.cluster_resources()
        cpus, gpus = min(threads, have["CPU"]), min(1, have.get("GPU", 0))
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=0)(run)
        waiting = [task.remote(cell) for cell in cells]
        while waiting:
            (ready,), waiting = ray.wait(waiting)
            if error := ray.get(ready):
                raise error
            yield
