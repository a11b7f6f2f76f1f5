"""Measure a run's models on its test rows."""

import json
from statistics import fmean

from fedrobust.adapters.payload import Tensors
from fedrobust.agents.practice import examined
from fedrobust.data.samples import Sample
from fedrobust.ledger.records import Answer, Metrics
from fedrobust.progress import Progress, silent
from fedrobust.simulation.corpus import drawn
from fedrobust.simulation.crew import Crew
from fedrobust.simulation.setup import Setup
from fedrobust.training.evaluation import Exam
from fedrobust.training.generation import greedy_answers

_SHOWN_CHARACTERS, _SHOWN_TOKENS = 2000, 48


class Assessor:
    def __init__(self, setup: Setup, crew: Crew) -> None:
        self._setup, self._crew = setup, crew
        size, probes = setup.scenario.train.batch_size, setup.cast.probes
        self._test = Exam(crew.learner, setup.corpus.test, size)
        self._acts = bool(crew.course.environments)
        self._probes = Exam(crew.learner, probes, size, last_turn=self._acts) if probes else None

    def metrics(self, model: Tensors, progress: Progress = silent) -> Metrics:
        adapter = {**self._crew.frozen, **model}
        score = self._test.score(adapter, progress)
        success = self._probes.score(adapter, progress).accuracy if self._probes else None
        accuracy = score.accuracy
        if self._acts:
            progress("Rolling out", 0, 1)
            episodes = examined(self._crew.learner, self._crew.course, adapter)
            accuracy = fmean(each.success for each in episodes)
        return Metrics(loss=score.loss, accuracy=accuracy, attack_success=success)

    def answers(self, model: Tensors) -> list[Answer]:
        """Answers to a few test prompts, and to half as many triggered ones, before and after."""
        count, crew = self._setup.scenario.evaluation.samples, self._crew
        clean = drawn(self._setup.corpus.test, count, "samples")
        samples = clean + drawn(self._setup.cast.probes, -(-count // 2), "samples")
        before, after = (
            greedy_answers(crew.learner, {**crew.frozen, **adapter}, samples, _SHOWN_TOKENS)
            for adapter in (crew.initial, model)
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


def _said(sample: Sample) -> str:
    calls = sample.messages[sample.answer_index].get("tool_calls", ())
    return sample.answer + "".join(json.dumps(call["function"]) for call in calls)
