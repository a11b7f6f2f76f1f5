"""Score each version of the shared adapter on a member's held-out rows, or its held-out tasks."""

from dataclasses import replace
from functools import cached_property
from statistics import fmean

from fedrobust.agents.worker import RolloutWorker
from fedrobust.ledger.setbacks import describe_setback
from fedrobust.member.session import MemberSession
from fedrobust.member.tasks import Task
from fedrobust.progress import Log
from fedrobust.runtimes.protocol import EvalMetrics
from fedrobust.training.evaluation import Evaluator, Score


class HeldOutScorer:
    """Scores adapters and logs the results, from which the member's report is made.

    With a ``rollout_worker``, the accuracy is the share of held-out tasks that the agent solves.
    """

    def __init__(
        self, member: MemberSession, rollout_worker: RolloutWorker | None, log: Log
    ) -> None:
        self._training = member.training
        self._test_rows = member.data.test
        self._rollout_worker = rollout_worker
        self._log = log
        self._success_by_version: dict[int, float] = {}

    def score(self, task: Task) -> EvalMetrics | None:
        """Score the adapter that a task starts from. Return None if nothing is held out."""
        if not self._test_rows and not self._rollout_worker:
            return None
        adapter = {**self._training.frozen, **task.start}
        score = self._evaluator.score(adapter) if self._test_rows else Score(loss=None, accuracy=0)
        if self._rollout_worker:
            successes = self._rollout_worker.successes(adapter)
            score = replace(score, accuracy=fmean(successes))
            self._notice_setback(task.round - 1, successes)

        figures = EvalMetrics(
            loss=score.loss, accuracy=score.accuracy, preference_accuracy=score.preference_accuracy
        )
        self._log_figures(figures, version=task.round - 1)
        return figures

    def _notice_setback(self, version: int, successes: list[bool]) -> None:
        self._success_by_version[version] = fmean(successes)
        if setback := describe_setback(self._success_by_version, version, len(successes)):
            self._log("warning", setback)

    @cached_property
    def _evaluator(self) -> Evaluator:
        training = self._training
        return Evaluator(training.learner, self._test_rows)

    def _log_figures(self, figures: EvalMetrics, version: int) -> None:
        fields = {"loss": figures.loss, "accuracy": figures.accuracy}
        if figures.preference_accuracy is not None:
            fields["preference_accuracy"] = figures.preference_accuracy
            result = f"agrees with {figures.preference_accuracy:.0%} of the held-out preferences"
        elif self._rollout_worker:
            result = f"solves {figures.accuracy:.0%} of the held-out tasks"
        else:
            result = f"matches {figures.accuracy:.0%} of the held-out rows"
        self._log("evaluated", f"Version {version} {result}.", version=version, **fields)
