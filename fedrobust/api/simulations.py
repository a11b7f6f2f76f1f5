"""Simulations from Python."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedrobust import files
from fedrobust.agents.environments.named import EnvironmentLike
from fedrobust.aggregation import chain
from fedrobust.aggregation.chain import Chain, RuleLike
from fedrobust.attacks.named import AttackLike
from fedrobust.data.organisations import Organisations
from fedrobust.data.reader import Source
from fedrobust.errors import InputError
from fedrobust.ledger.history import History
from fedrobust.ledger.outcomes import NO_DEFENCE
from fedrobust.ledger.store import DATABASE
from fedrobust.ledger.verification import SUMMARY
from fedrobust.outputs import require_apart
from fedrobust.progress import Progress, silent
from fedrobust.report.pages import REPORT, matrix_page, write_report
from fedrobust.report.paper import write_paper
from fedrobust.settings import changed, dotted
from fedrobust.simulation.matrices.comparison import CELLS, run_cells
from fedrobust.simulation.matrices.matrix import load_cells
from fedrobust.simulation.matrices.results import results
from fedrobust.simulation.run_folder import RunFolder
from fedrobust.simulation.scenario.plans import describe_plan
from fedrobust.simulation.scenario.settings import (
    ORGANISATIONS,
    Scenario,
    ScenarioLike,
    load_scenario,
)
from fedrobust.simulation.scenario.setup import checked_rule, prepare, recorded_in

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Outcome:
    """A finished run or matrix."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of ``summary.json``."""

    @property
    def report(self) -> Path:
        return self.folder / REPORT


class Simulation:
    """A run that goes one round at a time, so that ``rule`` can be swapped in between.

    Args:
        scenario: A TOML file, a mapping with nested or dotted keys, or None for the demo.
        out: The run folder, resumed if it holds this scenario. A new temporary one if None.
        overrides: Dotted keys that replace the scenario's.
        rule: Replaces ``defence.rule``: whatever :func:`fedrobust.rule` takes or returns.
        attack: Replaces ``attack.name``: a name, an :class:`fedrobust.Attack` or a function.
        train: Replaces ``data.train``: a path, a ``datasets.Dataset`` or any iterable of rows.
        test: Replaces ``data.test``.
        organisations: Replaces ``data.organisations``: a folder, or a mapping from each name to a
            path, a dataset, or a mapping of ``train``, ``validation`` and ``test`` to those.
        environments: Replaces ``agent.environments``: names or :class:`fedrobust.Environment`s.
        progress: Called with a stage's name, the units done and the units in all.
    """

    def __init__(
        self,
        scenario: ScenarioLike = None,
        out: Folder = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        rule: RuleLike = None,
        attack: AttackLike = None,
        train: Source | None = None,
        test: Source | None = None,
        organisations: Organisations | None = None,
        environments: Sequence[EnvironmentLike] | None = None,
        progress: Progress = silent,
    ) -> None:
        scenario, overrides, organisations = _apart(scenario, overrides, organisations)
        loaded = load_scenario(scenario, overrides)
        if out is not None and not History.find(Path(out)):
            data = loaded.data
            inputs = [train, test, organisations, data.train, data.test, data.organisations]
            require_apart(Path(out), [*inputs, data.unanswered])
        setup = prepare(
            loaded,
            rule=rule,
            attack=attack,
            train=train,
            test=test,
            organisations=organisations,
            environments=environments,
            recorded=recorded_in(None if out is None else Path(out)),
        )
        self._scenario = changed(setup.scenario, {"defence.f": loaded.defence.f}, "The scenario")
        self._rule = setup.rule
        self._run = RunFolder(setup, _folder(out), progress)

    def plan(self) -> list[str]:
        """What is left to run and about how long it will take, as lines for people."""
        setup, done = self._run.setup, self._run.rounds_done
        if self._run.is_finished:
            return []
        lines = [*describe_plan(setup.scenario, setup.corpus, setup.datasets, setup.planned, done)]
        filters = ", ".join(self._rule.filters) or "none"
        f = self._rule.tolerated(len(setup.datasets.rows))
        return [
            *lines,
            f"Defence: {self._rule}, with f = {f}. Filters: {filters}.",
            *[f"Warning: {NO_DEFENCE}"] * (not f),
        ]

    @property
    def rule(self) -> Chain:
        """The rule for the coming rounds. A new one keeps the filters, and has no history."""
        return self._rule

    @rule.setter
    def rule(self, rule: RuleLike) -> None:
        self._rule = checked_rule(self._scenario, chain.rule(rule, filters=self._rule.filters))

    @property
    def rounds_left(self) -> int:
        return max(0, self._scenario.rounds - self._run.rounds_done)

    def step(self) -> dict[str, Any]:
        """Run one merge in this process. Returns its record, with its weights and metrics."""
        return self._run.step(self._rule).model_dump()

    def finish(self) -> Outcome:
        """Run the remaining rounds, write the adapter, the summary and the report, and close."""
        with self:
            history = self._run.finish(self._rule)
            write_report(history)
        return Outcome(self._run.path, history.summary())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Let go of the folder. What has run is stored."""
        self._run.close()


def simulate(scenario: ScenarioLike = None, out: Folder = None, **options: Any) -> Outcome:
    """Run a scenario to its end. The arguments are those of :class:`Simulation`."""
    return Simulation(scenario, out, **options).finish()


def compare(
    matrix: str | os.PathLike[str] | Mapping[str, Any],
    out: Folder = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    ray: bool = False,
    progress: Progress = silent,
) -> Outcome:
    """Run every attack against every defence for every seed. Finished cells are not run again.

    Args:
        matrix: A TOML file or a mapping: ``attacks``, ``defences``, ``seeds``, ``sweep`` and
            scenario keys.
        out: The matrix's folder. A new temporary one if None.
        overrides: Dotted keys that replace the matrix's.
        ray: Run the cells side by side on Ray.
        progress: Called with a stage's name, the cells done and the cells in all.
    """
    cells, folder = load_cells(matrix, overrides), _folder(out)
    taken = [name for name in (DATABASE, SUMMARY, REPORT) if os.path.lexists(folder / name)]
    if taken and not (folder / CELLS).is_dir():
        raise InputError(f"{folder} holds {taken[0]} and is not a matrix's folder. Name another.")
    lock = files.lock_folder(folder)
    try:
        run_cells(cells, folder, progress, ray=ray)
        summary = results(cells, folder)
        files.write_json(folder / SUMMARY, summary)
        files.write_bytes(folder / REPORT, matrix_page(summary))
        write_paper(summary, folder)
    finally:
        lock.release()
    return Outcome(folder, summary)


def _apart(
    scenario: ScenarioLike, overrides: Mapping[str, Any] | None, organisations: Organisations | None
) -> tuple[ScenarioLike, dict[str, Any], Organisations | None]:
    """Take organisations' datasets out of the settings, which record only paths."""
    keys = dotted(scenario, Scenario) if isinstance(scenario, Mapping) else {}
    later, first = dotted(overrides or {}, Scenario), keys.pop(ORGANISATIONS, None)
    own = later.get(ORGANISATIONS, first) if organisations is None else organisations
    paths = own.values() if isinstance(own, Mapping) else ()
    in_memory = not all(isinstance(each, str | os.PathLike) for each in paths)
    if own is not None:
        later[ORGANISATIONS] = {} if in_memory else own
    return keys if isinstance(scenario, Mapping) else scenario, later, own if in_memory else None


def _folder(out: Folder) -> Path:
    return Path(tempfile.mkdtemp(prefix="fedrobust-") if out is None else out)
