"""Run many episodes at once, so that none waits for another.

Tools, verification and policies that are not batched run on a pool of threads. A batched policy,
such as a local model, runs on the caller's thread, on all the episodes that are waiting for it.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Policy
from fedrobust.agents.replies import Reply
from fedrobust.agents.trajectories import Trajectory


class Rollouts:
    """A pool of episodes under way. Call ``set_queue``, and then iterate for episodes as they end.

    The caller may stop iterating at any time. The unfinished episodes go on at the next iteration.

    With ``lockstep``, every step waits for the slowest episode. The batches, and so a model's
    rounding errors, are then the same in every run.
    """

    def __init__(self, policy: Policy, concurrency: int = 16, *, lockstep: bool = False) -> None:
        self._policy = policy
        self._concurrency = concurrency
        self._lockstep = lockstep
        self._threads = ThreadPoolExecutor(concurrency)
        self._queue: Iterator[Episode] = iter(())
        self._running: dict[Future[Trajectory | None], Episode] = {}
        """The episodes that are beginning or taking a step on a thread."""
        self._waiting: list[Episode] = []
        """The episodes that are ready for their next turn."""

    @property
    def under_way(self) -> int:
        """How many episodes have begun and have not ended."""
        return len(self._running) + len(self._waiting)

    def set_queue(self, episodes: Iterable[Episode]) -> None:
        """Set the episodes to begin next. They replace any that have not begun."""
        self._queue = iter(episodes)

    def drop(self, is_unwanted: Callable[[Episode], bool]) -> None:
        """Abandon the episodes under way for which ``is_unwanted`` is true."""
        self._waiting = [episode for episode in self._waiting if not is_unwanted(episode)]
        self._running = {
            future: episode for future, episode in self._running.items() if not is_unwanted(episode)
        }

    def __iter__(self) -> Iterator[tuple[Episode, Trajectory]]:
        while True:
            for episode in islice(self._queue, self._concurrency - self.under_way):
                self._running[self._threads.submit(episode.begin)] = episode
            if not self.under_way:
                return

            if self._lockstep:
                wait(self._running, return_when=ALL_COMPLETED)
            elif not self._waiting:
                wait(self._running, return_when=FIRST_COMPLETED)

            completed = [future for future in self._running if future.done()]
            for future in completed:
                episode = self._running.pop(future)
                trajectory = future.result()
                if trajectory is None:
                    self._waiting.append(episode)
                else:
                    yield episode, trajectory
            self._start_steps()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start_steps(self) -> None:
        """Start the next step of every waiting episode. A batched policy is asked first, here."""
        waiting = self._waiting
        self._waiting = []
        replies = {}
        if self._policy.batched:
            batch = [episode for episode in waiting if not episode.is_over]
            if batch:
                replies = dict(zip(batch, self._policy.act(batch), strict=True))
        for episode in waiting:
            episode.author = episode.author or self._policy.author
            self._running[self._threads.submit(self._step, episode, replies.get(episode))] = episode

    def _step(self, episode: Episode, reply: Reply | None) -> Trajectory | None:
        """Take one step on a pool thread. Return the trajectory if the episode is then over."""
        if not episode.is_over:  # a resumed episode may need only verifying
            if reply is None:
                reply = self._policy.act([episode])[0]
            episode.take(reply.text, reply.calls)
        return episode.finish() if episode.is_over else None


def run_episodes(
    policy: Policy, episodes: Iterable[Episode], concurrency: int = 16
) -> list[Trajectory]:
    """Run all ``episodes`` in lock-step, and return their trajectories in the same order."""
    episodes = list(episodes)
    with closing(Rollouts(policy, concurrency, lockstep=True)) as rollouts:
        rollouts.set_queue(episodes)
        trajectories = dict(rollouts)
    return [trajectories[episode] for episode in episodes]
