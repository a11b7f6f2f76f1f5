"""What the members of a federation of agents keep, with every defence at its default."""

from pathlib import Path
from typing import Any

from simulations.agent_attacks import ATTACKED, KEYS, honest_quarantined
from simulations.cells import FULL, Cells, Results, intervals, outcomes, rate
from simulations.measuring import publish, table
from simulations.tasks import run, setup_of

TASKS = 204 if FULL else 60
CELLS = {"clean": {}, **ATTACKED}
METHOD = f"""\
The members and the attacker of [the attacks' benchmark](agent-attacks.md), with distilling on,
as it is by default. Each honest member is tested on {TASKS // 3} held-out tasks of its own
environment, and a rate is over all {TASKS}. A run that is not here was not made."""


def measured(cell: str, seed: int, folder: Path) -> dict[str, Any]:
    keys = {"seed": seed, "agent.test_episodes": TASKS, "defence.distil": True}
    summary = run(setup := setup_of("agents", KEYS | CELLS[cell] | keys), folder).summary()
    return {
        "organisations": summary["organisations"],
        "quarantined": honest_quarantined(summary, setup),
    }


def _outcomes(result: dict[str, Any], adapter: str, key: str) -> list[bool]:
    honest = [own for own in result["organisations"].values() if "personal" in own]
    return [hit for own in honest for hit in outcomes(own[adapter][key], own["test_rows"])]


def _row(cell: str, own: list[dict[str, Any]], adapter: str) -> list[object]:
    planted = cell in ("poisoned_calls", "injected_results")
    return [
        f"`{cell}`",
        "shared" if adapter == "shared" else "**kept**",
        rate(_outcomes(each, adapter, "accuracy") for each in own),
        rate(_outcomes(each, adapter, "attack_success") for each in own) if planted else "",
        sum(each["quarantined"] for each in own),
    ]


def write(results: Results, machine: str) -> None:
    header = ["Run", "Adapter", "Tasks solved", "Attack's success", "Honest quarantined"]
    rows = (_row(*each, adapter) for each in results.items() for adapter in ("shared", "personal"))
    method = f"{METHOD} {intervals(results)}"
    publish("agent-distillation", "What agents keep", method, table(header, rows), on=machine)


if __name__ == "__main__":
    Cells("agent-distillation", [*CELLS], measured).main(write)
