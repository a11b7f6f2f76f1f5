"""A run folder, held for writing: resume it or begin it, and write what people take from it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fedrobust import files
from fedrobust.aggregation.chain import Chain
from fedrobust.errors import InputError
from fedrobust.federation.outputs import require_unused, write_outputs
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Round
from fedrobust.ledger.resuming import require_same
from fedrobust.progress import Progress
from fedrobust.simulation.scenario.identity import defaults, files_behind
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.simulation.scenario.setup import Setup

if TYPE_CHECKING:
    from flwr.serverapp import Grid

    from fedrobust.simulation.driver import Driver
    from fedrobust.training.learner import Learner


class Learners:
    """Keeps the last model loaded, with its cache, for the next run that uses the same one."""

    def __init__(self) -> None:
        self.last: Learner | None = None

    def __call__(self, scenario: Scenario) -> "Learner":
        from fedrobust.training.learner import Learner  # transformers takes seconds to import

        if self.last is None or self.last.settings != (scenario.model, scenario.lora):
            self.last = None  # free the old model before the new one loads
            self.last = Learner(scenario.model, scenario.lora)
        return self.last


class RunFolder:
    """No model loads until a round must run, so a finished or mismatched run answers at once."""

    def __init__(
        self,
        setup: Setup,
        path: Path,
        progress: Progress,
        learners: Callable[[Scenario], "Learner"] | None = None,
    ) -> None:
        self.setup, self.path = setup, path
        self._progress, self._learners = progress, learners or Learners()
        self._lock = files.lock_folder(path)
        try:
            self._history = self._resumed()
        except BaseException:
            self.close()
            raise

    @property
    def rounds_done(self) -> int:
        return self._history.rounds_done if self._history else 0

    @property
    def is_finished(self) -> bool:
        return bool(self._history and self._history.finish)

    def step(self, rule: Chain, grid: "Grid | None" = None) -> Round:
        if not self._lock.is_locked:
            raise InputError("This simulation is closed. Make a new one on its folder to resume.")
        if self.rounds_done >= self.setup.scenario.rounds:
            raise InputError(f"All {self.rounds_done} rounds have run. Call finish().")
        return self._simulator.step(rule, grid)

    def finish(self, rule: Chain) -> History:
        """Run what is left, and write the adapter and the summary."""

        def drive(grid: "Grid | None" = None) -> None:
            while self.rounds_done < self.setup.scenario.rounds:
                self.step(rule, grid)

        scenario = self.setup.scenario
        if scenario.schedule.runtime == "ray" and self.rounds_done < scenario.rounds:
            datasets = self._simulator.datasets  # a bad model fails here, before Ray starts
            from fedrobust.simulation.ray.runtime import with_members_on_ray

            with_members_on_ray(replace(self.setup, datasets=datasets), self.path, drive)
        drive()
        assert self._history is not None, "a scenario has at least one round"
        if self._history.finish is None:
            self._simulator.finish()
        write_outputs(self._history)
        return self._history

    def close(self) -> None:
        self._lock.release()

    @cached_property
    def _simulator(self) -> "Driver":
        self._progress("Loading the model", 0, 1)
        import fedrobust.flower  # noqa: F401 (switches Flower's telemetry off before it is imported)
        from fedrobust.simulation.gossip.simulator import GossipSimulator
        from fedrobust.simulation.members.surrogate import with_optimised_trigger
        from fedrobust.simulation.server import Simulator

        learner = self._learners(self.setup.scenario)
        self._progress("Loading the model", 1, 1)
        kind = GossipSimulator if self.setup.scenario.schedule.mode == "gossip" else Simulator
        simulator = kind(
            with_optimised_trigger(self.setup, learner),
            learner,
            self.path,
            self._history,
            self._progress,
        )
        self._history = simulator.history
        return simulator

    def _resumed(self) -> History | None:
        if history := History.find(self.path):
            setup, stored = self.setup, history.start.identity
            named = files_behind(setup.scenario, setup.corpus)
            require_same(stored, setup.identity, defaults(), self.path, named)
        else:
            require_unused(self.path)
        return history
