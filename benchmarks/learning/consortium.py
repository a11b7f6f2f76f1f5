"""Ten organisations with nine tasks: the federation beside each alone, and beside pooled rows."""

import argparse
import json
from statistics import fmean
from typing import Any

from benchmarks.common.measuring import RUNS, SHARED_DATA, publish, run_python, table

DATA = SHARED_DATA / "consortium"
FOLDER = RUNS / "consortium-benchmark"
KINDS = ("base", "alone", "shared", "pooled")

METHOD = """\
`fedrobust simulate` with both baselines, and otherwise default settings: SmolLM2-135M-Instruct, no
attack, and {seeds} seed(s). Scores run from 0 to 1, on greedy answers to each organisation's 100
test rows, so one score's standard error is up to 0.05. [What members keep](keeping.md) has their
own adapters. [Benchmarks](../../docs/benchmarks.md#data) credits the data.

The plan was {plan}."""


def simulate(seed: int, rule: str) -> dict[str, Any]:
    """Run or resume the federation, and return its summary."""
    keys = {
        "data.organisations": DATA,
        "seed": seed,
        "defence.rule": rule,
        "defence.distil": "false",
        "evaluation.baselines": '["alone","pooled"]' if rule == "auto" else "[]",
    }
    folder = FOLDER / f"{rule}-{seed}"
    options = [f"--set={key}={value}" for key, value in keys.items()]
    run_python("-m", "fedrobust", "simulate", *options, "--out", folder)
    return json.loads((folder / "summary.json").read_text())


def compare_with_mean(seeds: range, runs: list[dict[str, Any]]) -> str:
    """Say what the default defence costs beside ``mean``, which is run only if it could differ."""
    entries = [entry for run in runs for entry in run["organisations"].values()]
    if not any(entry["reasons"] for entry in entries):
        return (
            "every weight in every merge was even, so the model is the one that `mean` gives "
            "at the same server step"
        )
    mean_runs = [simulate(seed, "mean") for seed in seeds]
    gaps = []
    for name in mean_runs[0]["organisations"]:
        gaps_by_seed = [
            _score(run, name, "shared") - _score(mean_run, name, "shared")
            for run, mean_run in zip(runs, mean_runs, strict=True)
        ]
        gaps.append(fmean(gaps_by_seed))
    least_share = min(entry["share"] for entry in entries)
    return f"mean {fmean(gaps):+.3f}, worst {min(gaps):+.3f}, least share {least_share:.2f}"


def _score(run: dict[str, Any], organisation: str, kind: str) -> float:
    return run["organisations"][organisation][kind]["score"]


def _table_row(label: str, metric: str, scores: dict[str, float]) -> list[str]:
    return [label, metric, *(f"{scores[kind]:.2f}" for kind in KINDS)]


def main(seeds: range) -> None:
    runs = [simulate(seed, "auto") for seed in seeds]
    rows = []
    all_scores = []
    for name in runs[0]["organisations"]:
        scores = {}
        for kind in KINDS:
            scores[kind] = fmean(_score(run, name, kind) for run in runs)
        metrics = dict.fromkeys(run["organisations"][name]["metric"] for run in runs)
        rows.append(_table_row(name, ", ".join(metrics), scores))
        all_scores.append(scores)
    means = {}
    for kind in KINDS:
        means[kind] = fmean(scores[kind] for scores in all_scores)
    rows.append(_table_row("**Mean**", "", means))

    scenario = runs[0]["scenario"]
    plan = (
        f"{scenario['rounds']} rounds of {scenario['train']['steps']} steps at a learning rate of "
        f"{scenario['train']['learning_rate']}, with `lora.top_layers = "
        f"{scenario['lora']['top_layers']}` and a server step of {runs[0]['server_step']}"
    )
    findings = {
        "The default defence beside `mean`": compare_with_mean(seeds, runs),
        "Shared less pooled": f"{means['shared'] - means['pooled']:+.3f}",
    }
    header = ["Organisation", "Metric", *map(str.capitalize, KINDS)]
    publish(
        "consortium",
        "A consortium",
        METHOD.format(seeds=len(seeds), plan=plan),
        table(header, rows),
        table(["", "Measured"], findings.items()),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    main(range(parser.parse_args().seeds))
