"""``TaskSampler``: one member's tasks, and its expert's episodes as rows. It loads no model.

The *expert* is an environment's scripted solver, ``Environment.expert``.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from fedrobust.agents.context import context_budget, drop_mistakes, to_sample, training_windows
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.settings import Agent
from fedrobust.agents.trajectories import Trajectory
from fedrobust.data.samples import Message, Sample
from fedrobust.errors import InputError

# A member's seed picks one range of task numbers, so that members train on different tasks.
_RANGE_COUNT = 10**6
_TASKS_PER_RANGE = 10**8


class TaskSampler:
    """Makes the episodes of one member, from its environments and its own range of their tasks."""

    def __init__(
        self, environments: Sequence[Environment], settings: Agent, max_length: int, seed: int = 0
    ) -> None:
        self.environments = environments
        self.settings = settings
        self._max_length = max_length
        self._budget = context_budget(max_length)
        self._first_task = (seed % _RANGE_COUNT) * _TASKS_PER_RANGE

    def for_member(self, environments: Sequence[Environment], seed: int) -> "TaskSampler":
        """A sampler with the same settings, for a member with these environments and this seed."""
        return TaskSampler(environments, self.settings, self._max_length, seed)

    @property
    def seed_rounds(self) -> int:
        """The first rounds, which train only on experts' episodes. There are none without those."""
        has_experts = any(environment.has_expert for environment in self.environments)
        return self.settings.seed_rounds if has_experts and self.settings.experts else 0

    @cached_property
    def variants(self) -> list[list[Environment]]:
        """For each environment: itself, and then a copy with each entry of ``agent.harder``."""
        variants = []
        for environment in self.environments:
            harder = [_with_options(environment, options) for options in self.settings.harder]
            variants.append([environment, *harder])
        return variants

    def episode(
        self,
        number: int,
        attempt: int = 0,
        *,
        held_out: bool = False,
        variant: int | None = 0,
    ) -> Episode:
        """Make an episode of the member's task ``number``. The environments take turns.

        Args:
            number: Counts the member's tasks over all its environments.
            attempt: Tells attempts at the same task apart.
            held_out: Whether to take a held-out task. Those are the same for every member.
            variant: An index into the environment's ``variants``. With None, they take turns.
        """
        task, environment_index = divmod(number, len(self.environments))
        variants = self.variants[environment_index]
        if variant is None:
            variant = task % len(variants)
        environment = variants[variant]
        environment.load()
        return Episode(
            environment,
            task if held_out else self._first_task + task,
            held_out=held_out,
            attempt=attempt,
            budget=self._budget,
            max_steps=self.settings.max_steps,
        )

    def held_out_episodes(self, count: int | None = None) -> list[Episode]:
        """Episodes of the first ``count`` held-out tasks, by default ``agent.test_episodes``."""
        if count is None:
            count = self.settings.test_episodes
        return [self.episode(number, held_out=True, variant=None) for number in range(count)]

    def seed_rows(self) -> list[Sample]:
        """The rows that a member starts from: its expert's episodes on its first tasks."""
        return self.expert_rows([self.episode(number) for number in range(self.settings.experts)])

    def expert_rows(self, episodes: Sequence[Episode]) -> list[Sample]:
        """Have the scripted expert run ``episodes``, and return the rows of its successes."""
        episodes = [
            replace(episode, environment=_with_options(episode.environment, {"delay": 0}))
            for episode in episodes  # a delay changes no row
            if episode.environment.has_expert
        ]
        trajectories = run_episodes(Scripted("expert"), episodes, self.settings.concurrency)
        successes = [trajectory for trajectory in trajectories if trajectory.success]
        if trajectories and not successes:
            raise InputError(
                f"The expert of {trajectories[0].environment} solved none of its tasks. Raise "
                "agent.max_steps, or try it with `fedrobust env rollout`."
            )
        rows: list[Sample] = []
        for success in successes:
            rows += self.rows(success, drop_mistakes(success.messages))
        return rows

    def rows(self, trajectory: Trajectory, messages: Sequence[Message]) -> Iterator[Sample]:
        """Cut ``messages``, which are the trajectory's with any mistakes masked, into windows."""
        windows = training_windows(messages, self._budget)
        for window in {repr(window): window for window in windows}.values():
            yield to_sample(window, trajectory.tools, schemas=self.settings.schemas)


def _with_options(environment: Environment, options: Mapping[str, object]) -> Environment:
    variant = environment.twin()
    vars(variant).update(options)
    return variant
