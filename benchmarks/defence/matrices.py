"""Run a matrix, or resume it, and write its page of results."""

import argparse
from collections.abc import Callable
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


def percent(cell: Cell, key: str) -> str:
    each = ", ".join(f"{100 * run[key]:.0f}" for run in cell["runs"])
    return f"**{100 * cell[key]:.1f}** ({each})" if len(cell["runs"]) > 1 else each


def grid(summary: dict[str, Any], key: str, shown: Callable[[Cell], bool]) -> str:
    cells = {(c["attack"], c["defence"]): percent(c, key) for c in summary["cells"] if shown(c)}
    attacks, defences = list(dict.fromkeys(attack for attack, _ in cells)), summary["defences"]
    if len(defences) > len(summary["attacks"]):  # the longer list goes down the page
        rows = ([f"`{d}`", *(cells[a, d] for a in attacks)] for d in defences)
        return table(["", *(f"`{a}`" for a in attacks)], rows)
    rows = ([f"`{a}`", *(cells[a, d] for d in defences)] for a in attacks)
    return table(["", *(f"`{d}`" for d in defences)], rows)


def worst_cases(summary: dict[str, Any]) -> str:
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
    several = len(summary["seeds"]) > 1
    seeds = "It is the mean over the seeds, with each in brackets." if several else "One seed."
    publish(
        f"matrix-{name}",
        title,
        METHOD.format(file=file, seeds=seeds),
        "## Worst cases",
        worst_cases(summary),
        "## Accuracy",
        grid(summary, "accuracy", lambda _: True),
        "## Backdoor success",
        grid(summary, "attack_success", lambda cell: cell["attack_success"] is not None),
    )


if __name__ == "__main__":
    main()
