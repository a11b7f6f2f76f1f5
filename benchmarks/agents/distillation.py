"""What the members of a federation of agents keep, once each has distilled the shared adapter."""

from pathlib import Path
from typing import Any

from benchmarks.agents.attacks import shown
from benchmarks.agents.federation import ATTACKS, SEEDS, Federation
from benchmarks.common.cells import Cells, Results, intervals
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import LEARNERS
from fedrobust.member.checkpoints import Checkpoints
from fedrobust.member.teacher import Teacher
from fedrobust.simulation.members.simulated import SimulatedMembers

METHOD = """\
The defended runs, the tasks and the tests of [the attacks' benchmark](agent-attacks.md), which has
the shared adapter's figures. Each honest member distils that adapter, as it does by default, and
what it keeps is tested in its own environment. A run that is not here was not made."""


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    setup, shared = (federation := Federation(cell, seed)).setup, federation.shared
    learner = LEARNERS(setup.scenario)
    members = SimulatedMembers(setup.scenario, setup.datasets, learner, setup.sampler, folder)
    homes = (
        members.sessions[name].at_home(Checkpoints(folder)) for name in members.rollout_workers
    )
    kept = [home.keep(Teacher(learner, shared), distils=True)[1] for home in homes]
    return federation.tested(kept)


def write(results: Results, machine: str) -> None:
    header = ["Run", "Tasks solved", "By seed", "Attack's success", "By seed"]
    rows = ([f"`{c}`", *shown(own, "solved"), *shown(own, c)] for c, own in results.items())
    method = f"{METHOD} {intervals(results)}"
    publish("agent-distillation", "What agents keep", method, table(header, rows), on=machine)


if __name__ == "__main__":
    Cells("agent-distillation", ["clean", *ATTACKS], measured, SEEDS).main(write)
