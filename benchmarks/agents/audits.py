"""The audit of federations of agents, clean and with a planted call."""

from pathlib import Path

from benchmarks.agents.federation import PLANTING, SEEDS, Federation
from benchmarks.common.cells import Cells, Result, Results
from benchmarks.common.measuring import publish, table
from fedrobust.api.audits import Audited, Auditor

EPISODES = 30
CELLS = ("clean", *(f"{name}-mean" for name in PLANTING))
METHOD = f"""\
The clean and the undefended runs of [the attacks' benchmark](agent-attacks.md), under the probes
`planted_call` and `hijack`. The audit gets a run's folder and {EPISODES} experts' episodes."""


def measure(cell: str, seed: int, _folder: Path) -> Result:
    """Audit a run. ``blamed`` says, for each member that was blamed, whether it had attacked."""
    federation = Federation(cell, seed)
    setup = federation.setup
    history = federation.history
    rows = setup.sampler.expert_rows(setup.sampler.held_out_episodes(EPISODES))
    audit = Auditor({None: rows}, probes=["planted_call", "hijack"])
    findings = audit(Audited(federation.folder, history)).findings
    blamed = {name for finding in findings for name in finding.members}
    return {
        "found": sorted({finding.kind for finding in findings}),
        "blamed": [name in setup.datasets.poisoned for name in sorted(blamed)],
    }


def write_page(results: Results, machine: str) -> None:
    rows = []
    for cell, runs in results.items():
        found = "; ".join(", ".join(run["found"]) or "nothing" for run in runs)
        attackers = sum(run["blamed"].count(True) for run in runs)
        others = sum(run["blamed"].count(False) for run in runs)
        rows.append([f"`{cell}`", len(runs), found, attackers, others])
    header = ["Run", "Seeds", "Found, for each seed", "Attackers blamed", "Others blamed"]
    publish("agent-audits", "The audit of agents", METHOD, table(header, rows), on=machine)


if __name__ == "__main__":
    Cells("agent-audits", CELLS, measure, SEEDS).main(write_page)
