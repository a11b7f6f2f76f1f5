"""What a peer sends in a step, with 100 to 1,000 of them."""

import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from benchmarks.common.measuring import publish, table
from fedrobust import seeds
from fedrobust.data.samples import Sample
from fedrobust.lora.state_dicts import encode
from fedrobust.member.tasks import LastUpdate, Task
from fedrobust.progress import silent
from fedrobust.runtimes.gossip.topology import graph_shape
from fedrobust.simulation.gossip.rounds import GossipRounds
from fedrobust.simulation.gossip.work import PeerWork
from fedrobust.simulation.run import start_run
from fedrobust.simulation.run_folder import LearnerCache
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare
from fedrobust.testing import tiny_model

STEPS = 3
METHOD = f"""\
The real peers, codec and signatures on the default graph, for {STEPS} steps. Training is
replaced by adding noise, and the adapter is only {{size:,}} bytes, so that statuses weigh as
much as they can. The agreement at the end is not included: once in a run, it costs each peer one
adapter from every other."""


def add_noise(work: PeerWork, name: str, task: Task, memory: LastUpdate | None) -> bytes:
    """Stand in for a peer's training."""
    rng = torch.Generator().manual_seed(seeds.derive(name, task.round))
    adapter = {
        key: tensor + 0.01 * torch.randn(tensor.shape, generator=rng)
        for key, tensor in task.start.items()
    }
    return encode(adapter)


@mock.patch.object(PeerWork, "train", add_noise)
def main(folder: Path) -> None:
    keys = {
        "model.name": tiny_model(folder / "model"),
        "lora.top_layers": 1,
        "rounds": STEPS + 1,
        "schedule.mode": "gossip",
        "members.partition": "iid",
        "evaluation.every": 0,
    }
    learners = LearnerCache()
    data = [Sample.of(f"Question {number}", "yes") for number in range(1000)]
    rows = []
    for peers in (100, 300, 1000):
        scenario = load_scenario(keys | {"members.count": peers, "defence.review": False})
        setup = prepare(scenario, train=data, test=data[:4])
        began = time.perf_counter()
        run = start_run(setup, learners(scenario), folder / str(peers), None, silent)
        rounds = GossipRounds(run)
        for _ in range(STEPS):
            record = rounds.step(setup.rule)
        seconds = time.perf_counter() - began

        assert record.swarm
        bytes_per_step = record.swarm.sent / peers / STEPS
        _, neighbours = graph_shape(scenario.gossip, peers)
        rows.append([peers, neighbours, bytes_per_step, bytes_per_step / math.log2(peers), seconds])
    size = len(run.history.store.get(run.history.start.model))
    header = ["Peers", "Neighbours", "Bytes for a peer and step", "Over log₂ n", "Seconds in all"]
    publish("gossip-scale", "Gossip at scale", METHOD.format(size=size), table(header, rows))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
