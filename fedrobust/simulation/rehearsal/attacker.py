"""A rehearsal's attacker: a real node that sends what the scenario's attack crafts.

It cannot see the others' updates, so its own honest one stands for them.
"""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.server_step import server_step
from fedrobust.member.tasks import Task
from fedrobust.runtimes.gossip.process import peer
from fedrobust.runtimes.node.process import Membership
from fedrobust.runtimes.node.settings import load_member_file, load_peer_file
from fedrobust.runtimes.node.worker import Worker
from fedrobust.simulation.members.adversary import Adversary
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare


def main(scenario: Path, folder: Path) -> None:
    setup, name = prepare(load_scenario(scenario)), folder.name

    class Attacker(Worker):
        @cached_property
        def _simulated(self) -> SimulatedMembers:
            return SimulatedMembers(
                setup.scenario, setup.datasets, self.learner, setup.sampler, folder / "state"
            )

        def update(self, task: Task) -> bytes:
            assert setup.attack is not None, "an attacker has an attack"
            own = self.train(task)
            rule = replace(setup.rule, f=setup.rule.tolerated(len(setup.datasets.rows)))
            pipeline = RoundPipeline.around(
                rule, task.start, setup.scenario.lora.scale, reference=own
            )
            pipeline.server_step = setup.scenario.schedule.server_step or server_step(rule, [])
            for honest in setup.datasets.honest:
                pipeline.admit(honest, own)
            adversary = Adversary(self._simulated, [name], task, pipeline)
            payload = adversary.payloads(setup.attack, setup.scenario.seed)[name]
            return task.sign(name, self.member.key, payload or b"")

    def log(event: str, message: str, **fields: object) -> None:
        print(message)

    if setup.scenario.schedule.mode == "gossip":
        peer(load_peer_file(folder / "peer.toml", {}), folder / "run", log, Attacker)
    else:
        Membership(load_member_file(folder / "member.toml", {}), folder / "state", log).run(
            Attacker
        )


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(*map(Path, sys.argv[1:]))
