"""Ten organisations with nine tasks: the federation beside each alone, and beside pooled rows."""

import argparse
import json
from statistics import fmean
from typing import Any

from benchmarks.common.measuring import RUNS, SHARED_DATA, child, publish, table

DATA = SHARED_DATA / "consortium"
FOLDER = RUNS / "consortium-benchmark"
KINDS = ("base", "alone", "shared", "pooled")

METHOD = """\
`fedrobust simulate` with both baselines, and otherwise default settings: SmolLM2-135M-Instruct, no
attack, and {seeds} seed(s). Scores run from 0 to 1, on greedy answers to each organisation's 100
test rows, so one score's standard error is up to 0.05. [What members keep](keeping.md) has their
own adapters. [Benchmarks](../../docs/benchmarks.md#data) credits the data.

The plan was {plan}."""


def federation(seed: int, rule: str) -> dict[str, Any]:
    """A run's summary."""
    keys = {"data.organisations": DATA, "seed": seed, "defence.rule": rule}
    keys["defence.distil"] = "false"
    keys["evaluation.baselines"] = '["alone","pooled"]' if rule == "auto" else "[]"
    folder = FOLDER / f"{rule}-{seed}"
    sets = (f"--set={key}={value}" for key, value in keys.items())
    child("-m", "fedrobust", "simulate", *sets, "--out", folder)
    return json.loads((folder / "summary.json").read_text())


def beside_the_mean(seeds: range, runs: list[dict[str, Any]]) -> str:
    shares = [own["share"] for run in runs for own in run["organisations"].values()]
    if not any(own["reasons"] for run in runs for own in run["organisations"].values()):
        return (
            "every weight in every merge was even, so the model is the one that `mean` gives "
            "at the same server step"
        )
    means = [federation(seed, "mean")["organisations"] for seed in seeds]
    gaps = [
        fmean(
            run["organisations"][name]["shared"]["score"] - mean[name]["shared"]["score"]
            for run, mean in zip(runs, means, strict=True)
        )
        for name in means[0]
    ]
    return f"mean {fmean(gaps):+.3f}, worst {min(gaps):+.3f}, least share {min(shares):.2f}"


def main(seeds: range) -> None:
    runs = [federation(seed, "auto") for seed in seeds]
    results = {n: [run["organisations"][n] for run in runs] for n in runs[0]["organisations"]}
    scores = {
        name: {kind: fmean(each[kind]["score"] for each in own) for kind in KINDS}
        for name, own in results.items()
    }
    means = {kind: fmean(own[kind] for own in scores.values()) for kind in KINDS}

    def row(name: str, own: dict[str, float], said: list[dict[str, Any]]) -> list[str]:
        metric = ", ".join(dict.fromkeys(each["metric"] for each in said))
        return [name, metric, *(f"{own[kind]:.2f}" for kind in KINDS)]

    rows = [row(name, own, results[name]) for name, own in scores.items()]
    scenario = runs[0]["scenario"]
    plan = (
        f"{scenario['rounds']} rounds of {scenario['train']['steps']} steps at a learning rate of "
        f"{scenario['train']['learning_rate']}, with `lora.top_layers = "
        f"{scenario['lora']['top_layers']}` and a server step of {runs[0]['server_step']}"
    )
    findings = {
        "The default defence beside `mean`": beside_the_mean(seeds, runs),
        "Shared less pooled": f"{means['shared'] - means['pooled']:+.3f}",
    }
    header = ["Organisation", "Metric", *map(str.capitalize, KINDS)]
    publish(
        "consortium",
        "A consortium",
        METHOD.format(seeds=len(seeds), plan=plan),
        table(header, [*rows, row("**Mean**", means, [])]),
        table(["", "Measured"], findings.items()),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    main(range(parser.parse_args().seeds))
