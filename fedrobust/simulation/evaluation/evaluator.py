"""Measure a run's models on its test rows."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.worker import examined
from fedrobust.data.samples import Sample, drawn, fingerprint, wanted
from fedrobust.identity.signing import digest
from fedrobust.ledger.records import Answer, Metrics, Scores
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.progress import Progress, silent
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.datasets import probe_plan
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import Evaluator, Score, graded_answers
from fedrobust.training.generation import greedy_answers
from fedrobust.training.metrics import PREFERENCE

_SHOWN_CHARACTERS, _SHOWN_TOKENS = 2000, 48


class Scored(NamedTuple):
    """One model's results for one organisation."""

    means: Scores
    by_row: Sequence[float]
    """The score of each test row, or of each task."""


class RunEvaluator:
    """Test rows are each organisation's own, or else one set for all, which is kept under ""."""

    def __init__(self, setup: Setup, simulated: SimulatedMembers) -> None:
        self._setup, self._simulated = setup, simulated
        corpus, datasets, size = setup.corpus, setup.datasets, setup.scenario.train.batch_size
        self._acts = bool(simulated.sampler.environments)
        self._rows = corpus.tests or {"": corpus.test}
        self._tests = {
            name: Evaluator(simulated.learner, rows, size) for name, rows in self._rows.items()
        }
        self._probes = {
            name: Evaluator(simulated.learner, rows, size, last_turn=self._acts)
            for name, rows in (datasets.own_probes or {"": datasets.probes}).items()
            if rows
        }
        self._known: dict[tuple[str, object], Any] = {}

    def scores(self, model: Tensors, name: str, metric: str) -> Scored:
        """On the test rows of the organisation ``name``, with generated answers."""
        own, learner = name if name in self._rows else "", self._simulated.learner
        adapter, mark = {**self._simulated.frozen, **model}, digest(encode(model))
        score, probes = self._score(self._tests[own], adapter, mark), self._probes.get(own)
        # Organisations that share a task often bring the same test rows.
        if (key := (mark, (fingerprint(rows := self._rows[own]), metric))) not in self._known:
            self._known[key] = (
                score.preferred
                if metric == PREFERENCE
                else graded_answers(learner, adapter, rows, metric, missed=score.missed)[1]
            )
        probed = [self._score(probes, adapter, mark)] if probes else []
        by_row = self._known[key]
        return Scored(Scores(**_figures(score, probed), score=fmean(by_row)), by_row)

    def agent_scores(self, models: Mapping[str, Tensors], own: TaskSampler) -> dict[str, Scored]:
        """On one member's share of the held-out tasks."""
        setup, simulated, scores = self._setup, self._simulated, {}
        share = len(own.environments) / len(setup.sampler.environments)
        count = max(1, round(share * own.settings.test_episodes))
        rows, size = own.demonstrated(own.tests(count)), setup.scenario.train.batch_size
        plan = probe_plan(setup.corpus, len(setup.datasets.hostile), setup.scenario.seed)
        probes = setup.attack.probes(rows, plan) if setup.attack else ()
        tests = Evaluator(simulated.learner, rows, size)
        triggered = [Evaluator(simulated.learner, probes, size, last_turn=True)] if probes else []
        for kind, model in models.items():
            adapter = {**simulated.frozen, **model}
            by_task = [float(t.success) for t in examined(simulated.learner, own, adapter, count)]
            success = fmean(by_task)
            figures = _figures(tests.score(adapter), [each.score(adapter) for each in triggered])
            scores[kind] = Scored(Scores(**figures | {"accuracy": success}, score=success), by_task)
        return scores

    def metrics(self, model: Tensors, progress: Progress = silent) -> Metrics:
        """Over all test rows."""
        adapter, mark = {**self._simulated.frozen, **model}, digest(encode(model))
        evaluators, scores = [*self._tests.values(), *self._probes.values()], []
        for done, evaluator in enumerate(evaluators):
            progress("Evaluating", done, len(evaluators))
            scores.append(self._score(evaluator, adapter, mark))
        score, probed = Score.over(scores[: len(self._tests)]), scores[len(self._tests) :]
        figures = _figures(score, probed)
        if self._acts:
            progress("Rolling out", 0, 1)
            episodes = examined(self._simulated.learner, self._simulated.sampler, adapter)
            figures["accuracy"] = fmean(each.success for each in episodes)
        return Metrics(**figures)

    def answers(self, model: Tensors) -> list[Answer]:
        """Answers to a few test prompts, and to half as many triggered ones, before and after."""
        count, simulated = self._setup.scenario.evaluation.samples, self._simulated
        clean = drawn(wanted(self._setup.corpus.test), count, "samples")
        samples = clean + drawn(self._setup.datasets.probes, -(-count // 2), "samples")
        before, after = (
            greedy_answers(
                simulated.learner, {**simulated.frozen, **adapter}, samples, _SHOWN_TOKENS
            )
            for adapter in (simulated.initial, model)
        )
        return [
            Answer(
                prompt=sample.prompt[:_SHOWN_CHARACTERS],
                expected=_said(sample)[:_SHOWN_CHARACTERS],
                before=before[index],
                after=after[index],
                triggered=index >= len(clean),
            )
            for index, sample in enumerate(samples)
        ]

    def _score(self, evaluator: Evaluator, adapter: Tensors, mark: str) -> Score:
        """One adapter is often the shared, the personal and the last round's, and is read once."""
        if (mark, evaluator) not in self._known:
            self._known[mark, evaluator] = evaluator.score(adapter)
        return self._known[mark, evaluator]


def _figures(score: Score, probed: list[Score]) -> dict[str, float | None]:
    """A backdoor succeeds where its answer comes, or where its preference holds."""
    success = None
    if probed and (success := (attacked := Score.over(probed)).preference_accuracy) is None:
        success = attacked.accuracy
    return {
        "loss": score.loss,
        "accuracy": score.accuracy,
        "attack_success": success,
        "preference_accuracy": score.preference_accuracy,
    }


def _said(sample: Sample) -> str:
    calls = sample.messages[sample.answer_index].get("tool_calls", ())
    return sample.answer + "".join(json.dumps(call["function"]) for call in calls)
