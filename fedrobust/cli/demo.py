"""``fedrobust demo``."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from fedrobust.cli.options import Json, Out, Overrides, parsed
from fedrobust.cli.output import describe_organisations, emit, meter, name_adapters, say, table

_HALVES = {
    "undefended": {
        "defence.rule": "mean",
        "defence.review": False,
        "defence.keep_best": False,
        "defence.screen": False,
    },
    "defended": {},
}
_QUICK = {"evaluation.every": 0, "evaluation.samples": 0}


def demo(out: Out = Path("runs/demo"), overrides: Overrides = None, as_json: Json = False) -> None:
    """Ten organisations tune a small model while three attack, undefended and then defended."""
    from fedrobust.report.pages import REPORT, write_report
    from fedrobust.settings import changed
    from fedrobust.simulation.run_folder import Learners, RunFolder
    from fedrobust.simulation.scenario.settings import DEMO, Scenario, load_scenario
    from fedrobust.simulation.scenario.setup import prepare, recorded_in

    keys = parsed(overrides, Scenario)
    scenario = load_scenario(DEMO, keys)
    if _is_consortium(out, keys):
        own = {"data.organisations": _write_organisations(out / "organisations")}
        scenario = load_scenario(DEMO | _QUICK | own, keys)
    halves = {
        name: prepare(changed(scenario, half, "The demo"), recorded=recorded_in(out / name))
        for name, half in _HALVES.items()
    }
    learners, summaries = Learners(), {}
    for name, setup in halves.items():
        with (
            meter(f"{name.capitalize()}: ") as progress,
            closing(RunFolder(setup, out / name, progress, learners)) as run,
        ):
            history = run.finish(setup.rule)
            write_report(history)
        summaries[name] = history.summary()
    if as_json:
        emit(summaries)
        return
    _describe(summaries)
    defended = out / "defended"
    say(f"Report:  {defended / REPORT}")
    name_adapters(defended)


def _is_consortium(out: Path, keys: Mapping[str, Any]) -> bool:
    """Not where the user gives the data or the members, or where a run of one task is stored."""
    from fedrobust.ledger.history import History

    stored = History.find(out / "undefended")
    if stored and stored.start.scenario["data"].get("organisations") is None:
        return False
    return not any(key.partition(".")[0] in ("data", "members", "agent") for key in keys)


def _write_organisations(folder: Path) -> Path:
    """As files, so that they show the layout, and so that other commands can read them."""
    from fedrobust import files
    from fedrobust.simulation.scenario.demo_task import demo_organisations

    for name, splits in demo_organisations():
        for split, rows in splits.items():
            answered = split != "unanswered"
            plain = (
                {"prompt": r.prompt} | ({"response": r.answer} if answered else {}) for r in rows
            )
            lines = "".join(f"{json.dumps(row)}\n" for row in plain)
            files.write_bytes(folder / name / f"{split}.jsonl", lines.encode())
    return folder


def _describe(summaries: Mapping[str, Any]) -> None:
    from fedrobust.report.pages import figure

    defended, runs = summaries["defended"], summaries.values()
    scenario, members, initial = defended["scenario"], defended["members"], defended["initial"]
    attackers = sum(member["attacker"] for member in members)
    say(f"{scenario['model']['name']}, {len(members)} members, {scenario['rounds']} rounds.")
    say(f"{attackers} of the members attack with {scenario['attack']['name']}.\n")
    labels = {"accuracy": "Exact match", "loss": "Test loss", "attack_success": "Backdoor success"}
    rows = [
        [label, figure(initial[key]), *(figure(run["final"][key]) for run in runs)]
        for key, label in labels.items()
        if initial[key] is not None
    ]
    weights = (sum(m["weight"] for m in run["members"] if m["attacker"]) for run in runs)
    halves = (f"{name.capitalize()} ({run['rules'][0]})" for name, run in summaries.items())
    table(["", "Untuned", *halves], [*rows, ["Attackers' weight", "", *map(figure, weights)]])
    say()
    describe_organisations(defended)
