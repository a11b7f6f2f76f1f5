"""A matrix's ``summary.json``: means and spreads over seeds, paired differences, and a ranking."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedrobust.attacks.named import NO_ATTACK
from fedrobust.ledger.history import History
from fedrobust.member.data import screens
from fedrobust.simulation.matrices.comparison import CELLS, MEASURED_EVERY_ROUND
from fedrobust.simulation.matrices.matrix import Cell, label

FORMAT = 1
FIGURES = ("accuracy", "loss", "attack_success", "attackers_weight", "server_step")
PERSONAL = ("personal_score", "personal_attack_success", "least_gain")
"""Of what honest members keep: the mean score, the mean success, and the least lead over alone."""

Row = dict[str, Any]


def results(cells: Sequence[Cell], folder: Path) -> dict[str, Any]:
    runs, settings = defaultdict[tuple[str, ...], list[Row]](list), {}
    for cell in cells:
        summary = History.read(folder / CELLS / cell.folder).summary()
        settings[setting := label(cell.swept)] = dict(cell.swept)
        runs[setting, cell.attack, cell.defence].append(_run(cell, summary))
    table: list[Row] = [
        {"attack": attack, "defence": defence, "setting": setting, "sweep": settings[setting]}
        | _over_seeds(own, runs[setting, attack, cells[0].defence])
        for (setting, attack, defence), own in runs.items()
    ]
    ranked = defaultdict[tuple[str, str], list[Row]](list)
    for row in table:
        ranked[row["setting"], row["defence"]].append(row)
    worst = sorted(map(_worst_case, ranked.values()), key=_best_first)
    metrics = dict.fromkeys(
        run["metric"] for row in table for run in row["runs"] if "metric" in run
    )
    return {
        "format": FORMAT,
        "metric": ", ".join(metrics) or None,
        "attacks": list(dict.fromkeys(cell.attack for cell in cells)),
        "defences": list(dict.fromkeys(cell.defence for cell in cells)),
        "seeds": list(dict.fromkeys(cell.scenario.seed for cell in cells)),
        "settings": list(settings),
        "worst_case": [row for setting in settings for row in worst if row["setting"] == setting],
        "cells": table,
        "warnings": list(_warnings(table)),
    }


def figure_of(run: Mapping[str, Any], key: str) -> float | None:
    """A run's ``accuracy`` is its score on free text, or its agreement with preferences."""
    if key == "accuracy":
        return run.get("score", run.get("preference_accuracy", run[key]))
    return run.get(key)


def _run(cell: Cell, summary: Mapping[str, Any]) -> Row:
    weight = sum(member["weight"] for member in summary["members"] if member["attacker"])
    run = {"seed": cell.scenario.seed, **summary["final"], "attackers_weight": weight}
    run["server_step"] = summary["server_step"]
    scored = [org for org in summary["organisations"].values() if "shared" in org]
    metrics = sorted({org["metric"] for org in scored})
    if set(metrics) - set(MEASURED_EVERY_ROUND):
        run["metric"] = ", ".join(metrics)
        run["score"] = fmean(org["shared"]["score"] for org in scored)
    if kept := [own for own in summary["organisations"].values() if "personal" in own]:
        fired = [s for own in kept if (s := own["personal"]["attack_success"]) is not None]
        gains = [own["personal"]["score"] - own["alone"]["score"] for own in kept if "alone" in own]
        score = fmean(own["personal"]["score"] for own in kept)
        figures = score, fmean(fired) if fired else None, min(gains, default=None)
        run |= dict(zip(PERSONAL, figures, strict=True))
    where = {"layers": _layers(summary), "folder": f"{CELLS}/{cell.folder}"}
    return run | where | {"curve": summary["curve"]}


def _layers(summary: Mapping[str, Any]) -> list[str]:
    """Every layer of defence that was on, in the order in which an update meets them."""
    own, kept = summary["scenario"]["defence"], summary["organisations"].values()
    screened = screens(
        own["screen"],
        has_own_files=summary["scenario"]["data"].get("organisations") is not None,
        uses_dp=any("privacy" in each for each in kept),
    )
    return [
        *["screening"] * screened,
        *["DP-SGD"] * any("privacy" in each for each in kept),
        *(f"filter {name}" for name in summary["filters"]),
        *(f"rule {name}" for name in summary["rules"]),
        *["review"] * bool(own["review"]),
        *["auditors"] * bool(own["review"] and own["auditors"]),
        *["distillation"] * any(each.get("distils") for each in kept),
        *["keep the best"] * any(each.get("validation") for each in kept),
    ]


def _over_seeds(runs: Sequence[Row], first: Sequence[Row]) -> Row:
    """``first`` is the first defence's runs. One seed gives both the same data and attackers."""
    means, spreads, paired = dict[str, float | None](), {}, {}
    for key in (*FIGURES, *(key for key in PERSONAL if key in runs[0])):
        own, usual = ([figure_of(run, key) for run in each] for each in (runs, first))
        known = [value for value in own if value is not None]
        means[key] = fmean(known) if len(known) == len(own) else None
        if means[key] is not None and known[1:]:
            spreads[key] = stdev(known)
            gaps = [a - b for a, b in zip(known, usual, strict=True) if b is not None]
            if runs is not first and len(gaps) == len(known):
                paired[key] = _interval(gaps)
    layers = list(dict.fromkeys(layer for run in runs for layer in run["layers"]))
    return means | {"sd": spreads, "paired": paired, "layers": layers, "runs": runs}


def _interval(gaps: Sequence[float]) -> dict[str, float]:
    """The mean, and Student's 95% interval for it."""
    from scipy.stats import t  # a second of imports that one seed does not need

    mean, half = fmean(gaps), float(t.ppf(0.975, len(gaps) - 1)) * stdev(gaps) / len(gaps) ** 0.5
    return {"mean": mean, "low": mean - half, "high": mean + half}


def _worst_case(rows: Sequence[Row]) -> Row:
    worst = min(rows, key=lambda row: row["accuracy"])
    backdoors = [row for row in rows if row["attack_success"] is not None]
    opened = max(backdoors, key=lambda row: row["attack_success"], default=None)
    losses = [row["loss"] for row in rows]
    return {
        "defence": worst["defence"],
        "setting": worst["setting"],
        "layers": list(dict.fromkeys(layer for row in rows for layer in row["layers"])),
        "accuracy": worst["accuracy"],
        "attack": worst["attack"],
        "mean_accuracy": fmean(row["accuracy"] for row in rows),
        "loss": None if None in losses else max(losses),
        "attack_success": opened and opened["attack_success"],
        "server_step": max((row["server_step"] or 1.0) for row in rows),
        "backdoor": opened and opened["attack"],
        "no_attack": next((row["accuracy"] for row in rows if row["attack"] == NO_ATTACK), None),
    }


def _best_first(row: Row) -> tuple[float, float]:
    """Loss breaks ties."""
    return -row["accuracy"], float("inf") if row["loss"] is None else row["loss"]


def _warnings(table: Sequence[Row]) -> Iterator[str]:
    reviewed = defaultdict[str, set[bool]](set)
    for row in table:
        reviewed[row["setting"]] |= {"review" in run["layers"] for run in row["runs"]}
    if any(len(own) > 1 for own in reviewed.values()):
        yield (
            "Some stored runs have review on and others have not, so they differ in more than "
            "their rule. Name another folder to run them all alike."
        )
