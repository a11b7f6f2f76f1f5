"""``fedrobust demo``."""

from contextlib import closing
from pathlib import Path

from fedrobust.cli.meter import meter
from fedrobust.cli.options import Json, Out, Overrides
from fedrobust.cli.output import emit, say, table


def demo(out: Out = Path("runs/demo"), overrides: Overrides = None, as_json: Json = False) -> None:
    """Tune a small model with 3 attackers among 10, first undefended and then defended."""
    from fedrobust import files
    from fedrobust.ledger.verification import ADAPTER
    from fedrobust.report.pages import REPORT, figure, run_page
    from fedrobust.settings import parse_override
    from fedrobust.simulation.run_folder import Learners, RunFolder
    from fedrobust.simulation.scenario import Scenario, load_scenario
    from fedrobust.simulation.setup import prepare

    scenario = load_scenario(None, dict(parse_override(t, Scenario) for t in overrides or ()))
    bare = scenario.model_copy(
        update={"defence": scenario.defence.model_copy(update={"review": False})}
    )
    halves = {"undefended": prepare(bare, rule="mean"), "defended": prepare(scenario)}
    learners, summaries = Learners(), {}
    for name, setup in halves.items():
        with (
            meter(f"{name.capitalize()}: ") as progress,
            closing(RunFolder(setup, out / name, progress, learners)) as run,
        ):
            history = run.finish(setup.rule)
            files.write_bytes(run.path / REPORT, run_page(history))
        summaries[name] = history.summary()
    if as_json:
        emit(summaries)
        return

    cast = halves["defended"].cast
    say(f"{scenario.model.name}, {len(cast.rows)} members, {scenario.rounds} rounds.")
    say(f"{len(cast.poisoned)} of the members attack with {scenario.attack.name}.\n")
    labels = {"accuracy": "Exact match", "loss": "Test loss", "attack_success": "Backdoor success"}
    initial, runs = summaries["defended"]["initial"], summaries.values()
    rows = [
        [label, figure(initial[key]), *(figure(run["final"][key]) for run in runs)]
        for key, label in labels.items()
        if initial[key] is not None
    ]
    weights = (sum(m["weight"] for m in run["members"] if m["attacker"]) for run in runs)
    header = ["", "Untuned", *(f"{n.capitalize()} ({s.rule})" for n, s in halves.items())]
    table(header, [*rows, ["Attackers' weight", "", *map(figure, weights)]])
    say(f"\nReport:  {out / 'defended' / REPORT}\nAdapter: {out / 'defended' / ADAPTER}")
