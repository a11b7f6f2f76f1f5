"""A rehearsal's attacker: a real node that sends what the scenario's attack crafts.

It cannot see the others' updates, so its own honest one stands for them.
"""

import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fedrobust.deployment.joining import Membership
from fedrobust.deployment.member_settings import load_member_file, load_peer_file
from fedrobust.deployment.peering import peer
from fedrobust.deployment.worker import Worker
from fedrobust.federation.member import Task
from fedrobust.simulation.adversary import Adversary
from fedrobust.simulation.crew import Crew
from fedrobust.simulation.scenario import load_scenario
from fedrobust.simulation.setup import prepare


def main(scenario: Path, folder: Path) -> None:
    setup, name = prepare(load_scenario(scenario)), folder.name

    class Impostor(Worker):
        @cached_property
        def _crew(self) -> Crew:
            return Crew(setup.scenario, setup.cast, self.learner, setup.course, folder / "state")

        def update(self, task: Task) -> bytes:
            assert setup.attack is not None, "an attacker has an attack"
            seen = dict.fromkeys(setup.cast.honest, self.member.train(task))
            adversary = Adversary(self._crew, [name], task, seen, setup.rule, None, None)
            payload = adversary.payloads(setup.attack, setup.scenario.seed)[name]
            return self.member.seal(task, payload or b"")

    def log(event: str, message: str, **fields: object) -> None:
        print(message)

    if setup.scenario.schedule.mode == "gossip":
        peer(load_peer_file(folder / "peer.toml", {}), folder / "run", log, Impostor)
    else:
        Membership(load_member_file(folder / "member.toml", {}), folder / "state", log).run(
            Impostor
        )


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(*map(Path, sys.argv[1:]))
