"""DP-SGD on Banking77: accuracy by ε, the time of a private step, and what leaks.

Name the runs to add, as `8:none`, `0:ipm`, `leaks:8` or `step`. An ε of 0 is no privacy. The page
has every run that is stored.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.measuring import RUNS, SCENARIOS, publish, table
from benchmarks.common.tasks import LEARNERS
from fedrobust import files
from fedrobust.api.leaks import audit_leaks
from fedrobust.auditing.findings import Rate
from fedrobust.cli.process import tune_process
from fedrobust.lora.state_dicts import Tensors
from fedrobust.progress import silent
from fedrobust.settings import read_toml
from fedrobust.simulation.members.simulated import SimulatedMembers
from fedrobust.simulation.run_folder import RunFolder
from fedrobust.simulation.scenario.settings import Scenario, load_scenario
from fedrobust.simulation.scenario.setup import prepare

STORED = RUNS / "privacy"
TASK = SCENARIOS / "banking77.toml"
LABELS = read_toml(TASK)["data"]["labels"] | {
    "apple_pay_or_google_pay": "wallet",
    "atm_support": "cash",
    "card_swallowed": "stuck",
    "country_support": "country",
    "edit_personal_details": "details",
    "getting_spare_card": "spare",
    "passcode_forgotten": "code",
    "receiving_money": "income",
    "transaction_charged_twice": "double",
    "visa_or_mastercard": "brand",
}
_KEYS = {
    "data.train_rows": None,
    "data.test_rows": 400,
    "members.partition": "iid",
    "evaluation.every": 0,
    "evaluation.samples": 0,
}
_ALONE = {"members.count": 1, "defence.rule": "mean", "data.train_rows": 600, "data.test_rows": 8}

ACCURACY = """\
Ten members share all the training rows of 20 intents evenly, on SmolLM2-135M with default settings
and δ = 1e-5. Accuracy is the shared adapter's, on 400 test rows. Each figure is one run, and
private runs do not repeat. Under an attack, three members attack, and they add no noise."""
STEP = """\
The mean of 10 steps of one member on that task, with the same expected rows, and with the frozen
layers' output already cached for both. A private step includes the preconditioner's own pass."""
LEAKS = """\
`audit --leaks` for one member alone, with 600 rows of that task. Rows are found at 1% false
positives."""


def make_scenario(epsilon: float, keys: dict[str, Any]) -> Scenario:
    """The task with further settings. An ``epsilon`` of 0 is no privacy."""
    privacy = {"privacy.epsilon": epsilon} if epsilon else {}
    return load_scenario(TASK, _KEYS | {"data.labels": LABELS} | privacy | keys)


def measure_accuracy(scenario: Scenario) -> dict[str, Any]:
    setup = prepare(scenario)
    began = time.process_time()
    with (
        TemporaryDirectory() as scratch,
        closing(RunFolder(setup, Path(scratch), silent, LEARNERS)) as run,
    ):
        history = run.finish(setup.rule)
    summary = history.summary()
    honest_weights = [
        member["weight"] for member in summary["members"] if member["name"] in setup.datasets.honest
    ]
    return {
        "Accuracy": summary["final"]["accuracy"],
        "ε spent": summary["final"].get("epsilon"),
        "Least honest weight": min(honest_weights),
        "CPU seconds": time.process_time() - began,
    }


def time_step(batch_count: int) -> list[Any]:
    """Time a plain step and a private one, when a member's rows make so many batches."""
    datasets = prepare(make_scenario(0, {})).datasets
    size = math.ceil(len(datasets.rows[datasets.honest[0]]) / batch_count)
    keys = {"train.batch_size": size, "privacy.batch_size": size, "train.steps": 1, "rounds": 100}
    setup = prepare(make_scenario(1000, keys))
    with TemporaryDirectory() as scratch:
        learner = LEARNERS(setup.scenario)
        members = SimulatedMembers(
            setup.scenario, setup.datasets, learner, setup.sampler, Path(scratch)
        )
        private = members.private[setup.datasets.honest[0]]
        plain = private.training

        # Each trainer first sees every row, which caches the frozen layers' output.
        for turn in range(1, batch_count + 1):
            plain(members.initial, turn)
        all_rows = private.settings.model_copy(update={"batch_size": len(private.records)})
        warm_up = replace(private, settings=all_rows, account=Path(scratch, "cache"))
        start = warm_up(members.initial, 1)

        plain_seconds = _seconds_per_turn(plain, start)
        private_seconds = _seconds_per_turn(private, start)
    return [size, plain_seconds, private_seconds, private_seconds / plain_seconds]


def _seconds_per_turn(train: Callable[[Tensors, int], Tensors], adapter: Tensors) -> float:
    turns = range(1, 11)
    began = time.process_time()
    for turn in turns:
        adapter = train(adapter, turn)
    return (time.process_time() - began) / len(turns)


def measure(name: str) -> Any:
    """Make the run that is named ``step``, ``leaks:EPSILON`` or ``EPSILON:ATTACK``."""
    first, _, second = name.partition(":")
    if first == "step":
        return [time_step(batch_count) for batch_count in (16, 5, 2)]
    if first == "leaks":
        return audit_leaks(make_scenario(float(second), _ALONE)).model_dump()
    return measure_accuracy(make_scenario(float(first), {"attack.name": second}))


def _accuracy_table(stored: dict[str, Any]) -> str:
    """The runs with no attack come first."""
    runs = {}
    for name, figures in stored.items():
        if name[0].isdigit():
            epsilon, attack = name.split(":")
            runs[attack, epsilon] = figures
    rows = []
    for attack, epsilon in sorted(runs, key=lambda run: (run[0] != "none", run)):
        shown_epsilon = "none" if epsilon == "0" else epsilon
        rows.append([f"`{attack}`", shown_epsilon, *runs[attack, epsilon].values()])
    figure_names = next(iter(runs.values()), ())
    return table(["Attack", "ε", *figure_names], rows)


def _leak_rows(stored: dict[str, Any]) -> list[list[object]]:
    rows = []
    for name, report in stored.items():
        if not name.startswith("leaks"):
            continue
        claimed = report["claimed"] or "none"
        for leak in report["leaks"]:
            found = Rate(**leak["true_positives"])
            epsilon = f"{leak['epsilon']:.2f}"
            extracted = Rate(**leak["extracted"]) if leak["extracted"] else None
            rows.append([claimed, leak["seen"], leak["rows"], found, epsilon, extracted])
    return rows


def write_page() -> None:
    stored = {}
    for path in sorted(STORED.glob("*.json")):
        run = json.loads(path.read_text())
        stored[run["name"]] = run["result"]

    parts = ["## Accuracy", ACCURACY, _accuracy_table(stored)]
    if "step" in stored:
        header = ["Rows in a step", "Plain, s", "Private, s", "Ratio"]
        parts += ["## A private step", STEP, table(header, stored["step"])]
    leaks = _leak_rows(stored)
    if leaks:
        header = ["Claimed ε", "From", "Rows", "Found", "ε is at least", "Extracted"]
        parts += ["## Leaks", LEAKS, table(header, leaks)]
    del sys.argv[1:]  # the page has every stored run, so its command names none
    publish("privacy", "Privacy", *parts)


def main(wanted: Sequence[str]) -> None:
    for name in wanted:
        path = STORED / f"{name.replace(':', '-')}.json"
        if not path.exists():
            files.write_json(path, {"name": name, "result": measure(name)})
    write_page()


if __name__ == "__main__":
    tune_process()
    main(sys.argv[1:])
