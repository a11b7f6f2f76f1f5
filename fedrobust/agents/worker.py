"""A member as rollout worker: it tries tasks with the current adapter, and learns from the results.

What it has rolled out is stored by version, so a task that comes again is not rolled out again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from fedrobust import seeds
from fedrobust.agents.context import recovering
from fedrobust.agents.environments.named import ENVIRONMENTS
from fedrobust.agents.episode import Episode
from fedrobust.agents.lessons import (
    advantages,
    begun_well,
    hard_won,
    instructive,
    next_level,
    shares,
)
from fedrobust.agents.local import Local
from fedrobust.agents.replay import solved_part
from fedrobust.agents.rollouts import Rollouts, rolled_out
from fedrobust.agents.store import TrajectoryStore
from fedrobust.agents.tasks import TaskSampler
from fedrobust.agents.trajectories import Trajectory
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Tokens
from fedrobust.lora.state_dicts import Tensors
from fedrobust.training.learner import Learner

TRAJECTORIES = "trajectories"

_AWAITED = 0.75
"""The share of a round's episodes that a node waits for. The others end during later rounds."""
CONTEXTS = (1, 0.88, 0.76, 0.64)
"""Shares of the context. A tuned agent is too sure of its turns for sampling to vary them, but it
fails or not by where its window is cut. So tries differ in that, and a success is learnt in all."""


class RolloutWorker:
    """``repeatable`` waits for every episode, as a simulation must to repeat its result."""

    def __init__(
        self, learner: Learner, sampler: TaskSampler, folder: Path, seed: int, *, repeatable: bool
    ) -> None:
        self._learner, self.sampler, self._seed = learner, sampler, seed
        self.store = TrajectoryStore(folder)
        settings = self._settings = sampler.settings
        self._policy = Local(learner, settings, settings.temperature, seed)
        # An advantage is for the very turns that were taken, after just what the agent saw.
        self._contexts = CONTEXTS[: 1 if settings.advantages else settings.group]
        self._retries = 0 if settings.advantages else settings.retries
        self._rollouts = Rollouts(self._policy, settings.concurrency, lockstep=repeatable)
        self._awaited = math.ceil(settings.episodes * (1 if repeatable else _AWAITED))

    def rows(self, adapter: Tensors, version: int, stage: int) -> list[Tokens]:
        """What there is to learn from in planned round ``stage``."""
        settings, oldest = self._settings, version - self._settings.max_staleness
        if not self._rolls_in(stage):
            return []
        if version not in self.store:
            self.store.write(version, self._roll(adapter, version))
        if settings.keep:
            self.store.prune(before=min(oldest, version + 1 - settings.keep))
        return [
            replace(window, advantage=advantage)
            for each, advantage in self._lessons(self._fresh(version))
            for row in self._rows_of(each, self._contexts, advantage)
            for window in self._learner.windows(row)
        ]

    def demonstrations(self, teacher: Tensors) -> tuple[list[Sample], int]:
        """What ``teacher`` does right in new tasks, and how many of them it does not solve."""
        settings, sampler = self._settings, self.sampler
        numbers = range(
            settings.experts, settings.experts + max(settings.experts, settings.episodes)
        )
        episodes = (sampler.episode(number, variant=None) for number in numbers)
        policy = Local(self._learner, settings).with_adapter(teacher)
        done = rolled_out(policy, episodes, settings.concurrency)
        solved = [each for each in done if each.success]
        parts = self._verified([*solved, *begun_well(done)])
        rows = [row for each in parts for row in self._rows_of(each, (1,))]
        return rows, len(done) - len(solved)

    def successes(self, adapter: Tensors, *, reviewing: bool = False) -> list[bool]:
        """On the member's own held-out tasks."""
        count = self._settings.review_episodes if reviewing else None
        if count == 0:  # as by default, and then the adapter need not be hashed
            return []
        return [each.success for each in examined(self._learner, self.sampler, adapter, count)]

    @staticmethod
    def roll_together(
        workers: Sequence["RolloutWorker"], adapter: Tensors, version: int, stage: int
    ) -> None:
        """Store the episodes that ``rows`` will need. They share a learner, and so one batch."""
        due = [own for own in workers if own._rolls_in(stage) and version not in own.store]
        if not due:
            return
        episodes = [each for own in due for each in own._episodes(version)]
        policy, settings = due[0]._policy.with_adapter(adapter, version), due[0]._settings
        done = iter(rolled_out(policy, episodes, settings.concurrency))
        for own in due:
            own.store.write(version, islice(done, settings.episodes))

    def _rolls_in(self, stage: int) -> bool:
        return stage > self._settings.seed_rounds and self._settings.episodes > 0

    def _fresh(self, version: int) -> list[Trajectory]:
        oldest = version - self._settings.max_staleness
        stored = (each for at in range(max(0, oldest), version + 1) for each in self.store.read(at))
        return [each for each in stored if (each.version or 0) >= oldest]

    def _lessons(self, done: Sequence[Trajectory]) -> Sequence[tuple[Trajectory, float | None]]:
        if self._settings.advantages:
            return advantages(done)
        chosen = hard_won(done) if self._settings.group > 1 else instructive(done)
        return [(each, None) for each in self._verified(chosen)]

    def _verified(self, episodes: Sequence[Trajectory]) -> Iterator[Trajectory]:
        """Each success, and what each failure solved at a setting that the member still has."""
        named = {ENVIRONMENTS.describe(each): each for own in self.sampler.variants for each in own}
        for each in episodes:
            if each.success:
                yield each
            elif each.environment in named:
                yield solved_part(each, named[each.environment])

    def _rows_of(
        self, done: Trajectory, contexts: Sequence[float], advantage: float | None = None
    ) -> Iterator[Sample]:
        """Mistakes are trained only where that makes them less likely."""
        messages = done.messages if (advantage or 0) < 0 else recovering(done.messages)
        return self.sampler.rows(done, messages, contexts)

    def _roll(self, adapter: Tensors, version: int) -> list[Trajectory]:
        settings, rollouts = self._settings, self._rollouts
        self._policy.with_adapter(adapter, version)
        oldest = version - settings.max_staleness
        rollouts.drop(lambda each: bool(each.author) and (each.author.version or 0) < oldest)  # type: ignore[union-attr]
        rollouts.set_queue(self._episodes(version))
        return [trajectory for _, trajectory in islice(rollouts, self._awaited)]

    def _episodes(self, version: int) -> Iterator[Episode]:
        settings, harder = self._settings, 0
        for earlier in range(version) if settings.curriculum else ():
            harder = next_level(harder, self.store.success(earlier))
        while harder and not self.sampler.serves(harder):
            harder -= 1
        tasks, last = settings.episodes // settings.group, self.store.before(version)
        names = ([*map(ENVIRONMENTS.describe, own)] for own in self.sampler.variants)
        parts = () if settings.advantages else begun_well([*last, *self._fresh(version)])
        chances = [shares(own, last, {each.environment for each in parts}) for own in names]
        for number in range(first := settings.experts + version * tasks, first + tasks):
            own = chances[number % len(chances)]
            variant = int(seeds.generator(self._seed, "variant", number).choice(len(own), p=own))
            for attempt, share in zip(range(settings.group), cycle(self._contexts)):
                episode = self.sampler.episode(number, attempt, harder, variant=variant)
                yield replace(episode, budget=round(share * episode.budget), retries=self._retries)


def examined(
    learner: Learner, sampler: TaskSampler, adapter: Tensors, count: int | None = None
) -> list[Trajectory]:
    """Greedy episodes on the held-out tasks."""
    policy = Local(learner, sampler.settings).with_adapter(adapter)
    return rolled_out(policy, sampler.tests(count), sampler.settings.concurrency)
