"""``audit --leaks``: train a scenario with planted rows, and see what can be learnt of them."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedrobust import seeds
from fedrobust.api.audits import Audited
from fedrobust.auditing.leaks import LeakReport, measured, planted
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.errors import InputError
from fedrobust.ledger.history import History
from fedrobust.ledger.resuming import stored_scenario
from fedrobust.progress import Progress, silent
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.run_folder import Learners, RunFolder
from fedrobust.simulation.scenario.settings import Scenario, load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare

_ALONE = {"members.count": 1, "defence.rule": "mean", "defence.review": False}
_UNSCORED = {"evaluation.every": 0, "evaluation.samples": 0}
_ENOUGH = 200


def scenario_at(path: Path, overrides: Mapping[str, Any]) -> Scenario:
    """A scenario file's, a simulation's, or that of one member with the data file ``path``."""
    if path.suffix.lower() == ".toml":
        return load_scenario(path, _UNSCORED | dict(overrides))
    if not (history := History.find(path)):
        return load_scenario(_ALONE | _UNSCORED | {"data.train": str(path)}, overrides)
    if history.roster:
        raise InputError(
            f"{path} is a deployed run, which cannot be trained again. Name your data file, and "
            "give the run's settings with --set."
        )
    return load_scenario(stored_scenario(history.start), _UNSCORED | dict(overrides))


def audit_leaks(scenario: Scenario, seed: int = 0, progress: Progress = silent) -> LeakReport:
    """Nothing is kept. The run has its own account, so no real budget is spent."""
    setup, learners = prepare(scenario), Learners()
    member, scenario = _member(setup), setup.scenario
    progress("Loading the model", 0, 1)
    learner, rng = learners(scenario), seeds.generator(seed, "leaks")
    rows, kinds = planted(setup.datasets.rows[member], learner.encoder.tokenizer, rng)
    datasets = replace(setup.datasets, rows=setup.datasets.rows | {member: rows})
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with closing(
            RunFolder(replace(setup, datasets=datasets), folder, progress, learners)
        ) as run:
            while run.rounds_done < scenario.rounds:
                run.step(setup.rule)
        audited = Audited(folder, history := History.read(folder))
        shared = audited.version(history.start.model), audited.version(history.model)
        updates = [
            (start, own)
            for record in history.rounds
            for name, start, own in audited.updates(record)
            if name == member
        ]
        spent = SimulatedMembers(scenario, datasets, learner, setup.sampler, folder).privacy(())
    progress("Scoring", 0, 1)
    scorer, delta = LogProbScorer(learner), scenario.privacy.delta
    few = f"Under {_ENOUGH} candidates, 1% false positives means none, and the bound is weak."
    return LeakReport(
        member=member,
        claimed=spent[member].epsilon if member in spent else None,
        delta=delta,
        leaks=[leak for own in kinds for leak in measured(scorer, own, shared, updates, delta)],
        notes=[few] * (len(kinds[0].rows) < _ENOUGH),
    )


def _member(setup: Setup) -> str:
    """The honest one with most rows, among the private ones if there are any."""
    scenario, rows = setup.scenario, setup.datasets.rows
    if scenario.agent.environments or any(r.is_preference for own in rows.values() for r in own):
        raise InputError(
            "Leaks are measured on rows with one answer, not on agents or preferences."
        )
    training = (n for n in setup.datasets.honest if n not in scenario.members.reviewers_only)
    return max(training, key=lambda name: (scenario.privacy.covers(name), len(rows[name])))
