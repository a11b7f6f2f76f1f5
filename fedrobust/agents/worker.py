"""``RolloutWorker``: a member tries tasks with the current adapter, and learns from the results.

This is where agents plug into a member, through ``member.rollouts.RolloutSource``. ``lessons.py``
decides which episodes are learnt and which tasks are tried next.

Episodes are stored by the adapter's version, so a round that is repeated does not run them again.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from fedrobust import seeds
from fedrobust.agents import lessons
from fedrobust.agents.context import mask_mistakes
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.episode import Episode
from fedrobust.agents.local import LocalPolicy
from fedrobust.agents.replay import solved_part
from fedrobust.agents.rollouts import Rollouts, run_episodes
from fedrobust.agents.store import TrajectoryStore
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.trajectories import Trajectory
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.learner import Learner

_LOG = logging.getLogger("fedrobust")

TRAJECTORIES_FOLDER = "trajectories"
"""The name of the folder in which a member stores its episodes."""

_AWAITED_SHARE = 0.75
"""The share of a round's episodes that a node waits for. The others end during later rounds."""
_NOTHING_TO_LEARN = (
    "In round %d, no attempt earned more than another at its task, so rewards taught nothing. Let "
    "a near miss earn part of the reward, or give the agent easier tasks or worked examples."
)


class RolloutWorker:
    """Runs one member's episodes, and turns them into training rows."""

    def __init__(
        self, learner: Learner, sampler: TaskSampler, folder: Path, seed: int, *, repeatable: bool
    ) -> None:
        """With ``repeatable``, each round waits for all its episodes, as a simulation must."""
        settings = sampler.settings
        self.sampler = sampler
        self.store = TrajectoryStore(folder)
        self._learner = learner
        self._settings = settings
        self._seed = seed
        self._policy = LocalPolicy(learner, settings, settings.temperature, seed)
        self._rollouts = Rollouts(self._policy, settings.concurrency, lockstep=repeatable)
        self._awaited = math.ceil(settings.episodes * (1 if repeatable else _AWAITED_SHARE))
        self._compares_attempts = settings.group > 1

    def rows(self, adapter: Tensors, version: int, stage: int) -> list[Tokens]:
        """Run episodes with this version of the adapter, and return the rows to learn from.

        ``stage`` is the round's number in the plan. The first few rounds run no episodes.
        """
        settings = self._settings
        if not self._runs_episodes_in(stage):
            return []
        if version not in self.store:
            self.store.write(version, self._run_round(adapter, version))
        if settings.keep:
            oldest_needed = version - settings.max_staleness
            self.store.prune(before=min(oldest_needed, version + 1 - settings.keep))

        rows = []
        for trajectory, advantage in self._choose_lessons(version):
            # Mistakes are trained on only with a negative advantage, which makes them less likely.
            is_penalised = advantage is not None and advantage < 0
            messages = trajectory.messages if is_penalised else mask_mistakes(trajectory.messages)
            for sample in self.sampler.rows(trajectory, messages):
                windows = self._learner.windows(sample)
                rows += [replace(window, advantage=advantage) for window in windows]
        return rows

    def demonstrations(self, teacher: Tensors) -> tuple[list[Sample], int]:
        """Run ``teacher`` on tasks that ``Environment.expert`` has not shown, for distillation.

        Returns:
            The rows of what it did right, and the number of tasks that it did not solve.
        """
        settings = self._settings
        first_task = settings.experts
        numbers = range(
            first_task, first_task + max(settings.experts, settings.episodes * settings.group)
        )
        episodes = [self.sampler.episode(number, variant=None) for number in numbers]
        policy = LocalPolicy(self._learner, settings).with_adapter(teacher)
        trajectories = run_episodes(policy, episodes, settings.concurrency)

        solved = [trajectory for trajectory in trajectories if trajectory.success]
        rows: list[Sample] = []
        for part in self._verified_parts(solved + lessons.partial_successes(trajectories)):
            rows += self.sampler.rows(part, mask_mistakes(part.messages))
        return rows, len(trajectories) - len(solved)

    def successes(self, adapter: Tensors, *, reviewing: bool = False) -> list[bool]:
        """Whether ``adapter`` solves each of the member's held-out tasks."""
        count = self._settings.review_episodes if reviewing else None
        if count == 0:  # this is a reviewer's default, and then the adapter need not be hashed
            return []
        trajectories = run_held_out(self._learner, self.sampler, adapter, count)
        return [trajectory.success for trajectory in trajectories]

    @staticmethod
    def roll_together(
        workers: Sequence["RolloutWorker"], adapter: Tensors, version: int, stage: int
    ) -> None:
        """Run and store, in shared batches, the episodes that each worker's ``rows`` will need.

        The workers must share one learner, as the members of a simulation do.
        """
        due = [
            worker
            for worker in workers
            if worker._runs_episodes_in(stage) and version not in worker.store
        ]
        if not due:
            return
        episodes = [episode for worker in due for episode in worker._new_episodes(version)]
        settings = due[0]._settings
        policy = due[0]._policy.with_adapter(adapter, version)
        trajectories = iter(run_episodes(policy, episodes, settings.concurrency))
        for worker in due:
            worker.store.write(version, islice(trajectories, settings.episodes))

    # Running episodes

    def _runs_episodes_in(self, stage: int) -> bool:
        return stage > self.sampler.seed_rounds and self._settings.episodes > 0

    def _run_round(self, adapter: Tensors, version: int) -> list[Trajectory]:
        """Queue this version's episodes, and return when enough episodes of any version end."""
        oldest = version - self._settings.max_staleness

        def is_stale(episode: Episode) -> bool:
            return episode.author is not None and (episode.author.version or 0) < oldest

        self._policy.with_adapter(adapter, version)
        self._rollouts.drop(is_stale)
        self._rollouts.set_queue(self._new_episodes(version))
        return [trajectory for _, trajectory in islice(self._rollouts, self._awaited)]

    def _new_episodes(self, version: int) -> Iterator[Episode]:
        """Yield a group of attempts at each of this version's tasks. No task number is reused."""
        settings = self._settings
        # An advantage holds only for the very turns that were taken, so it can hide no error.
        retries = 0 if self._compares_attempts else settings.retries
        probabilities_by_environment = self._variant_probabilities(version)
        task_count = settings.episodes // settings.group
        first_task = settings.experts + version * task_count
        for number in range(first_task, first_task + task_count):
            probabilities = probabilities_by_environment[number % len(self.sampler.environments)]
            rng = seeds.generator(self._seed, "variant", number)
            variant = int(rng.choice(len(probabilities), p=probabilities))
            for attempt in range(settings.group):
                episode = self.sampler.episode(number, attempt, variant=variant)
                yield replace(episode, retries=retries)

    def _variant_probabilities(self, version: int) -> list[np.ndarray]:
        """For each environment, the probability that a new task takes each of its variants."""
        last_round = self.store.latest_before(version)
        learnt_in_part = set()
        if not self._compares_attempts:
            partial = lessons.partial_successes(last_round + self._recent_trajectories(version))
            learnt_in_part = {trajectory.environment for trajectory in partial}
        probabilities = []
        for variants in self.sampler.variants:
            names = [ENVIRONMENTS.describe(variant) for variant in variants]
            probabilities.append(lessons.task_shares(names, last_round, learnt_in_part))
        return probabilities

    # Choosing what to learn

    def _recent_trajectories(self, version: int) -> list[Trajectory]:
        """The stored episodes that began at most ``max_staleness`` versions before this one."""
        oldest = version - self._settings.max_staleness
        stored = []
        for stored_version in range(max(0, oldest), version + 1):
            stored += self.store.read(stored_version)
        return [trajectory for trajectory in stored if (trajectory.version or 0) >= oldest]

    def _choose_lessons(self, version: int) -> Sequence[tuple[Trajectory, float | None]]:
        """The episodes to train on, each with its advantage, or with None if it is imitated."""
        if not self._compares_attempts:
            chosen = lessons.choose_by_setting(self._recent_trajectories(version))
            return [(part, None) for part in self._verified_parts(chosen)]
        episodes = self.store.read(version)  # an earlier round's have had their effect
        advantages = lessons.advantages(episodes)
        if not advantages and not any(episode.success for episode in episodes):
            _LOG.warning(_NOTHING_TO_LEARN, version + 1)
        return advantages

    def _verified_parts(self, trajectories: Sequence[Trajectory]) -> Iterator[Trajectory]:
        """Yield each success whole, and the solved part of each failure.

        A failure is skipped if the member no longer has its environment, to replay it in.
        """
        environments = {
            ENVIRONMENTS.describe(variant): variant
            for variants in self.sampler.variants
            for variant in variants
        }
        for trajectory in trajectories:
            if trajectory.success:
                yield trajectory
            elif trajectory.environment in environments:
                yield solved_part(trajectory, environments[trajectory.environment])


def run_held_out(
    learner: Learner, sampler: TaskSampler, adapter: Tensors, count: int | None = None
) -> list[Trajectory]:
    """Run ``adapter`` greedily on ``count`` held-out tasks, by default ``agent.test_episodes``."""
    policy = LocalPolicy(learner, sampler.settings).with_adapter(adapter)
    return run_episodes(policy, sampler.held_out_episodes(count), sampler.settings.concurrency)
