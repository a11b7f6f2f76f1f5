"""The bytes and the time of a hidden round with a 7B model's adapters, beside Flower's SecAgg+."""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from benchmarks.common.adapters import LLAMA_7B, Adapter, make_adapters
from benchmarks.common.measuring import publish, table
from benchmarks.privacy.array_federation import ArrayFederation
from fedrobust.cli.process import tune_process
from fedrobust.flower.internals import outside_runtime
from fedrobust.runtimes.task_bodies import Body
from fedrobust.simulation.network.grid import Node, VirtualGrid

MEMBERS = 10
WAYS: dict[str, dict[str, Any]] = {
    "In the clear, float32": {"schedule.transport": "float32"},
    "In the clear, the default": {},
    "Hidden": {"privacy.hide_updates": True},
}

METHOD = """\
One round of {members} members, with random adapters of rank {rank} on every linear layer of Llama 2
7B: {megabytes:.0f} MB in float32. All parties run in turn in one process, with no training and no
network, so the seconds are the sum of everyone's work. Ours run the default defence, sign and store
everything. The bytes are all that members send and get, and all of the second server's.

SecAgg+ is Flower's own mod and workflow, on the same arrays, with {shares} shares for each key.
Three is the fewest that it allows, and so its fastest setting. It has no defence."""


def our_round(base: Adapter, trained: list[Adapter], keys: dict[str, Any]) -> list[float]:
    """Returns the megabytes, and the seconds of all members and of the servers."""
    with tempfile.TemporaryDirectory() as scratch:
        federation = ArrayFederation(Path(scratch), base, MEMBERS, keys)
        coordinator = federation.coordinator
        first_version = coordinator.history.model
        sent_bytes, member_seconds = 0, 0.0
        began = time.perf_counter()
        for member, adapter in zip(federation.members, trained, strict=True):
            member_began = time.perf_counter()
            update = member.answer(coordinator.ask(member.name), None, adapter)
            member_seconds += time.perf_counter() - member_began
            sent_bytes += len(update)
            coordinator.receive(member.name, update)
        record = coordinator.commit(coordinator.close(), federation.key)
        seconds = time.perf_counter() - began
        assert not record.kept, record.kept
        assert len(record.updates) == MEMBERS, record.refusals

        download = Body.for_node(coordinator.history, coordinator.round.model, first_version)
        total = sent_bytes + MEMBERS * len(download.content) + federation.second_server_bytes
        return [total / 1e6, member_seconds, seconds - member_seconds]


def secagg_round(base: Adapter, trained: list[Adapter], shares: int) -> list[float]:
    """As ``our_round``. It raises unless the result is the mean of the adapters."""
    sent_bytes, member_seconds = 0, 0.0

    def node(number: int, adapter: Adapter) -> Node:
        class Member(NumPyClient):
            def fit(self, parameters: Any, config: Any) -> Any:
                return [tensor.numpy() for tensor in adapter.values()], 1, {}

        def make_client(context: Context) -> Any:
            return Member().to_client()

        app = ClientApp(make_client, mods=[secaggplus_mod])
        context = Context(1, number, {}, RecordDict(), {})

        def respond(message: Message) -> Message:
            nonlocal sent_bytes, member_seconds
            sent_bytes += _count_bytes(message)
            began = time.perf_counter()
            reply = app(message, context)
            member_seconds += time.perf_counter() - began
            sent_bytes += _count_bytes(reply)
            return reply

        return Node(respond, seconds=0)

    grid = VirtualGrid({number: node(number, adapter) for number, adapter in enumerate(trained, 2)})
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=MEMBERS,
        min_available_clients=MEMBERS,
        initial_parameters=ndarrays_to_parameters([tensor.numpy() for tensor in base.values()]),
    )
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    workflow = SecAggPlusWorkflow(shares, reconstruction_threshold=shares - 1, max_weight=1)
    began = time.perf_counter()
    with outside_runtime():
        DefaultWorkflow(fit_workflow=workflow)(grid, context)
    seconds = time.perf_counter() - began

    first_array = next(iter(context.state.array_records["parameters"].values())).numpy()
    mean = np.mean([next(iter(adapter.values())).numpy() for adapter in trained], axis=0)
    np.testing.assert_allclose(first_array, mean, atol=1e-4)
    return [sent_bytes / 1e6, member_seconds, seconds - member_seconds]


def _count_bytes(message: Message) -> int:
    """The arrays' bytes. SecAgg+ sends its masked arrays as lists of bytes in a config."""
    total = sum(record.count_bytes() for record in message.content.array_records.values())
    for record in message.content.config_records.values():
        for value in record.values():
            parts = value if isinstance(value, list) else [value]
            total += sum(len(part) for part in parts if isinstance(part, bytes))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--shares", type=int, default=3)
    arguments = parser.parse_args()
    tune_process()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    base, trained = make_adapters(MEMBERS, LLAMA_7B, arguments.rank)

    results = {name: our_round(base, trained, keys) for name, keys in WAYS.items()}
    print(results, flush=True)
    results["Flower's SecAgg+"] = secagg_round(base, trained, arguments.shares)
    float32_megabytes = results["In the clear, float32"][0]
    rows = [
        [
            name,
            megabytes,
            f"{megabytes / float32_megabytes:.2f}",
            members,
            servers,
            members + servers,
        ]
        for name, (megabytes, members, servers) in results.items()
    ]
    size = sum(tensor.nbytes for tensor in base.values()) / 1e6
    publish(
        "hidden-cost",
        "Hidden updates: bytes and time",
        METHOD.format(members=MEMBERS, megabytes=size, **vars(arguments)),
        table(["", "MB", "Times float32", "Members, s", "Servers, s", "In all, s"], rows),
    )


if __name__ == "__main__":
    main()
