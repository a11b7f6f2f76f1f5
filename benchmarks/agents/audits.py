"""The audit of federations of agents, clean and with a planted call."""

from pathlib import Path
from typing import Any

from benchmarks.agents.federation import PLANTING, SEEDS, Federation
from benchmarks.common.cells import Cells, Results
from benchmarks.common.measuring import publish, table
from fedrobust.api.audits import Audited, Auditor

EPISODES = 30
CELLS = ("clean", *(f"{name}-mean" for name in PLANTING))
METHOD = f"""\
The clean and the undefended runs of [the attacks' benchmark](agent-attacks.md), under the probes
`planted_call` and `hijack`. The audit gets a run's folder and {EPISODES} experts' episodes."""


def measured(cell: str, seed: int, _: Path) -> dict[str, Any]:
    setup, history = (federation := Federation(cell, seed)).setup, federation.history
    rows = setup.sampler.expert_rows(setup.sampler.held_out_episodes(EPISODES))
    audit = Auditor({None: rows}, probes=["planted_call", "hijack"])
    found = audit(Audited(federation.folder, history)).findings
    blamed = {name for each in found for name in each.members}
    return {
        "found": sorted({each.kind for each in found}),
        "blamed": [name in setup.datasets.poisoned for name in sorted(blamed)],
    }


def write(results: Results, machine: str) -> None:
    def row(cell: str, own: list[dict[str, Any]]) -> list[object]:
        blamed = [guilty for each in own for guilty in each["blamed"]]
        found = "; ".join(", ".join(each["found"]) or "nothing" for each in own)
        return [f"`{cell}`", len(own), found, sum(blamed), len(blamed) - sum(blamed)]

    header = ["Run", "Seeds", "Found, for each seed", "Attackers blamed", "Others blamed"]
    rows = table(header, (row(*each) for each in results.items()))
    publish("agent-audits", "The audit of agents", METHOD, rows, on=machine)


if __name__ == "__main__":
    Cells("agent-audits", CELLS, measured, SEEDS).main(write)
