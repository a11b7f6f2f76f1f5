"""Decide which of its own episodes a member learns from, and which tasks it tries next.

A task that the agent always solves has nothing left to teach, and one that it never solves gives
nothing to imitate. So both decisions favour places where it succeeds, but has trouble.

An episode has *trouble* if it fails or meets an error. A *setting* is an environment with its
options, as ``Trajectory.environment`` names it.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from statistics import fmean

import numpy as np

from fedrobust.agents.context import exchanges, has_failed
from fedrobust.agents.trajectories import Trajectory, count_leading_solved


def choose_by_setting(episodes: Sequence[Trajectory]) -> list[Trajectory]:
    """Choose episodes to imitate, when each task was tried once.

    Each setting gives as many successes as it had episodes with trouble, and successes that
    recovered from an error come first. A setting with no success gives its partial successes. If
    that leaves nothing, every success is chosen.
    """
    successes = [episode for episode in episodes if episode.success]
    chosen = partial_successes(episodes)
    for setting, trouble_count in _trouble_by_setting(episodes).items():
        at_setting = [episode for episode in successes if episode.environment == setting]
        chosen += sorted(at_setting, key=_had_trouble, reverse=True)[:trouble_count]
    return chosen or successes


def partial_successes(episodes: Sequence[Trajectory]) -> list[Trajectory]:
    """The episodes that solved their first subtask, at settings where no episode succeeded.

    A long task may never be finished, and yet only a long task shows what its later steps are like.
    """
    solved_settings = {episode.environment for episode in episodes if episode.success}
    return [
        episode
        for episode in episodes
        if episode.environment not in solved_settings and _solved_first_subtask(episode)
    ]


def advantages(episodes: Iterable[Trajectory]) -> list[tuple[Trajectory, float]]:
    """Pair each episode with its reward, less the mean of the attempts at the same task.

    Tasks whose attempts all earned the same are left out. Dividing by the deviation, as GRPO does,
    would make a trifling difference count in full: Liu et al., 2025, arXiv 2503.20783.
    """
    attempts_by_task = defaultdict(list)
    for episode in episodes:
        attempts_by_task[episode.environment, episode.task].append(episode)
    pairs = []
    for attempts in attempts_by_task.values():
        rewards = [attempt.reward for attempt in attempts]
        if len(set(rewards)) > 1:
            pairs += [(attempt, attempt.reward - fmean(rewards)) for attempt in attempts]
    return pairs


def task_shares(
    settings: Sequence[str], last_round: Sequence[Trajectory], learnt_in_part: Container[str] = ()
) -> np.ndarray:
    """Each setting's share of the new tasks: its last rate of success times its rate of trouble.

    Half an episode is added to each count, so that no setting is given up for good. At the settings
    that are ``learnt_in_part``, an episode that solved its first subtask counts as a success.
    """
    tried = Counter(episode.environment for episode in last_round)
    troubled = _trouble_by_setting(last_round)
    solved = Counter(
        episode.environment
        for episode in last_round
        if episode.success
        or (episode.environment in learnt_in_part and _solved_first_subtask(episode))
    )
    weights = np.array(
        [
            (solved[setting] + 0.5) * (troubled[setting] + 0.5) / (tried[setting] + 1) ** 2
            for setting in settings
        ]
    )
    return weights / weights.sum()


def _trouble_by_setting(episodes: Iterable[Trajectory]) -> Counter[str]:
    return Counter(episode.environment for episode in episodes if _had_trouble(episode))


def _had_trouble(episode: Trajectory) -> bool:
    return not episode.success or any(map(has_failed, exchanges(episode.messages)))


def _solved_first_subtask(episode: Trajectory) -> bool:
    return count_leading_solved(episode.rewards) > 0
