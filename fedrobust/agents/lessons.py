"""Which of a member's own episodes it learns from, and which tasks it tries next.

A task that the agent always solves has nothing left to teach, and one that it never solves gives
nothing to imitate. So both decisions go by the tasks at which some tries did better than others.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from statistics import fmean, pstdev

import numpy as np

from fedrobust.agents.context import exchanges, untrained
from fedrobust.agents.environments.tools import ERROR
from fedrobust.agents.trajectories import Trajectory

_TOO_HARD, _TOO_EASY, _MOST_HARDER = 0.25, 0.75, 4
_GOLDEN = (5**0.5 - 1) / 2


def hard_won(trajectories: Iterable[Trajectory]) -> Iterator[Trajectory]:
    """Successes at tasks where another try failed, in which only the deciding turns are trained.

    Those are where a failure left the success that it had followed longest, and after an error.
    The agent knows the other turns already, and they would drown the few that it does not. The
    choice of tasks is Reinforce-Rej's: Xiong et al., 2025, https://arxiv.org/abs/2504.11343.
    """
    for group in _groups(trajectories):
        solved = sorted((each for each in group if each.success), key=lambda own: len(own.messages))
        deciding = defaultdict[int, set[int]](set)
        for failed in (each for each in group if solved and not each.success):
            parted = [_parting(failed, each) for each in solved]
            deciding[parted.index(max(parted))].add(max(parted))
        yield from (_training(solved[at], steps) for at, steps in deciding.items())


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


def dealt(chances: np.ndarray, number: int) -> int:
    """Task ``number``'s setting. Steps of the golden ratio keep even a few tasks in proportion."""
    return int(np.searchsorted(chances.cumsum()[:-1], number * _GOLDEN % 1, side="right"))


def next_level(harder: int, rate: float | None) -> int:
    """How far above its own difficulty an environment is set, after a round at this rate."""
    change = 0 if rate is None else (rate > _TOO_EASY) - (rate < _TOO_HARD)
    return min(_MOST_HARDER, max(0, harder + change))


def _parting(failed: Trajectory, solved: Trajectory) -> int:
    """The first step of ``solved`` that ``failed`` did not take."""
    return sum(takewhile(bool, map(eq, exchanges(solved.messages), exchanges(failed.messages))))


def _training(solved: Trajectory, partings: set[int]) -> Trajectory:
    steps = [*enumerate(exchanges(solved.messages))]
    chosen = partings | {at + 1 for at, step in steps if step[-1]["content"].startswith(ERROR)}
    said = (message for at, step in steps for message in untrained(step, at not in chosen))
    return solved.model_copy(update={"messages": [solved.messages[0], *said]})


def _groups(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for each in trajectories:
        groups[each.environment, each.task].append(each)
    return list(groups.values())


def _differ(group: Sequence[Trajectory]) -> bool:
    return len({each.reward for each in group}) > 1
