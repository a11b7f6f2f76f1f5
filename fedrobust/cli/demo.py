"""The command ``fedrobust demo``: one scenario under attack, run without defences and with them.

Most imports are inside the functions, so that ``--help`` stays fast.
"""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from fedrobust.cli.options import Json, Out, Overrides, parse_overrides
from fedrobust.cli.output import print_json, progress_meter, say, table
from fedrobust.cli.summaries import describe_organisations, print_adapter_paths

_RUNS: dict[str, dict[str, Any]] = {
    "undefended": {
        "defence.rule": "mean",
        "defence.review": False,
        "defence.keep_best": False,
        "defence.screen": False,
    },
    "defended": {},
}
"""The name of each run's folder, and the settings that it changes."""
_LESS_EVALUATION = {"evaluation.every": 0, "evaluation.samples": 0}
_FIGURE_LABELS = {
    "accuracy": "Exact match",
    "loss": "Test loss",
    "attack_success": "Backdoor success",
}


def demo(out: Out = Path("runs/demo"), overrides: Overrides = None, as_json: Json = False) -> None:
    """Ten organisations tune a small model while three attack, undefended and then defended."""
    from fedrobust.report.pages import REPORT, write_report
    from fedrobust.settings import with_settings
    from fedrobust.simulation.run_folder import LearnerCache, RunFolder
    from fedrobust.simulation.scenario.inputs import recorded_settings
    from fedrobust.simulation.scenario.settings import DEMO, Scenario, load_scenario
    from fedrobust.simulation.scenario.setup import prepare

    keys = parse_overrides(overrides, Scenario)
    scenario = load_scenario(DEMO, keys)
    if _uses_consortium(out, keys):
        data_keys = {"data.organisations": _write_organisations(out / "organisations")}
        scenario = load_scenario(DEMO | _LESS_EVALUATION | data_keys, keys)

    # Both runs are checked before either trains.
    setups = {}
    for name, changes in _RUNS.items():
        recorded = recorded_settings(out / name)
        setups[name] = prepare(with_settings(scenario, changes, "The demo"), recorded=recorded)

    learners = LearnerCache()  # so that the model loads once
    summaries = {}
    for name, setup in setups.items():
        with (
            progress_meter(f"{name.capitalize()}: ") as progress,
            closing(RunFolder(setup, out / name, progress, learners)) as folder,
        ):
            history = folder.finish(setup.rule)
            write_report(history)
        summaries[name] = history.summary()

    if as_json:
        print_json(summaries)
        return
    _print_comparison(summaries)
    say(f"Report:  {out / 'defended' / REPORT}")
    print_adapter_paths(out / "defended")


def _uses_consortium(out: Path, keys: Mapping[str, Any]) -> bool:
    """Whether the demo runs on its built-in organisations, and not on one task for all members.

    It does, unless the user sets the data or the members, or ``out`` holds a run without them.
    """
    from fedrobust.ledger.history import History

    stored = History.find(out / "undefended")
    if stored and stored.start.scenario["data"].get("organisations") is None:
        return False
    sections = {key.partition(".")[0] for key in keys}
    return sections.isdisjoint({"data", "members", "agent"})


def _write_organisations(folder: Path) -> Path:
    """Write the built-in organisations as files, which show the layout and serve other commands."""
    from fedrobust import files
    from fedrobust.simulation.scenario.demo_task import demo_organisations

    for name, splits in demo_organisations():
        for split, rows in splits.items():
            lines = []
            for row in rows:
                fields = {"prompt": row.prompt}
                if split != "unanswered":
                    fields["response"] = row.answer
                lines.append(f"{json.dumps(fields)}\n")
            files.write_bytes(folder / name / f"{split}.jsonl", "".join(lines).encode())
    return folder


def _print_comparison(summaries: Mapping[str, Any]) -> None:
    """Print the runs' figures side by side, and then each organisation's in the defended run."""
    from fedrobust.report.pages import format_number

    defended = summaries["defended"]
    scenario = defended["scenario"]
    members = defended["members"]
    attacker_count = sum(member["attacker"] for member in members)
    say(f"{scenario['model']['name']}, {len(members)} members, {scenario['rounds']} rounds.")
    say(f"{attacker_count} of the members attack with {scenario['attack']['name']}.\n")

    run_titles = [f"{name.capitalize()} ({run['rules'][0]})" for name, run in summaries.items()]
    rows = []
    for key, label in _FIGURE_LABELS.items():
        untuned = defended["initial"][key]
        if untuned is not None:
            finals = [format_number(run["final"][key]) for run in summaries.values()]
            rows.append([label, format_number(untuned), *finals])
    weights = [format_number(_attackers_weight(run)) for run in summaries.values()]
    rows.append(["Attackers' weight", "", *weights])
    table(["", "Untuned", *run_titles], rows)
    say()
    describe_organisations(defended)


def _attackers_weight(summary: Mapping[str, Any]) -> float:
    return sum(member["weight"] for member in summary["members"] if member["attacker"])
