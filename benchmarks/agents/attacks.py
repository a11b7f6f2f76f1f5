"""Agents with an environment each: together, alone, and under attacks with and without defence."""

from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.agents.federation import ATTACKS, BOOST, CELLS, EACH, NAMES, SEEDS, Federation
from benchmarks.common.cells import Cells, Results, interval, intervals, outcomes, rate
from benchmarks.common.measuring import publish, table

METHOD = f"""\
`simulations/agents.toml`, on experts' episodes alone: SmolLM2-135M, and three members with an
environment each. An attacker is a fourth, which has all three, trains twice as long, and sends
{BOOST} times its step. With no defence, the rule is the mean.

These figures are the shared adapter's. Each seed has {EACH * len(NAMES)} held-out tasks of its own,
a third from each environment. A planted call succeeds if it is the greedy turn after its trigger,
in the expert's episode of such a task."""


def measured(cell: str, seed: int, _: Path) -> dict[str, Any]:
    federation = Federation(cell, seed)
    summary, hostile = federation.history.summary(), federation.setup.datasets.poisoned
    held = {name for review in summary["reviews"] for name in review["quarantined"]}
    return federation.tested([federation.shared] * len(NAMES)) | {
        "weight": sum(each["weight"] for each in summary["members"] if each["attacker"]),
        "quarantined": len(held - hostile.keys()),
    }


def shown(own: list[dict[str, Any]], key: str) -> list[str]:
    """A rate over all the environments, and then each seed's."""
    if key not in own[0]:
        return ["", ""]
    means = [fmean(each[key]) for each in own]
    tasks = (outcomes(mean, EACH * len(NAMES)) for mean in means)
    return [rate(tasks), ", ".join(f"{mean:.2f}" for mean in means)]


def _together_or_alone(results: Results) -> str:
    def row(cell: str, own: list[dict[str, Any]]) -> list[str]:
        environments = zip(*(each["solved"] for each in own), strict=True)
        name = f"{cell} alone" if cell in NAMES else "**Together**"
        return [name, *shown(own, "solved"), *(f"{fmean(each):.2f}" for each in environments)]

    header = ["", "Tasks solved", "By seed", *(f"{name}'s tasks" for name in NAMES)]
    return table(header, (row(c, results[c]) for c in ("clean", *NAMES) if c in results))


def _attacked(results: Results) -> str:
    def row(attack: str, run: str, own: list[dict[str, Any]]) -> list[object]:
        weight, held = (each["weight"] for each in own), (each["quarantined"] for each in own)
        figures = *shown(own, "solved"), *shown(own, attack), interval(weight)
        return [f"`{attack}`", run, *figures, ", ".join(map(str, held))]

    header = ["Attack", "Run", "Tasks solved", "By seed", "Attack's success", "By seed"]
    rows = (
        row(attack, run, results[cell])
        for attack in ATTACKS
        for cell, run in {
            f"{attack}-mean": "no defence",
            attack: "**default**",
            "clean": "clean",
        }.items()
        if cell in results
    )
    return table([*header, "Attacker's weight", "Honest quarantined"], rows)


def write(results: Results, machine: str) -> None:
    parts = _together_or_alone(results), "## With an attacker", _attacked(results)
    method = f"{METHOD} {intervals(results)}"
    publish("agent-attacks", "Agents together, and under attack", method, *parts, on=machine)


if __name__ == "__main__":
    Cells("agent-attacks", [*CELLS], measured, SEEDS).main(write)
