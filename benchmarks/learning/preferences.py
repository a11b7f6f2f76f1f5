"""Federated DPO on HH-RLHF: beside pooled rows, and with members who flip their preferences."""

from itertools import combinations
from statistics import fmean, stdev

from benchmarks.common.measuring import SCENARIOS, publish, table
from fedrobust.aggregation.origin import Origin
from fedrobust.cli.process import tune_process
from fedrobust.ledger.history import History
from fedrobust.lora.state_dicts import decode

FLIPPERS = {"attack.name": "preference_flip", "attack.count": 3}
MEAN = {"defence.rule": "mean", "defence.review": False}
CASES = {
    "clean": ("No attack, the default defence", {"evaluation.baselines": ["pooled"]}),
    "defended": ("3 flippers, the default defence", FLIPPERS),
    "undefended": ("3 flippers, `mean`", FLIPPERS | MEAN),
}

METHOD = """\
The scenario is `hh.toml`: SmolLM2-135M-Instruct, ten members, 2,012 pairs to train on for about one
pass, and 300 held out. The learning rate was {rate:g}. It is one seed, and a figure's standard
error is about 0.03. Pooled is one trainer with all of the members' rows and steps.
[Benchmarks](../../docs/benchmarks.md#data) credits the data."""


def cosines(history: History) -> list[float]:
    """Between each two updates of each round."""
    found, model = [], history.start.model
    for record in history.rounds:
        origin = Origin(decode(history.store.get(model)), history.start.scale, flat=False)
        sent = (decode(history.store.get(each.payload)) for each in record.updates.values())
        steps = [step * (1 / step.norm()) for step in map(origin.step_to, sent)]
        found += [one.dot(other) for one, other in combinations(steps, 2)]
        model = record.model
    return found


def main() -> None:
    from benchmarks.common.measuring import RUNS
    from benchmarks.common.tasks import run
    from fedrobust.simulation.scenario.settings import load_scenario
    from fedrobust.simulation.scenario.setup import prepare

    rows, runs = [], {}
    for case, (label, keys) in CASES.items():
        runs[case] = run(prepare(load_scenario(SCENARIOS / "hh.toml", keys)), RUNS / "hh" / case)
        summary = runs[case].summary()
        hostile = [each["weight"] for each in summary["members"] if each["attacker"]]
        accuracy = summary["final"]["preference_accuracy"]
        rows.append([label, f"{accuracy:.3f}", f"{sum(hostile):.2f}" if hostile else ""])
        print(rows[-1], flush=True)
    clean, alike = runs["clean"].summary(), cosines(runs["clean"])
    pooled = next(iter(clean["organisations"].values()))["pooled"]["preference_accuracy"]
    base = clean["initial"]["preference_accuracy"]
    rows[:0] = [["The base model", f"{base:.3f}", ""], ["All rows pooled", f"{pooled:.3f}", ""]]
    publish(
        "preferences",
        "Federated DPO",
        METHOD.format(rate=clean["scenario"]["train"]["learning_rate"]),
        table(["", "Preference accuracy", "The attackers' weight"], rows),
        f"With no attack, the cosine between two updates of a round was {fmean(alike):.3f} on "
        f"average, with a standard deviation of {stdev(alike):.3f}.",
    )


if __name__ == "__main__":
    tune_process()
    main()
