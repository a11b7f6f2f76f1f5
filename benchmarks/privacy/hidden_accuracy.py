"""What hiding updates costs in accuracy, and what the coordinator can still find out."""

from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common.cells import Cells, Result, Results
from benchmarks.common.measuring import SCENARIOS, SHARED_DATA, publish, table
from benchmarks.common.tasks import run_to_end
from fedrobust.api.leaks import audit_leaks, scenario_at
from fedrobust.auditing.findings import Rate
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.simulation.scenario.setup import prepare

BANKING = SCENARIOS / "banking77.toml"
QUIET = {"evaluation.every": 0, "evaluation.samples": 0}
ATTACKS = ("none", "ipm", "alie", "scaling")
ASSISTANTS = {"data.organisations": str(SHARED_DATA / "assistants"), "defence.keep_best": False}
LEAKS = {
    "privacy.hide_updates": True,
    "members.count": 4,
    "members.partition": "iid",
    "data.train_rows": 1200,
    "rounds": 8,
    "train.epochs": 6,
}
CELLS = [f"{case}-{way}" for case in (*ATTACKS, "assistants") for way in ("clear", "hidden")]
CELLS += [f"{attack}-short" for attack in ATTACKS]

ACCURACY = """\
Settings are the defaults, on SmolLM2-135M. Banking77 is `banking77.toml`, at α = 1, where three of
ten members attack. Attackers still see every honest update. Scores are the shared adapter's: exact
match on Banking77's 400 test rows, and the mean of the eight assistants' scores. Each seed is in
brackets. The method was developed on seeds 10 to 13.

With hidden updates, the plan adds one round, which makes nine on Banking77. The last column has the
eight rounds of the clear run."""
LEAKED = """\
This is `audit --leaks` on Banking77, for one of four members with 300 rows each, who train for six
epochs. So few members and so many epochs make leaks easy to find. Canaries are found at 1% false
positives. Every member sees the shared adapter and each merge, the coordinator sees the sketches
too, and the second server sees none of these. In the clear, the coordinator has the updates."""


def measure(cell: str, seed: int, folder: Path) -> Result:
    if cell == "leaks":
        return audit_leaks(scenario_at(BANKING, LEAKS | {"seed": seed}), seed).model_dump()
    case, _, way = cell.rpartition("-")
    keys: dict[str, Any] = QUIET | {"seed": seed, "privacy.hide_updates": way != "clear"}
    if way == "short":
        keys["rounds"] = 8
    if case == "assistants":
        scenario = load_scenario(ASSISTANTS | keys)
    else:
        scenario = load_scenario(BANKING, keys | {"attack.name": case})
    history = run_to_end(prepare(scenario), folder)
    assert history.finish is not None
    scores = [result.scores["shared"].score for result in history.finish.organisations.values()]
    result = {
        "score": fmean(scores) if scores else history.finish.metrics.accuracy,
        "success": history.finish.metrics.attack_success,
    }
    print(cell, seed, result, flush=True)
    return result


def _with_each(values: list[float]) -> str:
    each = ", ".join(f"{value:.3f}" for value in values)
    return f"**{fmean(values):.3f}**" + (f" ({each})" if len(values) > 1 else "")


def _comparison(label: str, results: Results, case: str, figure: str) -> list[str]:
    ways = [results.get(f"{case}-{way}") for way in ("clear", "hidden", "short")]
    return [label, *(_with_each([run[figure] for run in runs]) if runs else "" for runs in ways)]


def write_page(results: Results, machine: str) -> None:
    rows = [_comparison(f"Banking77, `{name}`", results, name, "score") for name in ATTACKS]
    rows.append(_comparison("That backdoor's success", results, "scaling", "success"))
    rows.append(_comparison("The assistants, no attack", results, "assistants", "score"))
    leak_rows = [
        [
            report["seed"],
            leak["seen"],
            Rate(**leak["true_positives"]),
            f"{leak['epsilon']:.2f}",
            Rate(**leak["extracted"]),
        ]
        for report in results["leaks"]
        for leak in report["leaks"]
        if leak["rows"] == "canaries"
    ]
    publish(
        "hidden-accuracy",
        "Hidden updates: accuracy and leaks",
        ACCURACY,
        table(["", "In the clear", "Hidden", "Hidden, with no added round"], rows),
        "## Canaries",
        LEAKED,
        table(["Seed", "From", "Found", "ε is at least", "Extracted"], leak_rows),
        on=machine,
    )


if __name__ == "__main__":
    Cells("hidden-accuracy", [*CELLS, "leaks"], measure, seeds=(0, 1, 2)).main(write_page)
