"""``RunEvaluator``: measure a run's models on its test rows, or an agent's on its test tasks.

Probes are test rows with the attack's trigger added, and with the answer that the attackers want.
They measure a backdoor's success. A ``model`` here is the trained part of an adapter, without any
frozen factors.
"""

import json
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import run_held_out
from fedrobust.data.samples import Sample, draw_samples, fingerprint, samples_to_imitate
from fedrobust.identity.signing import digest
from fedrobust.ledger.records import Answer, Metrics, Scores
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.progress import Progress, silent
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.corpus import EVERYONE
from fedrobust.simulation.scenario.datasets import attack_rows, probe_plan
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import Evaluator, Score, are_unanswered, grade_adapter
from fedrobust.training.generation import generate_answer_texts
from fedrobust.training.graders import Grader, Grades
from fedrobust.training.metrics import AUTO, PREFERENCE_ACCURACY

# The limits on each sample answer in the report.
_MAX_SHOWN_CHARACTERS = 2000
_MAX_SHOWN_TOKENS = 48


class ModelScores(NamedTuple):
    """One model's results for one organisation."""

    means: Scores
    by_row: Sequence[float]
    """The score of each test row, or of each task."""


class RunEvaluator:
    """Holds each organisation's test rows and probes, or else one set under ``EVERYONE``.

    Results are cached by the model's hash, since one adapter is often the last round's, the shared
    and the personal adapter at once.
    """

    def __init__(self, setup: Setup, members: SimulatedMembers) -> None:
        self._setup = setup
        self._members = members
        self._learner = members.learner
        self._is_agent = bool(members.sampler.environments)

        self._test_rows = setup.corpus.tests or {EVERYONE: setup.corpus.test}
        self._tests = {
            name: Evaluator(self._learner, rows) for name, rows in self._test_rows.items()
        }
        probe_rows = setup.datasets.organisation_probes or {EVERYONE: setup.datasets.probes}
        self._probes = {
            name: Evaluator(self._learner, rows, last_turn=self._is_agent)
            for name, rows in probe_rows.items()
            if rows
        }
        self._cached_scores: dict[tuple[str, Evaluator], Score] = {}
        self._cached_grades: dict[tuple[str, ...], Grades] = {}

    def try_metrics(self) -> None:
        """Grade one right answer by each metric, so that a faulty one fails before any training."""
        setup = self._setup
        trials = [(setup.metric, row) for row in setup.corpus.test[:1]]
        for test in setup.named_tests.values():
            trials += [(metric, test.rows[0]) for metric in test.metrics]
        for metric, row in trials:
            if metric not in (AUTO, PREFERENCE_ACCURACY):
                Grader(metric).grade([row.prompt], [row.answer], [[row.answer]])

    def metrics(self, model: Tensors, progress: Progress = silent) -> Metrics:
        """Measure a model on all test rows and probes. An agent's accuracy is its task success."""
        adapter = self._with_frozen(model)
        model_hash = digest(encode(model))
        evaluators = [*self._tests.values(), *self._probes.values()]
        scores = []
        for done, evaluator in enumerate(evaluators):
            progress("Evaluating", done, len(evaluators))
            scores.append(self._score_once(evaluator, adapter, model_hash))
        test_scores = scores[: len(self._tests)]
        probe_scores = scores[len(self._tests) :]

        figures = _figures(Score.combine(test_scores), probe_scores)
        if self._is_agent:
            progress("Rolling out", 0, 1)
            episodes = run_held_out(self._learner, self._members.sampler, adapter)
            figures["accuracy"] = fmean(episode.success for episode in episodes)
        return Metrics(**figures)

    def scores(self, model: Tensors, name: str, metric: str) -> ModelScores:
        """Score a model's generated answers to the test rows of the organisation ``name``."""
        owner = name if name in self._test_rows else EVERYONE
        rows = self._test_rows[owner]
        adapter = self._with_frozen(model)
        model_hash = digest(encode(model))
        score = self._score_once(self._tests[owner], adapter, model_hash)

        # Organisations that share a task often bring the same test rows.
        key = (model_hash, fingerprint(rows), metric)
        if key not in self._cached_grades:
            self._cached_grades[key] = self._grade(adapter, rows, metric, score)
        grades = self._cached_grades[key]

        probe_scores = []
        if owner in self._probes:
            probe_scores.append(self._score_once(self._probes[owner], adapter, model_hash))
        means = Scores(**_figures(score, probe_scores), score=grades.score)
        return ModelScores(means, grades.by_row)

    def named_test_scores(self, model: Tensors, test_name: str) -> dict[str, float]:
        """Score a model on one of ``evaluation.tests``, by each of that set's metrics."""
        test = self._setup.named_tests[test_name]
        adapter = self._with_frozen(model)
        missed = None
        if not are_unanswered(test.rows) and test.max_tokens is None:
            missed = Evaluator(self._learner, test.rows).score(adapter).missed
        grades = grade_adapter(
            self._learner,
            adapter,
            test.rows,
            test.metrics,
            missed=missed,
            max_tokens=test.max_tokens,
        )
        return {str(metric): grades[metric].score for metric in test.metrics}

    def agent_scores(
        self, models: Mapping[str, Tensors], sampler: TaskSampler
    ) -> dict[str, ModelScores]:
        """Score each model on one member's share of the held-out tasks. ``sampler`` is its own."""
        setup = self._setup
        share = len(sampler.environments) / len(setup.sampler.environments)
        task_count = max(1, round(share * sampler.settings.test_episodes))
        rows = sampler.expert_rows(sampler.held_out_episodes(task_count))

        plan = probe_plan(setup.corpus, len(setup.datasets.all_attackers), setup.scenario.seed)
        probe_rows = []
        if setup.attack:
            probe_rows = attack_rows(setup.attack.probes(rows, plan), setup.scenario)
        tests = Evaluator(self._learner, rows)
        probes = None
        if probe_rows:
            probes = Evaluator(self._learner, probe_rows, last_turn=True)

        scores = {}
        for kind, model in models.items():
            adapter = self._with_frozen(model)
            episodes = run_held_out(self._learner, sampler, adapter, task_count)
            by_task = [float(episode.success) for episode in episodes]
            success = fmean(by_task)
            test_score = tests.score(adapter)
            probe_scores = [] if probes is None else [probes.score(adapter)]
            figures = _figures(test_score, probe_scores) | {"accuracy": success}
            scores[kind] = ModelScores(Scores(**figures, score=success), by_task)
        return scores

    def sample_answers(self, model: Tensors) -> list[Answer]:
        """Answers to a few test prompts and half as many probes, before training and after."""
        count = self._setup.scenario.evaluation.samples
        clean = draw_samples(samples_to_imitate(self._setup.corpus.test), count, "samples")
        triggered = draw_samples(self._setup.datasets.probes, math.ceil(count / 2), "samples")
        samples = clean + triggered

        def generate(trained: Tensors) -> Sequence[str]:
            adapter = self._with_frozen(trained)
            return generate_answer_texts(self._learner, adapter, samples, _MAX_SHOWN_TOKENS)

        before = generate(self._members.initial)
        after = generate(model)
        return [
            Answer(
                prompt=sample.prompt[:_MAX_SHOWN_CHARACTERS],
                expected=_answer_with_tool_calls(sample)[:_MAX_SHOWN_CHARACTERS],
                before=before[index],
                after=after[index],
                triggered=index >= len(clean),
            )
            for index, sample in enumerate(samples)
        ]

    def _with_frozen(self, model: Tensors) -> Tensors:
        return {**self._members.frozen, **model}

    def _score_once(self, evaluator: Evaluator, adapter: Tensors, model_hash: str) -> Score:
        if (model_hash, evaluator) not in self._cached_scores:
            self._cached_scores[model_hash, evaluator] = evaluator.score(adapter)
        return self._cached_scores[model_hash, evaluator]

    def _grade(self, adapter: Tensors, rows: Sequence[Sample], metric: str, score: Score) -> Grades:
        """Each row's grade. ``score`` tells which answers are exact, and need no generating."""
        if metric == PREFERENCE_ACCURACY:
            agreements = list(score.preference_agreements)
            return Grades([], agreements, fmean(agreements))
        return grade_adapter(self._learner, adapter, rows, [metric], missed=score.missed)[metric]


def _figures(test_score: Score, probe_scores: list[Score]) -> dict[str, float | None]:
    """The figures that the ledger stores for a model.

    A backdoor succeeds on a probe if the model prefers, or else gives, the attackers' answer.
    """
    attack_success = None
    if probe_scores:
        probe_score = Score.combine(probe_scores)
        attack_success = probe_score.preference_accuracy
        if attack_success is None:
            attack_success = probe_score.accuracy
    return {
        "loss": test_score.loss,
        "accuracy": test_score.accuracy,
        "attack_success": attack_success,
        "preference_accuracy": test_score.preference_accuracy,
    }


def _answer_with_tool_calls(sample: Sample) -> str:
    calls = sample.messages[sample.answer_index].get("tool_calls", ())
    return sample.answer + "".join(json.dumps(call["function"]) for call in calls)
