"""``Skills``: how well each member of a team has done at each kind of subtask.

The evidence is from *trials*: training tasks that each member plays alone before the team begins.
The environment checks those, so no member's word counts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean

from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.rollouts import run_episodes
from fedrobust.errors import FedrobustError
from fedrobust.member.choice import is_clearly_worse


class Skills:
    """Plays the trials when it is made. ``make_trials`` gives the same tasks at each call."""

    def __init__(
        self, members: Mapping[str, Policy], make_trials: Callable[[], Iterable[Episode]]
    ) -> None:
        self._members = list(members)
        self._successes: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        """By kind and by member, 1 for each subtask that it solved and 0 for each other."""
        for name, policy in members.items():
            episodes = list(make_trials())
            try:
                trajectories = run_episodes(policy, episodes)
            except FedrobustError:  # a dead endpoint shows no skill. Other faults recur in the job.
                continue
            for episode, trajectory in zip(episodes, trajectories, strict=True):
                for subtask, reward in enumerate(trajectory.rewards.values()):
                    self._successes[episode.environment.kind(subtask)][name].append(reward >= 1)

    def capable(self, kind: str) -> list[str]:
        """The member that has done best at ``kind``, and then those that are not clearly worse."""
        successes = self._successes.get(kind)
        if not successes:
            return self._members
        ranked = sorted(successes, key=lambda name: -fmean(successes[name]))
        best = successes[ranked[0]]
        return [name for name in ranked if not is_clearly_worse(successes[name], than=best)]
