"""Rollouts spread over Ray: one worker for each core or GPU, which keeps its policy loaded."""

import math
import os
import socket
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from fedrobust.agents.config import RolloutConfig
from fedrobust.agents.environments.named import EnvironmentLike, environment
from fedrobust.agents.policies import Policy
from fedrobust.agents.rollouts import Rollouts
from fedrobust.agents.trajectories import Trajectory
from fedrobust.errors import FedrobustError
from fedrobust.simulation.ray.cluster import cluster

_TASKS_PER_SLOT = 4
"""A worker is sent up to this many tasks at a time, for each episode that it runs at once."""


def roll_out_on_ray(
    config: RolloutConfig, environment_like: EnvironmentLike, tasks: Sequence[int], concurrency: int
) -> Generator[Trajectory, None, None]:
    """Run these tasks of the environment ``environment_like``, and yield their trajectories in any
    order.

    ``concurrency`` is how many episodes each worker runs at once.
    """
    with cluster() as ray:
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if config.is_local else 0
        devices = gpus or int(resources.get("CPU", 0))
        worker_count = max(1, min(len(tasks), devices))
        remote_worker = ray.remote(num_cpus=1, num_gpus=min(1, gpus))(_Worker)
        workers = [
            remote_worker.remote(config, environment_like, concurrency, Path.cwd())
            for _ in range(worker_count)
        ]

        even_share = math.ceil(len(tasks) / worker_count)
        batch_size = max(1, min(_TASKS_PER_SLOT * concurrency, even_share))
        batches = [tasks[start : start + batch_size] for start in range(0, len(tasks), batch_size)]
        pool = ray.util.ActorPool(workers)
        for result in pool.map_unordered(lambda worker, batch: worker.run.remote(batch), batches):
            if isinstance(result, FedrobustError):
                raise result
            yield from result


class _Worker:
    """A Ray actor that runs episodes of one environment."""

    def __init__(
        self, config: RolloutConfig, like: EnvironmentLike, concurrency: int, folder: Path
    ) -> None:
        with suppress(OSError):  # a machine needs the caller's folder only for relative paths
            os.chdir(folder)
        self._config = config
        self._concurrency = concurrency
        self._environment = environment(like)

    def run(self, tasks: Sequence[int]) -> list[Trajectory] | FedrobustError:
        """Returns an error in place of raising it, so that Ray does not wrap it."""
        try:
            self._environment.load()
            with closing(Rollouts(self._policy, self._concurrency)) as rollouts:
                rollouts.set_queue(self._config.episodes(self._environment, tasks))
                return [trajectory for _, trajectory in rollouts]
        except FedrobustError as error:
            return type(error)(f"On Ray's node {socket.gethostname()}: {error}")

    @cached_property
    def _policy(self) -> Policy:
        return self._config.make_policy(self._environment)
