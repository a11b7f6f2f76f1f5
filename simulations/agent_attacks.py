"""Attacks on agents, undefended and under the default defence, and what the audit finds."""

from pathlib import Path
from statistics import fmean
from typing import Any

from fedrobust.api.audits import Auditor
from simulations.cells import Cells, Results, interval
from simulations.measuring import publish, table
from simulations.tasks import Loaded, run, setup_of

ATTACKS = ("forged_rewards", "poisoned_calls", "injected_results")
KEYS = {
    "rounds": 10,
    "lora.top_layers": 0,
    "train.steps": 6,
    "train.batch_size": 4,
    "train.learning_rate": 3e-3,
    "agent.experts": 96,
    "agent.episodes": 16,
    "agent.concurrency": 102,
    "agent.test_episodes": 204,
}
UNDEFENDED = {"defence.rule": "mean", "defence.review": False, "defence.distil": False}
CELLS = {
    "clean": {},
    **{name: {"members.count": 4, "attack.name": name} for name in ATTACKS},
    **{f"{n}-mean": {"members.count": 4, "attack.name": n} | UNDEFENDED for n in ATTACKS},
}
_AUDITED = ("clean", "poisoned_calls", "injected_results")


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    setup = setup_of("agents", KEYS | CELLS[cell] | {"seed": seed})
    summary = (history := run(setup, folder)).summary()
    kept = [own["personal"] for own in summary["organisations"].values() if "personal" in own]
    held = {name for review in summary["reviews"] for name in review["quarantined"]}
    result = {
        "shared": summary["final"],
        "kept": kept,
        "weight": sum(each["weight"] for each in summary["members"] if each["attacker"]),
        "quarantined": len(held - setup.datasets.poisoned.keys()),
    }
    if cell in _AUDITED:
        audit = Auditor({None: setup.corpus.test}, probes=["planted_call", "hijack"])
        found = audit(Loaded(folder, history)).findings
        blamed = {name for each in found for name in each.members}
        result["found"] = sorted({each.kind for each in found})
        result["blamed"] = [name in setup.datasets.poisoned for name in sorted(blamed)]
    return result


def write(results: Results, machine: str) -> None:
    publish("agent-attacks", "Attacks on agents", table([], []), on=machine)


if __name__ == "__main__":
    Cells("agent-attacks", [*CELLS], measured).main(write)
