"""Rollouts spread over Ray: one worker for each core or GPU, which keeps its policy loaded."""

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

_QUEUED = 4
"""A worker is given this many times the episodes that it runs at once."""


class _Worker:
    def __init__(
        self, config: RolloutConfig, like: EnvironmentLike, concurrency: int, folder: Path
    ) -> None:
        with suppress(OSError):  # a machine needs the caller's folder only for relative paths
            os.chdir(folder)
        self._config, self._concurrency = config, concurrency
        self._environment = environment(like)

    def run(self, tasks: Sequence[int]) -> list[Trajectory] | FedrobustError:
        try:
            self._environment.load()
            with closing(Rollouts(self._policy, self._concurrency)) as rollouts:
                rollouts.set_queue(self._config.episodes(self._environment, tasks))
                return [trajectory for _, trajectory in rollouts]
        except FedrobustError as error:
            return type(error)(f"On Ray's node {socket.gethostname()}: {error}")

    @cached_property
    def _policy(self) -> Policy:
        return self._config.made_policy()


def on_ray(
    config: RolloutConfig, like: EnvironmentLike, tasks: Sequence[int], concurrency: int
) -> Generator[Trajectory, None, None]:
    with cluster() as ray:
        have = ray.cluster_resources()
        gpus = int(have.get("GPU", 0)) * config.is_local
        count = max(1, min(len(tasks), gpus or int(have.get("CPU", 0))))
        size = max(1, min(_QUEUED * concurrency, -(-len(tasks) // count)))
        kind = ray.remote(num_cpus=1, num_gpus=min(1, gpus))(_Worker)
        workers = [kind.remote(config, like, concurrency, Path.cwd()) for _ in range(count)]
        pool = ray.util.ActorPool(workers)
        shares = [tasks[start : start + size] for start in range(0, len(tasks), size)]
        for done in pool.map_unordered(lambda worker, share: worker.run.remote(share), shares):
            if isinstance(done, FedrobustError):
                raise done
            yield from done
