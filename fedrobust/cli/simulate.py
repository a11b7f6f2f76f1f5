"""``fedrobust simulate`` and ``compare``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fedrobust import plug_ins
from fedrobust.cli.options import Json, Out, Overrides, parsed
from fedrobust.cli.output import describe_run, emit, meter, name_adapters, say, table, tell

_WORST = ["No attack", "Highest loss", "Highest backdoor success", "Step", "Layers that were on"]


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
    plug_ins.search_in(*([scenario.parent] if scenario else []), Path())
    if scenario is None and not keys.keys() & {"attack.name", ORGANISATIONS}:
        tell(
            f"With no scenario file, the demo's attackers take part ({DEMO['attack.name']}). "
            "For a run without them, add --set attack.name=none."
        )
    with meter() as progress:
        simulation = simulations.Simulation(scenario, out, overrides=keys, progress=progress)
        for line in simulation.plan():
            tell(line)
        outcome = simulation.finish()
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
    summary = outcome.summary
    for setting in summary["settings"]:
        say(f"At {setting}:" * bool(setting))
        ranking = (row for row in summary["worst_case"] if row["setting"] == setting)
        table(
            ["Defence", f"Lowest {summary['metric'] or 'accuracy'}", *_WORST],
            map(_worst_case, ranking),
        )
    for warning in summary["warnings"]:
        say(f"Warning: {warning}")
    say(f"\nHeat map: {outcome.report}\nFor a paper: {out / CSV}, {LATEX} and {PLOTS}/")


def _worst_case(row: Mapping[str, Any]) -> list[str]:
    from fedrobust.report.pages import figure

    return [
        row["defence"],
        f"{figure(row['accuracy'])} {row['attack']}",
        figure(row["no_attack"]),
        figure(row["loss"]),
        f"{figure(row['attack_success'])} {row['backdoor'] or ''}",
        f"{row['server_step']:g}",
        ", ".join(row["layers"]),
    ]
