"""What the members of a federation of agents keep, once each has distilled the shared adapter."""

from pathlib import Path

from benchmarks.agents.attacks import rate_columns
from benchmarks.agents.federation import ATTACKS, SEEDS, Federation
from benchmarks.common.cells import Cells, Result, Results, explain_intervals
from benchmarks.common.measuring import publish, table
from benchmarks.common.tasks import LEARNERS
from fedrobust.member.checkpoints import Checkpoints
from fedrobust.member.teacher import Teacher
from fedrobust.simulation.members.simulated import SimulatedMembers

METHOD = """\
The defended runs, the tasks and the tests of [the attacks' benchmark](agent-attacks.md), which has
the shared adapter's figures. Each honest member distils that adapter, as it does by default, and
what it keeps is tested in its own environment. A run that is not here was not made."""


def measure(cell: str, seed: int, folder: Path) -> Result:
    federation = Federation(cell, seed)
    setup = federation.setup
    shared = federation.shared_adapter
    learner = LEARNERS(setup.scenario)
    members = SimulatedMembers(setup.scenario, setup.datasets, learner, setup.sampler, folder)
    kept_adapters = []
    for name in members.rollout_workers:
        home = members.sessions[name].at_home(Checkpoints(folder))
        _, adapter = home.keep(Teacher(learner, shared), distils=True)
        kept_adapters.append(adapter)
    return federation.test(kept_adapters)


def write_page(results: Results, machine: str) -> None:
    header = ["Run", "Tasks solved", "By seed", "Attack's success", "By seed"]
    rows = [
        [f"`{cell}`", *rate_columns(runs, "solved"), *rate_columns(runs, cell)]
        for cell, runs in results.items()
    ]
    method = f"{METHOD} {explain_intervals(results)}"
    publish("agent-distillation", "What agents keep", method, table(header, rows), on=machine)


if __name__ == "__main__":
    Cells("agent-distillation", ["clean", *ATTACKS], measure, SEEDS).main(write_page)
