"""Federated DPO on HH-RLHF: beside pooled rows, and with members who flip their preferences."""

from itertools import combinations
from statistics import fmean, stdev
from typing import Any

from benchmarks.common.measuring import SCENARIOS, publish, table
from fedrobust.aggregation.origin import Origin
from fedrobust.cli.process import tune_process
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode

FLIPPERS = {"attack.name": "preference_flip", "attack.count": 3}
MEAN = {"defence.rule": "mean", "defence.review": False}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "clean": ("No attack, the default defence", {"evaluation.baselines": ["pooled"]}),
    "defended": ("3 flippers, the default defence", FLIPPERS),
    "undefended": ("3 flippers, `mean`", FLIPPERS | MEAN),
}

METHOD = """\
The scenario is `hh.toml`: SmolLM2-135M-Instruct, ten members, 2,012 pairs to train on for about one
pass, and 300 held out. The learning rate was {rate:g}. It is one seed, and a figure's standard
error is about 0.03. Pooled is one trainer with all of the members' rows and steps.
[Benchmarks](../../docs/benchmarks.md#data) credits the data."""


def update_cosines(history: History) -> list[float]:
    """The cosine between each two updates of each round."""
    cosines = []
    model = history.start.model
    for record in history.rounds:
        origin = Origin(decode(history.store.get(model)), history.start.scale, flat=False)
        directions = []
        for envelope in record.updates.values():
            step = origin.step_to(decode(history.store.get(envelope.payload)))
            directions.append(step * (1 / step.norm()))
        cosines += [first.dot(second) for first, second in combinations(directions, 2)]
        model = record.model
    return cosines


def main() -> None:
    from benchmarks.common.measuring import RUNS
    from benchmarks.common.tasks import run_to_end
    from fedrobust.simulation.scenario.settings import load_scenario
    from fedrobust.simulation.scenario.setup import prepare

    rows = []
    runs = {}
    for case, (label, keys) in CASES.items():
        setup = prepare(load_scenario(SCENARIOS / "hh.toml", keys))
        runs[case] = run_to_end(setup, RUNS / "hh" / case)
        summary = runs[case].summary()
        weights = [member["weight"] for member in summary["members"] if member["attacker"]]
        accuracy = summary["final"]["preference_accuracy"]
        rows.append([label, f"{accuracy:.3f}", f"{sum(weights):.2f}" if weights else ""])
        print(rows[-1], flush=True)

    clean = runs["clean"].summary()
    cosines = update_cosines(runs["clean"])
    first_organisation = next(iter(clean["organisations"].values()))
    pooled = first_organisation["pooled"]["preference_accuracy"]
    base = clean["initial"]["preference_accuracy"]
    rows = [["The base model", f"{base:.3f}", ""], ["All rows pooled", f"{pooled:.3f}", ""], *rows]
    publish(
        "preferences",
        "Federated DPO",
        METHOD.format(rate=clean["scenario"]["train"]["learning_rate"]),
        table(["", "Preference accuracy", "The attackers' weight"], rows),
        f"With no attack, the cosine between two updates of a round was {fmean(cosines):.3f} on "
        f"average, with a standard deviation of {stdev(cosines):.3f}.",
    )


if __name__ == "__main__":
    tune_process()
    main()
