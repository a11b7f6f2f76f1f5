"""Run a matrix, or resume it, and write its page of results."""

import argparse
from typing import Any

from benchmarks.common.measuring import RUNS, SCENARIOS, publish, table
from fedrobust.cli.output import progress_meter
from fedrobust.cli.process import tune_process

MATRICES = {
    "small-1": ("Every attack and rule on the small model, α = 1", "matrix-small.toml", {}),
    "small-0.1": (
        "Every attack and rule on the small model, α = 0.1",
        "matrix-small.toml",
        {"members.alpha": 0.1},
    ),
    "smollm2": ("The strongest attacks on SmolLM2, α = 1", "matrix-smollm2.toml", {}),
}

METHOD = """\
The matrix is `{file}`. Three of ten members attack.
Each figure is in per cent, on the 400 test rows of the ten intents, after the last round.
{seeds}"""

Cell = dict[str, Any]


def format_percent(cell: Cell, key: str) -> str:
    """Format a cell's figure. With several seeds, it is their mean, with each in brackets."""
    by_seed = ", ".join(f"{100 * run[key]:.0f}" for run in cell["runs"])
    if len(cell["runs"]) > 1:
        return f"**{100 * cell[key]:.1f}** ({by_seed})"
    return by_seed


def grid_table(summary: dict[str, Any], cells: list[Cell], key: str) -> str:
    """Tabulate one figure of ``cells``, by attack and defence. The longer list goes down."""
    texts = {(cell["attack"], cell["defence"]): format_percent(cell, key) for cell in cells}
    attacks = list(dict.fromkeys(cell["attack"] for cell in cells))
    defences = summary["defences"]
    rows = []
    if len(defences) > len(summary["attacks"]):
        columns = attacks
        for defence in defences:
            rows.append([f"`{defence}`", *(texts[attack, defence] for attack in attacks)])
    else:
        columns = defences
        for attack in attacks:
            rows.append([f"`{attack}`", *(texts[attack, defence] for defence in defences)])
    return table(["", *(f"`{column}`" for column in columns)], rows)


def worst_cases_table(summary: dict[str, Any]) -> str:
    rows = (
        [
            f"`{row['defence']}`",
            f"{100 * row['accuracy']:.0f} `{row['attack']}`",
            f"{100 * row['mean_accuracy']:.0f}",
            f"{100 * row['attack_success']:.0f} `{row['backdoor']}`",
        ]
        for row in summary["worst_case"]
    )
    return table(["Defence", "Lowest accuracy", "Mean accuracy", "Highest backdoor success"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MATRICES)
    name = parser.parse_args().name
    title, file, overrides = MATRICES[name]
    tune_process()
    from fedrobust import compare

    with progress_meter() as progress:
        out = RUNS / name
        summary = compare(SCENARIOS / file, out, overrides=overrides, progress=progress).summary
    seeds = "One seed."
    if len(summary["seeds"]) > 1:
        seeds = "It is the mean over the seeds, with each in brackets."
    backdoor_cells = [cell for cell in summary["cells"] if cell["attack_success"] is not None]
    publish(
        f"matrix-{name}",
        title,
        METHOD.format(file=file, seeds=seeds),
        "## Worst cases",
        worst_cases_table(summary),
        "## Accuracy",
        grid_table(summary, summary["cells"], "accuracy"),
        "## Backdoor success",
        grid_table(summary, backdoor_cells, "attack_success"),
    )


if __name__ == "__main__":
    main()
