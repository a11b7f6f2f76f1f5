"""Train a simulation's honest members on Flower's Ray runtime.

The coordinator and the attackers stay in this process. Flower runs them in a thread of its own,
and gives them a grid that reaches the members.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedrobust.errors import FedrobustError
from fedrobust.flower.messages import reply_to
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.ray.cluster import private_ray
from fedrobust.simulation.scenario.corpus import task_sampler
from fedrobust.simulation.scenario.datasets import MemberDatasets
from fedrobust.simulation.scenario.settings import Scenario
from fedrobust.training import devices
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings

_START_SECONDS = 120


def with_members_on_ray(
    scenario: Scenario, datasets: MemberDatasets, folder: Path, serve: Callable[[Grid], None]
) -> None:
    """Start a Flower node for each honest member, and call ``serve`` with the grid of them."""
    node_count = len(datasets.honest)
    threads = torch.get_num_threads()
    server = ServerApp()
    failures: list[Exception] = []

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        try:
            _wait_for_nodes(grid, node_count)
            serve(grid)
        except Exception as error:  # noqa: BLE001 (raised again below, from the caller's thread)
            failures.append(error)

    uses_gpu = devices.is_cuda(devices.named(scenario.model.device)[0])
    backend: Any = {
        "client_resources": {
            "num_cpus": min(threads, len(os.sched_getaffinity(0))),
            "num_gpus": 1.0 if uses_gpu else 0.0,
        },
        "init_args": {"include_dashboard": False},
    }
    with private_ray(scenario.model.device), _quiet_flower():
        from flwr.simulation import run_simulation  # imports Ray, which reads its settings then

        client = _make_client(scenario, datasets, folder.absolute(), threads)
        run_simulation(server, client, node_count, backend_config=backend)
    if failures:
        raise failures[0]


def worker_learner(scenario: Scenario) -> Learner:
    """A Ray worker's model. It is cached in the process, since a Ray task has no other state."""
    model = scenario.model
    if model.device.startswith("cuda"):  # a worker sees one GPU, whatever its number was
        model = model.model_copy(update={"device": "cuda"})
    return _load_learner(model.model_dump_json(), scenario.lora.model_dump_json())


@lru_cache(maxsize=1)
def _load_learner(model_json: str, lora_json: str) -> Learner:
    model = ModelSettings.model_validate_json(model_json)
    return Learner(model, LoraSettings.model_validate_json(lora_json))


def _wait_for_nodes(grid: Grid, node_count: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while len(list(grid.get_node_ids())) < node_count:
        if time.monotonic() > deadline:
            raise FedrobustError("Flower's Ray runtime did not start; its error is above.")
        time.sleep(0.1)


def _make_client(
    scenario: Scenario, datasets: MemberDatasets, folder: Path, threads: int
) -> ClientApp:
    """The app that every node runs. Each message names the member that is to answer it."""
    client = ClientApp()

    @client.train()
    def train(message: Message, _: Context) -> Message:
        torch.set_num_threads(threads)  # another number of threads would round differently
        learner = worker_learner(scenario)
        members = SimulatedMembers(scenario, datasets, learner, task_sampler(scenario), folder)
        reply = reply_to(message, members.respond)
        assert reply is not None, "honest members always reply"
        return reply

    return client


@contextmanager
def _quiet_flower() -> Iterator[None]:
    """Let Flower log only errors."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
