"""A real node or peer that loads no model. Its updates are seeded noise, as large as the task."""

import argparse
from pathlib import Path
from unittest import mock

from fedrobust.cli.output import json_log
from fedrobust.cli.process import share_one_heap, tune_process


def main(folder: Path, hears: str | None) -> None:
    """A peer that ``hears`` only one other needs little memory, so ten fit on one machine."""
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

    class Noise(Worker):
        def perform(self, kind: protocol.Kind, plan: protocol.Plan, task: Task) -> bytes:
            if kind == "done":
                self._store.update(finished=True, plan=plan)
            if kind != "train":
                return protocol.encode_reply(
                    protocol.Report(figures=protocol.EvalMetrics(loss=0, accuracy=0))
                )
            rng = torch.Generator().manual_seed(seeds.derive(folder.name, task.round))
            moved = {
                k: t + 1e-3 * torch.randn(t.shape, generator=rng) for k, t in task.start.items()
            }
            return protocol.encode_reply(
                protocol.Report(), task.sign(folder.name, self._key.signer, encode(moved))
            )

    if hears:
        mock.patch.object(Topology, "neighbours", return_value=[hears]).start()
    if isinstance(settings := load_node_file(folder), PeerFile):
        peer(settings, folder / "run", json_log, Noise)
    else:
        MemberNode(settings, folder / "state", json_log).run(Noise)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json-log", action="store_true")
    parser.add_argument("--hears")
    tune_process()
    share_one_heap()
    main((arguments := parser.parse_args()).folder, arguments.hears)
