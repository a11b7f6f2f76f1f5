"""The demo on three seeds, and the chart of it that the README shows."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from benchmarks.common.cells import Cells, Results
from benchmarks.common.measuring import publish, run_python, table

SEEDS = (0, 2, 3)
CHART = Path(__file__).with_name("demo.svg")

METHOD = """\
`fedrobust demo --set seed=N`: ten organisations with two tasks, of which three attack. Each
figure is a mean of exact match over the seven honest organisations. *Undefended* is the shared
adapter under the plain mean. *Gain kept* is kept less alone, as a share of shared less alone. It
can pass 100%, because a student also learns its member's own rows. The method was developed on
seed 1."""

BARS = {
    "alone": ("Alone", "#9aa5b1"),
    "undefended": ("Together, undefended", "#c0392b"),
    "personal": ("Together, with fedrobust", "#1b6ca8"),
}


def measure(_cell: str, seed: int, folder: Path) -> dict[str, Any]:
    """Run the demo, and return each honest organisation's scores."""
    process = run_python(
        "-m", "fedrobust", "demo", "--set", f"seed={seed}", "--out", folder, "--json"
    )
    summaries = json.loads(process.output)
    undefended = summaries["undefended"]["organisations"]
    scores = {}
    for name, results in summaries["defended"]["organisations"].items():
        if results.get("personal"):
            scores[name] = {key: results[key]["score"] for key in ("alone", "shared", "personal")}
            scores[name]["undefended"] = undefended[name]["shared"]["score"]
    return {"scores": scores}


def draw_chart(scores: dict[str, dict[str, float]]) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(scores))
    for offset, (key, (label, colour)) in enumerate(BARS.items(), start=-1):
        heights = [organisation[key] for organisation in scores.values()]
        axes.bar(places + 0.27 * offset, heights, 0.27, label=label, color=colour)
    axes.set_xticks(places, list(scores))
    axes.set(ylim=(0, 1), ylabel="Test rows answered rightly")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with mpl.rc_context({"svg.hashsalt": "demo"}):  # so that the same scores give the same file
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def write_page(results: Results, machine: str) -> None:
    rows = []
    for run in results["demo"]:
        means = {}
        for key in ("undefended", "alone", "shared", "personal"):
            means[key] = fmean(organisation[key] for organisation in run["scores"].values())
        gain_kept = (means["personal"] - means["alone"]) / (means["shared"] - means["alone"])
        rows.append([run["seed"], *(f"{mean:.2f}" for mean in means.values()), f"{gain_kept:.0%}"])
    draw_chart(results["demo"][0]["scores"])
    header = ["Seed", "Undefended", "Alone", "Shared", "Kept", "Gain kept"]
    chart = f"![Each honest organisation's scores on seed {SEEDS[0]}]({CHART.name})"
    publish("demo", "The demo", METHOD, table(header, rows), chart, on=machine)


if __name__ == "__main__":
    Cells("demo-benchmark", ["demo"], measure, SEEDS).main(write_page)
