"""A real node or peer that loads no model. Its updates are seeded noise, as large as the task."""

import argparse
from pathlib import Path
from unittest import mock

from fedrobust.cli.output import json_log
from fedrobust.cli.process import share_one_heap, tune_process


def main(folder: Path, only_neighbour: str | None) -> None:
    """Run the member whose files are in ``folder``.

    A peer that hears only one neighbour needs little memory, so ten such peers fit on one machine.
    """
    import torch

    from fedrobust import seeds
    from fedrobust.lora.state_dicts import encode
    from fedrobust.member.tasks import Task
    from fedrobust.runtimes import protocol
    from fedrobust.runtimes.gossip.process import peer
    from fedrobust.runtimes.gossip.topology import Topology
    from fedrobust.runtimes.node.process import MemberNode
    from fedrobust.runtimes.node.settings import PeerFile, load_node_file
    from fedrobust.runtimes.node.worker import Worker

    class NoiseWorker(Worker):
        def perform(self, kind: protocol.Kind, plan: protocol.Plan, task: Task) -> bytes:
            if kind == "done":
                self._store.update(finished=True, plan=plan)
            if kind != "train":
                figures = protocol.EvalMetrics(loss=0, accuracy=0)
                return protocol.encode_reply(protocol.Report(figures=figures))
            rng = torch.Generator().manual_seed(seeds.derive(folder.name, task.round))
            adapter = {
                key: tensor + 1e-3 * torch.randn(tensor.shape, generator=rng)
                for key, tensor in task.start.items()
            }
            update = task.sign(folder.name, self._key.signer, encode(adapter))
            return protocol.encode_reply(protocol.Report(), update)

    if only_neighbour:
        mock.patch.object(Topology, "neighbours", return_value=[only_neighbour]).start()
    settings = load_node_file(folder)
    if isinstance(settings, PeerFile):
        peer(settings, folder / "run", json_log, NoiseWorker)
    else:
        MemberNode(settings, folder / "state", json_log).run(NoiseWorker)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json-log", action="store_true")
    parser.add_argument("--hears")
    tune_process()
    share_one_heap()
    arguments = parser.parse_args()
    main(arguments.folder, arguments.hears)
