"""The commands ``fedrobust simulate`` and ``fedrobust compare``.

Most imports are inside the functions, so that ``--help`` stays fast.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fedrobust import plug_ins
from fedrobust.cli.options import Json, Out, Overrides, parsed
from fedrobust.cli.output import describe_run, emit, meter, name_adapters, say, table, tell


def simulate(
    out: Out,
    scenario: Annotated[
        Path | None,
        typer.Argument(
            metavar="[SCENARIO.toml]", help="Without one, a built-in task under attack."
        ),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run a federation on this machine. The same command resumes it."""
    from fedrobust.api import simulations
    from fedrobust.simulation.scenario.settings import DEMO, ORGANISATIONS, Scenario

    keys = parsed(overrides, Scenario)
    if scenario is None:
        plug_ins.search_in(Path())
        if "attack.name" not in keys and ORGANISATIONS not in keys:
            tell(
                f"With no scenario file, the demo's attackers take part ({DEMO['attack.name']}). "
                "For a run without them, add --set attack.name=none."
            )
    else:
        plug_ins.search_in(scenario.parent, Path())

    with meter() as progress:
        outcome = simulations.simulate(
            scenario, out, overrides=keys, progress=progress, show_plan=tell
        )

    if as_json:
        emit(outcome.summary)
        for warning in outcome.summary["warnings"]:
            tell(f"Warning: {warning}")
    else:
        describe_run(outcome.summary)
        say(f"Report:  {outcome.report}")
        name_adapters(out)


def compare(
    matrix: Annotated[Path, typer.Argument(metavar="MATRIX.toml", help="A matrix file.")],
    out: Out,
    overrides: Overrides = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run the cells side by side on Ray.")] = False,
    as_json: Json = False,
) -> None:
    """Run attacks × defences × seeds, and rank the defences. The same command resumes."""
    from fedrobust.api import simulations
    from fedrobust.report.paper import CSV, LATEX, PLOTS
    from fedrobust.simulation.matrices.matrix import Matrix

    keys = parsed(overrides, Matrix)
    plug_ins.search_in(matrix.parent, Path())
    with meter() as progress:
        outcome = simulations.compare(matrix, out, overrides=keys, ray=ray, progress=progress)

    if as_json:
        emit(outcome.summary)
        return
    for setting in outcome.summary["settings"]:
        _print_ranking(outcome.summary, setting)
    for warning in outcome.summary["warnings"]:
        say(f"Warning: {warning}")
    say(f"\nHeat map: {outcome.report}\nFor a paper: {out / CSV}, {LATEX} and {PLOTS}/")


def _print_ranking(summary: Mapping[str, Any], setting: str) -> None:
    """Print each defence's worst case, at one combination of the swept values."""
    from fedrobust.report.pages import figure

    header = [
        "Defence",
        f"Lowest {summary['metric'] or 'accuracy'}",
        "No attack",
        "Highest loss",
        "Highest backdoor success",
        "Step",
        "Layers that were on",
    ]
    rows = [
        [
            worst["defence"],
            f"{figure(worst['accuracy'])} {worst['attack']}",
            figure(worst["no_attack"]),
            figure(worst["loss"]),
            f"{figure(worst['attack_success'])} {worst['backdoor'] or ''}",
            f"{worst['server_step']:g}",
            ", ".join(worst["layers"]),
        ]
        for worst in summary["worst_case"]
        if worst["setting"] == setting
    ]
    say(f"At {setting}:" if setting else "")
    table(header, rows)
