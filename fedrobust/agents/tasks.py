"""``TaskSampler``: one member's tasks, and its expert's episodes. It loads no model."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from fedrobust.agents.context import budget_within, shown, windows, without_mistakes
from fedrobust.agents.environments.base import Environment
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.rollouts import rolled_out
from fedrobust.agents.settings import Agent, Harder
from fedrobust.agents.trajectories import Trajectory
from fedrobust.data.samples import Message, Sample
from fedrobust.errors import InputError

_RANGES, _TASKS_IN_A_RANGE = 10**6, 10**8


class TaskSampler:
    """One member's environments, and its own range of their tasks."""

    def __init__(
        self, environments: Sequence[Environment], settings: Agent, max_length: int, seed: int = 0
    ) -> None:
        self.environments, self.settings, self._max_length = environments, settings, max_length
        self._budget, self._first = budget_within(max_length), seed % _RANGES * _TASKS_IN_A_RANGE

    def narrowed(self, environments: Sequence[Environment], seed: int) -> "TaskSampler":
        return TaskSampler(environments, self.settings, self._max_length, seed)

    @cached_property
    def variants(self) -> list[list[Environment]]:
        """Each environment as it is given, and then at each of the harder settings."""
        harder = self.settings.harder
        return [[own, *(_changed(own, each) for each in harder)] for own in self.environments]

    def episode(
        self,
        number: int,
        attempt: int = 0,
        harder: int = 0,
        *,
        held_out: bool = False,
        variant: int | None = 0,
    ) -> Episode:
        """Tasks take the environments in turn, and with no ``variant`` their settings too.

        Held-out ones are the same for every member.
        """
        task, turn = divmod(number, len(self.environments))
        choice = self.variants[turn]
        own = choice[task % len(choice) if variant is None else variant]
        own.load()
        task, level = task + self._first * (not held_out), min(5, own.difficulty + harder)
        return Episode(own, task, held_out, level, attempt, self._budget, self.settings.max_steps)

    def serves(self, harder: int) -> bool:
        """A small folder of documents has no questions of many hops."""
        try:
            for number in range(len(self.environments)):
                self.episode(number, harder=harder).begin()
        except InputError:
            return False
        return True

    def tests(self, count: int | None = None) -> list[Episode]:
        count = self.settings.test_episodes if count is None else count
        return [self.episode(number, held_out=True, variant=None) for number in range(count)]

    def seed_rows(self) -> list[Sample]:
        return self.demonstrated([self.episode(n) for n in range(self.settings.experts)])

    def demonstrated(self, episodes: Sequence[Episode]) -> list[Sample]:
        done = rolled_out(Scripted("expert"), episodes, self.settings.concurrency)
        if done and not any(each.success for each in done):
            raise InputError(
                f"The expert of {done[0].environment} solved none of its tasks. Raise "
                "agent.max_steps, or try it with `fedrobust env rollout`."
            )
        solved = (each for each in done if each.success)
        return [row for each in solved for row in self.rows(each, without_mistakes(each.messages))]

    def rows(
        self, trajectory: Trajectory, messages: Sequence[Message], shares: Sequence[float] = (1,)
    ) -> Iterator[Sample]:
        """``messages`` are the trajectory's, as they are to be learnt in each of these ``shares``
        of the context."""
        cut = (own for share in shares for own in windows(messages, round(share * self._budget)))
        for window in {repr(own): own for own in cut}.values():
            yield shown(window, trajectory.tools, schemas=self.settings.schemas)


def _changed(environment: Environment, options: Harder) -> Environment:
    vars(own := environment.twin()).update(options)
    return own
