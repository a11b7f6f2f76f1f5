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

STORED, TASK = RUNS / "privacy", SCENARIOS / "banking77.toml"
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


def scenario_of(epsilon: float, **more: Any) -> Scenario:
    private = {"privacy.epsilon": epsilon} if epsilon else {}
    return load_scenario(TASK, _KEYS | {"data.labels": LABELS} | private | more)


def accuracy(scenario: Scenario) -> dict[str, Any]:
    setup, began = prepare(scenario), time.process_time()
    with (
        TemporaryDirectory() as scratch,
        closing(RunFolder(setup, Path(scratch), silent, LEARNERS)) as running,
    ):
        history = running.finish(setup.rule)
    summary = history.summary()
    honest = (own["weight"] for own in summary["members"] if own["name"] in setup.datasets.honest)
    return {
        "Accuracy": summary["final"]["accuracy"],
        "ε spent": summary["final"].get("epsilon"),
        "Least honest weight": min(honest),
        "CPU seconds": time.process_time() - began,
    }


def step(parts: int) -> list[Any]:
    """A member's rows are split into so many batches."""
    setup = prepare(scenario_of(0))
    size = math.ceil(len(setup.datasets.rows[setup.datasets.honest[0]]) / parts)
    keys = {"train.batch_size": size, "privacy.batch_size": size, "train.steps": 1, "rounds": 100}
    setup = prepare(scenario_of(1000, **keys))
    with TemporaryDirectory() as scratch:
        learner = LEARNERS(setup.scenario)
        own = SimulatedMembers(
            setup.scenario, setup.datasets, learner, setup.sampler, Path(scratch)
        )
        private, turns = own.private[setup.datasets.honest[0]], range(1, 11)
        for number in range(1, parts + 1):
            private.training(own.initial, number)
        whole = private.settings.model_copy(update={"batch_size": len(private.records)})
        start = replace(private, settings=whole, account=Path(scratch, "cache"))(own.initial, 1)
        plain, noisy = (_seconds_a_turn(each, start, turns) for each in (private.training, private))
    return [size, plain, noisy, noisy / plain]


def _seconds_a_turn(
    train: Callable[[Tensors, int], Tensors], start: Tensors, turns: range
) -> float:
    began = time.process_time()
    for number in turns:
        start = train(start, number)
    return (time.process_time() - began) / len(turns)


def measure(name: str) -> Any:
    first, _, second = name.partition(":")
    if first == "step":
        return [step(parts) for parts in (16, 5, 2)]
    if first == "leaks":
        return audit_leaks(scenario_of(float(second), **_ALONE)).model_dump()
    return accuracy(scenario_of(float(first), **{"attack.name": second}))


def main(wanted: Sequence[str]) -> None:
    for name in wanted:
        if not (path := STORED / f"{name.replace(':', '-')}.json").exists():
            files.write_json(path, {"name": name, "result": measure(name)})
    stored = {
        (own := json.loads(path.read_text()))["name"]: own["result"]
        for path in sorted(STORED.glob("*.json"))
    }
    runs = {tuple(name.split(":")): own for name, own in stored.items() if name[0].isdigit()}
    rows = [
        [
            f"`{attack}`",
            epsilon.replace("0", "none", epsilon == "0"),
            *runs[epsilon, attack].values(),
        ]
        for epsilon, attack in sorted(runs, key=lambda key: (key[1] != "none", key[1], key[0]))
    ]
    header = ["Attack", "ε", *next(iter(runs.values()), ())]
    parts = ["## Accuracy", ACCURACY, table(header, rows)]
    if "step" in stored:
        header = ["Rows in a step", "Plain, s", "Private, s", "Ratio"]
        parts += ["## A private step", STEP, table(header, stored["step"])]
    leaks = [
        [
            report["claimed"] or "none",
            own["seen"],
            own["rows"],
            Rate(**own["true_positives"]),
            f"{own['epsilon']:.2f}",
            own["extracted"] and Rate(**own["extracted"]),
        ]
        for name, report in stored.items()
        if name.startswith("leaks")
        for own in report["leaks"]
    ]
    header = ["Claimed ε", "From", "Rows", "Found", "ε is at least", "Extracted"]
    parts += ["## Leaks", LEAKS, table(header, leaks)] if leaks else []
    del sys.argv[1:]
    publish("privacy", "Privacy", *parts)


if __name__ == "__main__":
    tune_process()
    main(sys.argv[1:])
