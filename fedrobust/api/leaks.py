"""``audit --leaks``: measure what training reveals about one member's rows.

A scenario is trained in a temporary folder. For one member, a coin decides whether each candidate
row is trained on. ``auditing/leaks.py`` then tries to tell which were, from the shared adapter and
from that member's updates. Its success gives a lower bound on the privacy loss ε.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fedrobust import seeds
from fedrobust.aggregation.origin import Origin
from fedrobust.api.audits import Audited
from fedrobust.auditing.leaks import Leak, LeakReport, Step, View, measure_leaks, plant_candidates
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.errors import InputError
from fedrobust.federation.rounds import RecordedRound
from fedrobust.hiding.merging import HiddenUpdates
from fedrobust.hiding.sketches import Sketcher
from fedrobust.ledger.history import History
from fedrobust.ledger.stored_settings import stored_scenario
from fedrobust.lora.state_dicts import decode
from fedrobust.lora.vector import Vector
from fedrobust.progress import Progress, silent
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.run_folder import LearnerCache, RunFolder
from fedrobust.simulation.scenario.settings import Scenario, load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare
from fedrobust.simulation.second_server import SimulatedSecondServer

_ONE_MEMBER = {"members.count": 1, "defence.rule": "mean", "defence.review": False}
_NO_EVALUATION = {"evaluation.every": 0, "evaluation.samples": 0, "evaluation.tests": {}}
_ENOUGH_CANDIDATES = 200


def scenario_at(path: Path, overrides: Mapping[str, Any]) -> Scenario:
    """Return the scenario to train, with evaluation off.

    ``path`` is a scenario file, a simulation's run folder, or the data file of a lone member.
    """
    if path.suffix.lower() == ".toml":
        return load_scenario(path, _NO_EVALUATION | dict(overrides))
    history = History.find(path)
    if history is None:
        return load_scenario(_ONE_MEMBER | _NO_EVALUATION | {"data.train": str(path)}, overrides)
    if history.roster:
        raise InputError(
            f"{path} is a deployed run, which cannot be trained again. Name your data file, and "
            "give the run's settings with --set."
        )
    return load_scenario(stored_scenario(history.start), _NO_EVALUATION | dict(overrides))


def audit_leaks(scenario: Scenario, seed: int = 0, progress: Progress = silent) -> LeakReport:
    """Train the scenario with planted rows, and report what leaks.

    The run is then deleted. It has a privacy account of its own, so no real budget is spent.
    """
    setup = prepare(scenario)
    scenario = setup.scenario
    member = _member_to_measure(setup)
    progress("Loading the model", 0, 1)
    learners = LearnerCache()
    learner = learners(scenario)

    rng = seeds.generator(seed, "leaks")
    rows, candidate_sets = plant_candidates(
        setup.datasets.rows[member], learner.encoder.tokenizer, rng
    )
    datasets = replace(setup.datasets, rows=setup.datasets.rows | {member: rows})
    setup = replace(setup, datasets=datasets)

    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with closing(RunFolder(setup, folder, progress, learners)) as run:
            while run.rounds_done < scenario.rounds:
                run.step(setup.rule)
        history = History.read(folder)
        audited = Audited(folder, history)
        first_and_last = (audited.version(history.start.model), audited.version(history.model))
        views: dict[View, list[Step]] = {"shared adapter": [first_and_last]}
        if scenario.privacy.hide_updates:
            views |= _hidden_views(member, audited, SimulatedSecondServer(history, scenario.seed))
        else:
            views["updates"] = _updates_from(member, audited)
        members = SimulatedMembers(scenario, datasets, learner, setup.sampler, folder)
        privacy_spent = members.privacy_spent(())

    progress("Scoring", 0, 1)
    scorer = LogProbScorer(learner)
    delta = scenario.privacy.delta
    leaks: list[Leak] = []
    for candidates in candidate_sets:
        leaks += measure_leaks(scorer, candidates, views, delta)

    notes = []
    if len(candidate_sets[0].rows) < _ENOUGH_CANDIDATES:
        notes.append(
            f"Under {_ENOUGH_CANDIDATES} candidates, 1% false positives means none, and the bound "
            "is weak."
        )
    if scenario.privacy.hide_updates:
        notes.append(
            "The coordinator sees each merge and the sketches. The second server sees neither. "
            "The updates are for comparison: only the two servers together could read them."
        )
    claimed = privacy_spent[member].epsilon if member in privacy_spent else None
    return LeakReport(
        member=member,
        claimed=claimed,
        delta=delta,
        leaks=leaks,
        notes=notes,
        hides_updates=scenario.privacy.hide_updates,
    )


def _member_to_measure(setup: Setup) -> str:
    """Choose the honest member with the most rows, among those that use DP-SGD if any does."""
    scenario = setup.scenario
    rows_by_member = setup.datasets.rows
    has_preferences = any(row.is_preference for rows in rows_by_member.values() for row in rows)
    if scenario.agent.environments or has_preferences:
        raise InputError(
            "Leaks are measured on rows with one answer, not on agents or preferences."
        )
    reviewers = scenario.members.reviewers_only
    trainers = [name for name in setup.datasets.honest if name not in reviewers]
    dp_trainers = [name for name in trainers if scenario.privacy.covers(name)]
    candidates = dp_trainers if dp_trainers else trainers  # prefer a member with an ε to test
    return max(candidates, key=lambda name: len(rows_by_member[name]))


def _updates_from(member: str, audited: Audited) -> list[Step]:
    """Return the adapter before and after each of a member's turns of training."""
    return [updates[member] for _, updates in audited.rounds() if member in updates]


def _hidden_views(
    member: str, audited: Audited, second_server: SimulatedSecondServer
) -> dict[View, list[Step]]:
    """Return what the coordinator can see of a member's hidden updates, and the updates too."""
    history = audited.history
    assert history is not None, "the run has just been made"
    views: dict[View, list[Step]] = {"each merge": [], "sketches": [], "updates": []}
    for record in history.rounds:
        if record.kept or member not in record.updates:
            continue
        recorded = RecordedRound.stored(history, record.number)
        assert recorded.hidden is not None, "the run hides its updates"
        origin = Origin(
            decode(recorded.model), history.start.scale, flat=recorded.pipeline.rule.flat
        )
        before = audited.version(history.model_at(record.number - 1))
        guess = _guess_from_sketch(recorded.hidden, member, record.seed)
        update = second_server.unmask(recorded.hidden, member)
        views["each merge"].append((before, audited.version(record.unrounded or record.model)))
        views["sketches"].append((before, {**before, **origin.after(guess)}))
        views["updates"].append((before, {**before, **origin.after(update)}))
    return views


def _guess_from_sketch(hidden: HiddenUpdates, member: str, seed: int) -> Vector:
    """The step that the member's sketch points to, at the length of its real step."""
    direction = Sketcher(seed, hidden.turn.size).best_guess(hidden.sketches[member])
    length = hidden.commitments[member].length
    return hidden.coordinates.step(direction * length / (np.linalg.norm(direction) or 1))
