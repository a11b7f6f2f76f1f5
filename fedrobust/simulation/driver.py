"""What every simulation has, whatever its schedule: a crew, a ledger and an assessor."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from fedrobust.adapters.payload import decode, encode
from fedrobust.aggregation.chain import Chain
from fedrobust.federation.outputs import adapter_hashes
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Finish, OrganisationResult, Round
from fedrobust.membership.keys import Signer
from fedrobust.progress import Progress
from fedrobust.simulation.assessor import Assessor
from fedrobust.simulation.crew import Crew
from fedrobust.simulation.jury import Jury
from fedrobust.simulation.opening import opening
from fedrobust.simulation.outcomes import Outcomes
from fedrobust.simulation.screened import Screened
from fedrobust.simulation.setup import Setup
from fedrobust.training.learner import Learner


class Driver(ABC):
    def __init__(
        self,
        setup: Setup,
        learner: Learner,
        folder: Path,
        history: History | None,
        progress: Progress,
    ) -> None:
        self._setup, self._progress, scenario = setup, progress, setup.scenario
        screened = Screened.stored(history) if history else Screened.now(setup, learner, progress)
        self.cast = setup.cast.without(screened.flagged)
        self._crew = Crew(scenario, self.cast, learner, setup.course, folder)
        self._jury = Jury(scenario, self.cast, self._crew)
        self._key = Signer.for_simulation(scenario.seed, "coordinator")
        if history is None:
            objects = [encode(part) for part in (self._crew.initial, self._crew.frozen) if part]
            metrics = self._assessor.metrics(self._crew.initial, progress)
            start = opening(setup, self._crew, screened, self._key, metrics, objects)
            history = History.begin(folder, start, objects, self._key)
        self.history = history

    @abstractmethod
    def step(self, rule: Chain, grid: Any = None) -> Round:
        """Run and store the next merge."""

    @abstractmethod
    def conclude(self) -> None:
        """Do what comes between the last merge and the finish."""

    def finish(self) -> None:
        """Close the ledger."""
        self.conclude()
        model = decode(self.history.store.get(self.history.model))
        metrics = self.history.rounds[-1].metrics or self._assessor.metrics(model)
        answers, adapter = self._assessor.answers(model), adapter_hashes(self.history)
        results: dict[str, OrganisationResult] = {}
        personal: list[bytes] = []
        if self._setup.scenario.scores_organisations:
            outcomes = Outcomes(
                self._setup, self._crew, self._assessor, self.history, self._progress
            )
            results, personal = outcomes.measure(model)
        finish = Finish(metrics=metrics, answers=answers, adapter=adapter, organisations=results)
        self.history.append(finish, personal, self._key)

    @cached_property
    def _assessor(self) -> Assessor:
        return Assessor(self._setup, self._crew)

    def _report(self, members: int) -> None:
        count, rounds = self._setup.scenario.members.count, self._setup.scenario.rounds
        self._progress(
            "Training", min(self.history.rounds_done, rounds) * count + members, rounds * count
        )
