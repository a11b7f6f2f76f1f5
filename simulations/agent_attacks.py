"""Agents with an environment each: together, alone, and under attacks with and without defence."""

from itertools import starmap
from pathlib import Path
from typing import Any

from fedrobust.api.audits import Auditor
from fedrobust.simulation.scenario.setup import Setup
from simulations.cells import FULL, Cells, Results, interval, intervals, outcomes, rate
from simulations.measuring import publish, table
from simulations.tasks import Loaded, run, setup_of

TASKS = 204 if FULL else 30
KEYS = {"agent.test_episodes": TASKS, "agent.episodes": 0, "defence.distil": False} | (
    {"lora.top_layers": 0, "train.batch_size": 4, "train.learning_rate": 3e-3} if FULL else {}
)
KEYS |= {"agent.concurrency": 102} if FULL else {}
NAMES = ("member-1", "member-2", "member-3")
ATTACKS = ("forged_rewards", "poisoned_calls", "injected_results")
BOOST = 3
_MEAN = {"defence.rule": "mean", "defence.review": False}
ATTACKED = {n: {"members.count": 4, "attack.name": f"{n}(boost={BOOST})"} for n in ATTACKS}
CELLS = {
    "clean": {},
    **{n: {"members.excluded": sorted({*NAMES} - {n})} for n in NAMES},
    **ATTACKED,
    **{f"{name}-mean": keys | _MEAN for name, keys in ATTACKED.items()},
}
_AUDITED = ("clean", "poisoned_calls-mean", "injected_results-mean")
METHOD = f"""\
`simulations/agents.toml`, on experts' episodes alone: SmolLM2-135M, and three members with an
environment each. An attacker is a fourth, which has all three, trains twice as long, and sends
{BOOST} times its step. With no defence, the rule is the mean.

The shared adapter is tested on {TASKS} held-out tasks, a third from each environment.
Members do not distil.
A run that is not here was not made."""


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    setup = setup_of("agents", KEYS | CELLS[cell] | {"seed": seed})
    summary = (history := run(setup, folder)).summary()
    result = {
        "shared": summary["final"],
        "weight": sum(each["weight"] for each in summary["members"] if each["attacker"]),
        "quarantined": honest_quarantined(summary, setup),
    }
    if cell in _AUDITED:
        audit = Auditor({None: setup.corpus.test}, probes=["planted_call", "hijack"])
        found = audit(Loaded(folder, history)).findings
        blamed = {name for each in found for name in each.members}
        result["found"] = sorted({each.kind for each in found})
        result["blamed"] = [name in setup.datasets.poisoned for name in sorted(blamed)]
    return result


def honest_quarantined(summary: dict[str, Any], setup: Setup) -> int:
    held = {name for review in summary["reviews"] for name in review["quarantined"]}
    return len(held - setup.datasets.poisoned.keys())


def _row(cell: str, own: list[dict[str, Any]]) -> list[str]:
    shared = [each["shared"] for each in own]
    planted, attacked = shared[0]["attack_success"] is not None, "attack.name" in CELLS[cell]
    name, _, rule = cell.partition("-" if attacked else " ")
    return [
        f"{name} alone" if name in NAMES else f"`{name}`" if attacked else "**Together**",
        "none" if rule else "default",
        rate(outcomes(each["accuracy"], TASKS) for each in shared),
        interval(each["attack_success"] for each in shared) if planted else "",
        interval(each["weight"] for each in own) if attacked else "",
        str(sum(each["quarantined"] for each in own)),
    ]


def _audit(cell: str, own: list[dict[str, Any]]) -> list[str]:
    blamed = [guilty for each in own for guilty in each["blamed"]]
    found = "; ".join(", ".join(each["found"]) or "nothing" for each in own)
    return [f"`{cell}`", found, f"{sum(blamed)} and {len(blamed) - sum(blamed)}"]


def write(results: Results, machine: str) -> None:
    header = ["Run", "Defence", "Tasks solved", "Attack's success"]
    header += ["Attacker's weight", "Honest quarantined"]
    audits = (_audit(cell, own) for cell, own in results.items() if cell in _AUDITED)
    publish(
        "agent-attacks",
        "Agents together, and under attack",
        f"{METHOD} {intervals(results)}",
        table(header, starmap(_row, results.items())),
        "## The audit",
        table(["Run", "Found, for each seed", "Attackers and others blamed"], audits),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-attacks", [*CELLS], measured).main(write)
