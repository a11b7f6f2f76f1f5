"""A member's own view of a run, from its node's folder. None of it is sent anywhere."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from fedrobust import files
from fedrobust.ledger.records import Choice, Metrics
from fedrobust.member.choice import explanation
from fedrobust.report.charts import curves
from fedrobust.report.pages import REPORT, render
from fedrobust.runtimes.node.activity import read_record
from fedrobust.runtimes.node.store import read_state


def member_summary(folder: Path) -> dict[str, Any]:
    """Row ``n`` of ``rounds`` has the weight in merge ``n``, and the figures of what that made."""
    state, record = read_state(folder), read_record(folder)
    blank = dict.fromkeys(("loss", "accuracy", "preference_accuracy", "weight", "even"))
    rounds = [
        {"round": at, **blank, "reason": ""}
        | record.evaluated.get(at, {})
        | record.weighed.get(at, {})
        for at in sorted({*record.evaluated, *record.weighed})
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
        "reason": explanation(Choice.of(record.kept)) if record.kept else None,
        "checked": record.kept.get("checked", 0),
        "caught": record.kept.get("caught", 0),
        "metric": record.kept.get("metric"),
        "validation": record.kept.get("validation", {}),
        "privacy": record.privacy or None,
    }


def write_member_report(folder: Path) -> Path:
    summary = member_summary(folder)
    keys = ("loss", "accuracy", "preference_accuracy")
    curve = {
        each["round"]: Metrics(**{key: each[key] for key in keys}) for each in summary["rounds"]
    }
    drawn = Markup(curves(curve, "Exact match") if curve else "")
    files.write_bytes(path := folder / REPORT, render("member.html", summary=summary, curves=drawn))
    return path
