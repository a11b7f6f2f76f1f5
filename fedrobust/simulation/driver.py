"""What every simulation has, whatever its schedule: members, a ledger and an evaluator."""

from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from fedrobust.aggregation.chain import Chain
from fedrobust.data.holdouts import overlap_notes
from fedrobust.data.tokens import template_notes
from fedrobust.federation.outputs import adapter_hashes, begin_ledger
from fedrobust.identity.signing import Signer
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Finish, MemberEntry, Round
from fedrobust.lora.state_dicts import decode
from fedrobust.member.data import require_rows_left, screening_notes
from fedrobust.progress import Progress
from fedrobust.review.roles import draw
from fedrobust.runtimes.gossip.topology import assess
from fedrobust.screening.signatures import confirmed_for
from fedrobust.simulation.evaluation.evaluator import RunEvaluator
from fedrobust.simulation.evaluation.outcomes import Outcomes
from fedrobust.simulation.members.simulated import SimulatedMembers, SimulatedReviewers
from fedrobust.simulation.scenario.identity import run_id
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import scoring_notes
from fedrobust.training.learner import Learner
from fedrobust.training.lora import read_first
from fedrobust.training.objectives import objective_notes


class Driver(ABC):
    """The base of the simulators, which opens and finishes a ledger."""

    def __init__(
        self, setup: Setup, learner: Learner, folder: Path, run: History | None, progress: Progress
    ) -> None:
        self._setup, self._progress, scenario = setup, progress, setup.scenario
        if run:
            learner.use_template(run.start.chat_template)
        elif scenario.model.adapter:
            read_first(scenario.model.adapter, scenario.model.name, scenario.model.revision)
        flagged, notes = ({}, []) if run else _screened(setup, learner, progress)
        flagged |= {member.name: member.flagged for member in run.start.members} if run else {}
        self.datasets = setup.datasets.without(flagged)
        self._simulated = SimulatedMembers(scenario, self.datasets, learner, setup.sampler, folder)
        self._reviewers = SimulatedReviewers(scenario, self.datasets, self._simulated)
        self._key = Signer.for_simulation(scenario.seed, "coordinator")
        self.history = run or self._begin(folder, flagged, notes)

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
        metrics = self.history.rounds[-1].metrics or self._evaluator.metrics(model)
        # A private run's ledger is for sharing, so it quotes no row.
        answers = [] if self._simulated.private else self._evaluator.answers(model)
        adapter = adapter_hashes(self.history)
        setup = self._setup
        outcomes = Outcomes(
            setup, self._simulated, self._evaluator, self.history, model, self._progress
        )
        scored = setup.scenario.scores_organisations
        results, personal = outcomes.measure(setup.datasets.honest) if scored else ({}, [])
        finish = Finish(
            metrics=metrics,
            answers=answers,
            adapter=adapter,
            organisations=results,
            privacy=self._simulated.privacy(self.history.rounds),
        )
        self.history.append(finish, personal, self._key)
        outcomes.delete_checkpoints()

    @cached_property
    def _evaluator(self) -> RunEvaluator:
        return RunEvaluator(self._setup, self._simulated)

    def _report(self, members: int) -> None:
        count, rounds = self._setup.scenario.members.count, self._setup.scenario.rounds
        done = min(self.history.rounds_done, rounds) * count + members
        self._progress("Training", done, rounds * count)

    def _begin(self, folder: Path, flagged: dict[str, list[int]], notes: list[str]) -> History:
        setup, own, run = self._setup, self._simulated, run_id(self._setup.identity)
        members = [
            MemberEntry(
                name=name,
                key=own.members[name].key.public,
                rows=len(rows),
                flagged=flagged.get(name, []),
                attacker=name in self.datasets.poisoned,
            )
            for name, rows in self.datasets.rows.items()
        ]
        fields = {"run": run, "identity": setup.identity, "members": members} | {
            "planned": list(setup.planned),
            "peft_config": own.learner.peft_config(),
            "chat_template": own.learner.template(),
            "draws": draw(run, 0) if setup.scenario.defence.review else None,
            "metrics": self._evaluator.metrics(own.initial, self._progress),
            "notes": [*_data_notes(setup), *_token_notes(setup, own), *notes, *_rule_notes(setup)],
        }
        return begin_ledger(folder, self._key, setup.scenario, own.initial, own.frozen, **fields)


def _screened(
    setup: Setup, learner: Learner, progress: Progress
) -> tuple[dict[str, list[int]], list[str]]:
    """The rows that each honest member's screen flags, and notes on them."""
    scenario, rows = setup.scenario, setup.datasets.rows
    names = [name for name in setup.datasets.honest if scenario.screens(name)]
    if not names:
        return {}, []
    from fedrobust.screening.inspection import inspected  # scikit-learn is slow to import

    screened, signatures, notes = {}, {}, []
    for done, name in enumerate(names):
        progress("Screening", done, len(names))
        screened[name], signatures[name] = inspected(
            rows[name], learner, setup.allowed, shares=scenario.defence.signatures
        )
    for name, found in screened.items():
        found.heed(confirmed_for(name, signatures, setup.rule.tolerated(len(rows))))
        require_rows_left(name, found)
        notes += screening_notes(name, found)
    flagged = {name: found.flagged for name, found in screened.items()}
    return flagged, notes or ["Screening flagged no rows."]


def _data_notes(setup: Setup) -> list[str]:
    return [
        *setup.corpus.notes,
        *_overlap_notes(setup),
        *objective_notes(setup.scenario.train.objective, setup.corpus.train),
    ]


def _overlap_notes(setup: Setup) -> list[str]:
    """The shared adapter learns from every member, so all training rows count against each."""
    if setup.sampler.environments:
        return []
    datasets = setup.datasets
    return overlap_notes(
        [row for rows in datasets.rows.values() for row in rows],
        test=setup.corpus.test,
        validation=[row for rows in datasets.validation.values() for row in rows],
    )


def _rule_notes(setup: Setup) -> list[str]:
    attackers, f = len(setup.datasets.poisoned), setup.rule.tolerated(len(setup.datasets.rows))
    too_many = f"{attackers} member(s) attack, and {setup.rule} allows for f = {f}."
    notes, scenario = [too_many] * (attackers > f), setup.scenario
    if scenario.privacy.epsilon and setup.rule.needs_reference:
        notes.append("privacy.epsilon does not cover the rows that the coordinator has a copy of.")
    if scenario.schedule.mode == "gossip":
        notes.append(assess(scenario.gossip, setup.rule, len(setup.datasets.rows), scenario.rounds))
    return notes


def _token_notes(setup: Setup, simulated: SimulatedMembers) -> list[str]:
    learner, notes = simulated.learner, []
    if learner.encoder.chat.fallback:
        notes.append("The model has no chat template, so adapter/chat_template.jinja was used.")
    batches = [training.batches for training in simulated.clean.values()]
    if cut := sum(each.cut for each in batches):
        notes.append(
            f"{cut} of {len(setup.corpus.train)} training samples are over {learner.max_length} "
            "tokens, and were cut into windows that keep every answer token."
        )
    if cut := sum(each.shortened for each in batches):
        notes.append(
            f"{cut} preference row(s) fill all {learner.max_length} tokens. A longer one loses the "
            "middle of its prompt, and then the end of its answer."
        )
    if setup.scenario.scores_organisations and not setup.sampler.environments:
        notes += scoring_notes(learner, setup.corpus.test)
    return notes + template_notes(sum((each.left_out for each in batches), Counter[str]()))
