"""A member's own view of a run, made from its node's folder. None of it is sent anywhere."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from fedrobust import files
from fedrobust.ledger.records import Choice, Metrics
from fedrobust.member.choice import explain_choice
from fedrobust.report.charts import learning_curves
from fedrobust.report.pages import REPORT, render
from fedrobust.runtimes.node.activity import read_record
from fedrobust.runtimes.node.store import read_state

_METRIC_KEYS = ("loss", "accuracy", "preference_accuracy")
_EMPTY_ROUND = {**dict.fromkeys(_METRIC_KEYS), "weight": None, "even": None, "reason": ""}


def member_summary(folder: Path) -> dict[str, Any]:
    """What a node has recorded of its run, as plain values.

    The entry of ``rounds`` for round ``n`` has the member's weight in merge ``n``, and what the
    member measured of the adapter that this merge made.
    """
    state = read_state(folder)
    record = read_record(folder)
    rounds = [
        {
            "round": number,
            **_EMPTY_ROUND,
            **record.evaluated.get(number, {}),
            **record.weighed.get(number, {}),
        }
        for number in sorted({*record.evaluated, *record.weighed})
    ]
    return {
        "format": 1,
        "organisation": record.ready.get("organisation"),
        "model": record.ready.get("model"),
        "run": state.run,
        "finished": state.finished,
        "updates": state.updates,
        "rounds": rounds,
        "kept": record.kept.get("kept"),
        "reason": explain_choice(Choice.from_entry(record.kept)) if record.kept else None,
        "checked": record.kept.get("checked", 0),
        "caught": record.kept.get("caught", 0),
        "metric": record.kept.get("metric"),
        "validation": record.kept.get("validation", {}),
        "privacy": record.privacy or None,
    }


def write_member_report(folder: Path) -> Path:
    """Write the member's page into its node's folder, and return the page's path."""
    summary = member_summary(folder)
    curve = {}
    for entry in summary["rounds"]:
        curve[entry["round"]] = Metrics(**{key: entry[key] for key in _METRIC_KEYS})
    chart = learning_curves(curve, "Exact match") if curve else ""
    path = folder / REPORT
    files.write_bytes(path, render("member.html", summary=summary, curves=Markup(chart)))
    return path
