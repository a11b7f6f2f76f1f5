"""A rehearsal's attacker: a real node or peer that sends what the scenario's attack crafts.

``LocalCluster`` starts it as a process:

    python -m fedrobust.simulation.rehearsal.attacker SCENARIO.toml MEMBER_FOLDER
"""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.server_step import server_step
from fedrobust.ledger.records import Verdict
from fedrobust.lora.state_dicts import Tensors
from fedrobust.member.tasks import Task
from fedrobust.review.messages import ReviewRequest
from fedrobust.runtimes.gossip.process import peer
from fedrobust.runtimes.node.process import MemberNode
from fedrobust.runtimes.node.settings import load_member_file, load_peer_file
from fedrobust.runtimes.node.worker import Worker
from fedrobust.runtimes.protocol import Plan, SilenceError
from fedrobust.settings import read_toml
from fedrobust.simulation.members.adversary import Adversary, signed_attack
from fedrobust.simulation.members.reviewers import attacker_verdict
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import Setup, prepare


def main(scenario_file: Path, folder: Path) -> None:
    """Take part in the rehearsal as the member whose ``folder`` this is."""
    # The file is passed as a table, because it has recorded keys that a user's file may not have.
    setup = prepare(load_scenario(read_toml(scenario_file)))
    name = folder.name
    silent_rounds: set[int] = set()

    class AttackingWorker(Worker):
        """A node's worker, with the attack in place of its honest updates and verdicts."""

        @cached_property
        def _simulated_members(self) -> SimulatedMembers:
            return SimulatedMembers(
                setup.scenario, setup.datasets, self.learner, setup.sampler, folder / "state"
            )

        def update(self, task: Task) -> bytes:
            assert setup.attack is not None, "an attacker has an attack"
            if task.round in silent_rounds:  # a coordinator asks again until its deadline
                raise SilenceError
            pipeline = _guess_pipeline(setup, task, honest_update=self.train(task))
            adversary = Adversary(self._simulated_members, [name], task, pipeline)
            payload = adversary.payloads(setup.attack, setup.scenario.seed)[name]
            if payload is None:
                silent_rounds.add(task.round)
                raise SilenceError
            return signed_attack(self.member, task, payload)

        def judge(self, plan: Plan, request: ReviewRequest) -> Verdict:
            verdict = attacker_verdict(setup.scenario, setup.datasets, request)
            if verdict is None:
                raise SilenceError
            return verdict

    if setup.scenario.schedule.mode == "gossip":
        peer_settings = load_peer_file(folder / "peer.toml", overrides={})
        peer(peer_settings, folder / "run", _log, AttackingWorker)
    else:
        settings = load_member_file(folder / "member.toml", overrides={})
        MemberNode(settings, folder / "state", _log).run(AttackingWorker)


def _guess_pipeline(setup: Setup, task: Task, honest_update: Tensors) -> RoundPipeline:
    """The attacker's model of the defence in this round.

    A real attacker cannot see the others' updates, so it assumes that each equals its honest one.
    """
    scenario = setup.scenario
    rule = replace(setup.rule, f=setup.rule.tolerated(len(setup.datasets.rows)))
    pipeline = RoundPipeline.around(rule, task.start, scenario.lora.scale, reference=honest_update)
    pipeline.server_step = scenario.schedule.server_step or server_step(rule, earlier=[])
    for name in setup.datasets.honest:
        pipeline.admit(name, honest_update)
    return pipeline


def _log(event: str, message: str, **fields: object) -> None:
    print(message)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(*map(Path, sys.argv[1:]))
