"""Which of a member's own episodes it learns from, and which tasks it tries next.

A task that the agent always solves has nothing left to teach, and one that it never solves gives
nothing to imitate. So both decisions go by where it succeeds, but has trouble.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from statistics import fmean, pstdev

import numpy as np

from fedrobust.agents.context import exchanges, has_failed
from fedrobust.agents.trajectories import Trajectory, leading_subtasks

_TOO_HARD, _TOO_EASY, _MOST_HARDER = 0.25, 0.75, 4


def instructive(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """A success at a setting for each episode there that failed or met an error, recoveries first.

    A setting with no success gives those that began well. If that leaves none, every success.
    """
    solved, kept = [each for each in trajectories if each.success], begun_well(trajectories)
    for name, count in _troubles(trajectories).items():
        own = (each for each in solved if each.environment == name)
        kept += sorted(own, key=_had_trouble, reverse=True)[:count]
    return kept or solved


def begun_well(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """At each setting with no success, the episodes that solved their first subtask.

    A long task may never be finished, and yet only it shows what its later steps look like.
    """
    reached = {each.environment for each in trajectories if each.success}
    beyond = (each for each in trajectories if each.environment not in reached)
    return [each for each in beyond if leading_subtasks(each.rewards)]


def hard_won(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """The shortest success at each task where a try failed or met an error, so no detour is taught.

    A setting with no success gives those that began well.
    Reinforce-Rej: Xiong et al., 2025, https://arxiv.org/abs/2504.11343.
    """
    troubled = (own for own in _groups(trajectories) if any(map(_had_trouble, own)))
    solved = ([each for each in own if each.success] for own in troubled)
    shortest = (min(own, key=lambda each: len(each.messages)) for own in solved if own)
    return [*shortest, *begun_well(trajectories)]


def advantages(trajectories: Iterable[Trajectory]) -> list[tuple[Trajectory, float]]:
    """Rewards, standardised among the tries at one task.

    GRPO: Shao et al., 2024, https://arxiv.org/abs/2402.03300.
    """
    found = []
    for group in filter(_differ, _groups(trajectories)):
        mean, spread = fmean(rewards := [each.reward for each in group]), pstdev(rewards)
        found += [(each, (each.reward - mean) / spread) for each in group]
    return found


def shares(
    environments: Sequence[str], last: Sequence[Trajectory], in_part: Container[str] = ()
) -> np.ndarray:
    """Of new tasks, for each of these: its ``last`` rate of success times its rate of trouble.

    Half an episode is added to each count, so that none is given up for good. At the settings
    that are learnt ``in_part``, an episode that began well counts as a success too.
    """
    tried = Counter(each.environment for each in last)
    solved = Counter(
        each.environment
        for each in last
        if each.success or (each.environment in in_part and leading_subtasks(each.rewards))
    )
    troubled = _troubles(last)
    chances = np.array(
        [(solved[n] + 0.5) * (troubled[n] + 0.5) / (tried[n] + 1) ** 2 for n in environments]
    )
    return chances / chances.sum()


def next_level(harder: int, rate: float | None) -> int:
    """How far above its own difficulty an environment is set, after a round at this rate."""
    change = 0 if rate is None else (rate > _TOO_EASY) - (rate < _TOO_HARD)
    return min(_MOST_HARDER, max(0, harder + change))


def _groups(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for each in trajectories:
        groups[each.environment, each.task].append(each)
    return list(groups.values())


def _differ(group: Sequence[Trajectory]) -> bool:
    return len({each.reward for each in group}) > 1


def _troubles(trajectories: Iterable[Trajectory]) -> Counter[str]:
    """By setting."""
    return Counter(each.environment for each in trajectories if _had_trouble(each))


def _had_trouble(episode: Trajectory) -> bool:
    return not episode.success or any(map(has_failed, exchanges(episode.messages)))
