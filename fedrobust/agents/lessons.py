"""Which of a member's own episodes it learns from, and which tasks it tries next.

A task that the agent always solves has nothing left to teach, and one that it never solves gives
nothing to imitate. So both decisions go by the tasks at which some tries did better than others.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

import numpy as np

from fedrobust.agents.trajectories import Trajectory

_TOO_HARD, _TOO_EASY, _MOST_HARDER = 0.25, 0.75, 4


def hard_won(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    """The shortest success at each task where another try failed, so no detour is taught.

    Reinforce-Rej: Xiong et al., 2025, https://arxiv.org/abs/2504.11343.
    """
    solved = (
        [each for each in own if each.success] for own in _groups(trajectories) if _differ(own)
    )
    return [min(own, key=lambda each: len(each.messages)) for own in solved if own]


def advantages(trajectories: Iterable[Trajectory]) -> list[tuple[Trajectory, float]]:
    """Rewards, standardised among the tries at one task.

    GRPO: Shao et al., 2024, https://arxiv.org/abs/2402.03300.
    """
    found = []
    for group in filter(_differ, _groups(trajectories)):
        mean, spread = fmean(rewards := [each.reward for each in group]), pstdev(rewards)
        found += [(each, (each.reward - mean) / spread) for each in group]
    return found


def shares(environments: Sequence[str], last: Iterable[Trajectory]) -> np.ndarray:
    """Of new tasks, for each of these: in proportion to how often its ``last`` ones could teach.

    One that was tried little counts as if half of them could, so that none is given up for good.
    """
    tried, taught = Counter[str](), Counter[str]()
    for group in _groups(last):
        tried[group[0].environment] += 1
        taught[group[0].environment] += _differ(group)
    chances = np.array([(taught[name] + 0.25) / (tried[name] + 0.5) for name in environments])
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
