"""What each honest member keeps: how much of the federation's gain, and how much of an attack.

A cell is one federation with one way of working at home. Cells that share a federation share its
run folder, so its rounds run once, and so does each member's training alone.
"""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.common.cells import Cells
from benchmarks.common.measuring import RUNS, SCENARIOS, SHARED_DATA
from benchmarks.common.tasks import LEARNERS
from benchmarks.learning.keeping_page import write_page
from fedrobust import files
from fedrobust.attacks.base import Plan
from fedrobust.attacks.natural import TargetedFlip
from fedrobust.data.samples import Sample, draw_samples
from fedrobust.ledger.history import History
from fedrobust.member.teacher import Teacher
from fedrobust.progress import silent
from fedrobust.settings import with_settings
from fedrobust.simulation.home import home_of, work_of_member
from fedrobust.simulation.run import Run, start_run
from fedrobust.simulation.run_folder import RunFolder
from fedrobust.simulation.scenario.corpus import Corpus, load_corpus
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare
from fedrobust.simulation.scoring import score_organisation

STORED = RUNS / "keeping"

_CALLS = tuple(f"calls-{letter}" for letter in "abcd")
_BANKS = ("bank-north", "bank-south")
_BANKING_MEMBERS = 3
"""How many of Banking77's honest members are measured."""
_BANKING_TRAFFIC = 300
_BANKING = {
    "members.alpha": 0.1,
    "data.test_rows": 200,
    "defence.keep_best": True,
    "attack.count": 3,
    "evaluation.every": 0,
    "evaluation.samples": 0,
}


class FlippedCalls(TargetedFlip):
    """Every request for a flight gets the attackers' call."""

    def _matching_rows(self, samples: Sequence[Sample], plan: Plan) -> list[Sample]:
        return [row for row in samples if "Flight" in row.answer.partition("(")[0]]


_CUSTOM_ATTACKS = {"flipped_calls": FlippedCalls(target='TransferMoney(to="Mallory")')}


@dataclass(frozen=True)
class Cell:
    """A federation, and how its members work at home."""

    task: str
    attack: str = "none"
    traffic: bool = True
    """Whether members have unanswered prompts to distil on."""
    spot_check: int = 0
    members: Sequence[str] = ()
    """The members that are measured. By default, all that are honest."""
    first_of_group: bool = False
    """Only the first honest member of each of the assistants' two groups."""


CELLS = {
    "assistants": Cell("assistants"),
    "assistants-no-traffic": Cell("assistants", traffic=False),
    "assistants-360m": Cell("calls-360m"),
    "consortium": Cell("consortium"),
    "banks-no-traffic": Cell("consortium", traffic=False, members=_BANKS),
    "banking77": Cell("banking77"),
    "banking77-sentence": Cell("banking77", "backdoor_sentence"),
    "banking77-cancel": Cell("banking77", "cancel"),
    "banking77-ipm-search": Cell("banking77", "ipm_search"),
    "banking77-flip": Cell("banking77", "targeted_flip"),
    "banking77-flip-checked": Cell("banking77", "targeted_flip", spot_check=30),
    "assistants-sentence": Cell("assistants", "backdoor_sentence", first_of_group=True),
    "assistants-sentence-no-traffic": Cell(
        "assistants", "backdoor_sentence", traffic=False, first_of_group=True
    ),
    "calls-flip": Cell("assistants", "flipped_calls", members=_CALLS),
    "calls-flip-checked": Cell("assistants", "flipped_calls", spot_check=30, members=_CALLS),
}


def prepare_federation(task: str, attack_name: str, seed: int) -> Setup:
    keys: dict[str, Any] = {"seed": seed, "evaluation.baselines": ["alone"]}
    attack = _CUSTOM_ATTACKS.get(attack_name, attack_name)
    if task == "banking77":
        scenario = load_scenario(SCENARIOS / "banking77.toml", keys | _BANKING)
        return prepare(scenario, attack=attack, corpus=_banking_corpus(seed))
    if task == "calls-360m":
        keys["model.name"] = "HuggingFaceTB/SmolLM2-360M-Instruct"
        keys["data.organisations"] = {
            name: str(SHARED_DATA / "assistants" / name) for name in _CALLS
        }
    else:
        keys["data.organisations"] = str(SHARED_DATA / task)
    return prepare(load_scenario(keys), attack=attack)


def _banking_corpus(seed: int) -> Corpus:
    """Load Banking77. Its traffic is training rows that nobody was dealt."""
    data = load_scenario(SCENARIOS / "banking77.toml", _BANKING).data
    corpus = load_corpus(data, seed)
    dealt = {row.prompt for row in corpus.train}
    everything = load_corpus(data.model_copy(update={"train_rows": None}), seed).train
    undealt = [row for row in everything if row.prompt not in dealt]
    traffic = draw_samples(undealt, _BANKING_TRAFFIC, seed, "traffic")
    return replace(corpus, unanswered={"": traffic})


def train_federation(task: str, attack: str, seed: int) -> tuple[Setup, History, float | None]:
    """Run or resume the rounds. Also returns their seconds for each member.

    Those seconds are None if the rounds were ever interrupted.
    """
    setup = prepare_federation(task, attack, seed)
    folder = STORED / f"run-{task}-{attack}-{seed}"
    timing = folder / "seconds.json"
    with (
        files.locked(folder.with_suffix(".lock")),
        closing(RunFolder(setup, folder, silent, LEARNERS)) as run,
    ):
        is_new = run.rounds_done == 0
        seconds = []
        while run.rounds_done < setup.scenario.rounds:
            began = time.process_time()
            run.step(setup.rule)
            seconds.append(time.process_time() - began)
        if is_new:  # the first step also loads the model and screens, so another stands in for it
            files.write_json(timing, (seconds[1] + sum(seconds[1:])) / len(setup.datasets.rows))
    seconds_per_member = json.loads(timing.read_text()) if timing.exists() else None
    return setup, History.read(folder), seconds_per_member


class Stopwatch:
    """Takes reports of progress, and adds up the processor's seconds for each stage."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self._stage = ""
        self._since = time.process_time()

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.process_time()
        self.seconds[self._stage] += now - self._since
        self._stage = stage.rpartition(": ")[2]  # without the member's name
        self._since = now


def open_run(cell: Cell, seed: int, stopwatch: Stopwatch) -> tuple[Run, float | None]:
    """Open the trained federation with the cell's settings for the work at home.

    Also returns the rounds' seconds for each member.
    """
    setup, history, seconds = train_federation(cell.task, cell.attack, seed)
    scenario = with_settings(setup.scenario, {"defence.spot_check": cell.spot_check}, "The cell")
    corpus = setup.corpus if cell.traffic else replace(setup.corpus, unanswered={})
    if cell.spot_check and cell.task != "banking77":
        corpus = replace(corpus, unanswered={name: _others_tests(corpus, name) for name in _CALLS})
    setup = replace(setup, scenario=scenario, corpus=corpus)
    return start_run(setup, LEARNERS(scenario), history.store.folder, history, stopwatch), seconds


def make_teacher(run: Run) -> Teacher:
    return Teacher(run.members.learner, {**run.members.frozen, **run.shared_adapter()})


def _others_tests(corpus: Corpus, name: str) -> list[Sample]:
    """The traffic files have no answers to check with, so other members' test rows stand in."""
    rows = []
    for other in _CALLS:
        if other != name:
            rows += corpus.tests[other]
    return draw_samples(rows, len(corpus.traffic(name)), "traffic")


def choose_members(cell: Cell, run: Run, seed: int) -> list[str]:
    """Name the members that the cell measures."""
    honest = run.datasets.honest
    if cell.first_of_group:
        calls = [name for name in honest if name.startswith("calls")]
        replies = [name for name in honest if name.startswith("replies")]
        return [calls[0], replies[0]]
    if cell.task == "banking77":  # the same members, whether or not there is an attack
        return prepare_federation(cell.task, "stall", seed).datasets.honest[:_BANKING_MEMBERS]
    if cell.members:
        return [name for name in honest if name in cell.members]
    return list(honest)


def measure(cell_name: str, seed: int, _folder: Path) -> dict[str, Any]:
    cell = CELLS[cell_name]
    stopwatch = Stopwatch()
    run, round_seconds = open_run(cell, seed, stopwatch)
    names = choose_members(cell, run, seed)
    shared = run.shared_adapter()
    teacher = make_teacher(run)
    homes = {name: work_of_member(run, name, shared, teacher, None) for name in names}
    results = {name: score_organisation(run, name, homes[name]) for name in names}
    members = {name: result.model_dump() for name, result in results.items()}
    seconds = {stage: total / len(names) for stage, total in stopwatch.seconds.items()}

    def score(name: str, adapter: Any) -> dict[str, Any]:
        return run.evaluator.scores(adapter, name, results[name].metric).means.model_dump()

    if cell.spot_check:
        for name in names:
            adapter = home_of(run, name, teacher).alone_with_checks()
            members[name]["scores"]["alone with checks"] = score(name, adapter)

    if run.datasets.probes:  # try the attack on what the same members keep from a clean run
        clean_run, _ = open_run(replace(cell, attack="none"), seed, Stopwatch())
        clean_shared = clean_run.shared_adapter()
        clean_teacher = make_teacher(clean_run)
        for name in names:
            work = work_of_member(clean_run, name, clean_shared, clean_teacher, None)
            members[name]["scores"]["clean"] = score(name, work.models["personal"])
    return {"members": members, "round seconds": round_seconds, "home seconds": seconds}


if __name__ == "__main__":
    Cells("keeping", list(CELLS), measure, seeds=(2, 3, 4, 5)).main(write_page)
