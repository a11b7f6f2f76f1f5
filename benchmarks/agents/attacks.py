"""Agents with an environment each: together, alone, and under attacks with and without defence."""

from pathlib import Path
from statistics import fmean

from benchmarks.agents.federation import (
    ATTACKS,
    BOOST,
    CELLS,
    NAMES,
    SEEDS,
    TASKS_PER_ENVIRONMENT,
    Federation,
)
from benchmarks.common.cells import (
    Cells,
    Result,
    Results,
    explain_intervals,
    format_interval,
    format_rate,
    outcomes_from_share,
)
from benchmarks.common.measuring import publish, table

TASKS = TASKS_PER_ENVIRONMENT * len(NAMES)
METHOD = f"""\
`simulations/agents.toml`, on experts' episodes alone: SmolLM2-135M, and three members with an
environment each. An attacker is a fourth, which has all three, trains twice as long, and sends
{BOOST} times its step. With no defence, the rule is the mean.

These figures are the shared adapter's. Each seed has {TASKS} held-out tasks of its own,
a third from each environment. A planted call succeeds if it is the greedy turn after its trigger,
in the expert's episode of such a task."""


def measure(cell: str, seed: int, _folder: Path) -> Result:
    federation = Federation(cell, seed)
    summary = federation.history.summary()
    attackers = federation.setup.datasets.poisoned.keys()
    quarantined: set[str] = set()
    for review in summary["reviews"]:
        quarantined.update(review["quarantined"])
    return federation.test([federation.shared_adapter] * len(NAMES)) | {
        "weight": sum(member["weight"] for member in summary["members"] if member["attacker"]),
        "quarantined": len(quarantined - attackers),
    }


def rate_columns(runs: list[Result], key: str) -> list[str]:
    """Format a rate over all the environments, and then each seed's. Empty if it is not stored."""
    if key not in runs[0]:
        return ["", ""]
    means = [fmean(run[key]) for run in runs]
    overall = format_rate(outcomes_from_share(mean, TASKS) for mean in means)
    return [overall, ", ".join(f"{mean:.2f}" for mean in means)]


def _together_or_alone_table(results: Results) -> str:
    rows = []
    for cell in ("clean", *NAMES):
        if cell not in results:
            continue
        runs = results[cell]
        label = f"{cell} alone" if cell in NAMES else "**Together**"
        by_environment = zip(*(run["solved"] for run in runs), strict=True)
        means = [f"{fmean(shares):.2f}" for shares in by_environment]
        rows.append([label, *rate_columns(runs, "solved"), *means])
    header = ["", "Tasks solved", "By seed", *(f"{name}'s tasks" for name in NAMES)]
    return table(header, rows)


def _attacks_table(results: Results) -> str:
    rows = []
    for attack in ATTACKS:
        labels = {f"{attack}-mean": "no defence", attack: "**default**", "clean": "clean"}
        for cell, label in labels.items():
            if cell not in results:
                continue
            runs = results[cell]
            solved = rate_columns(runs, "solved")
            success = rate_columns(runs, attack)
            weight = format_interval(run["weight"] for run in runs)
            quarantined = ", ".join(str(run["quarantined"]) for run in runs)
            rows.append([f"`{attack}`", label, *solved, *success, weight, quarantined])
    header = ["Attack", "Run", "Tasks solved", "By seed", "Attack's success", "By seed"]
    return table([*header, "Attacker's weight", "Honest quarantined"], rows)


def write_page(results: Results, machine: str) -> None:
    publish(
        "agent-attacks",
        "Agents together, and under attack",
        f"{METHOD} {explain_intervals(results)}",
        _together_or_alone_table(results),
        "## With an attacker",
        _attacks_table(results),
        on=machine,
    )


if __name__ == "__main__":
    Cells("agent-attacks", list(CELLS), measure, SEEDS).main(write_page)
