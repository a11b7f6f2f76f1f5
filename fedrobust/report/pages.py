"""Pages. Templates escape every value, and forbid scripts and requests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedrobust import files
from fedrobust.auditing.findings import AUDIT, read_report
from fedrobust.ledger.history import History
from fedrobust.report.charts import curves, gossip_figure
from fedrobust.report.paper import titles
from fedrobust.report.sentences import Worth, rulings

REPORT = "report.html"

_MOST_CELLS = 100_000


def write_report(history: History) -> Path:
    files.write_bytes(path := history.store.folder / REPORT, run_page(history))
    return path


def run_page(history: History) -> bytes:
    curve, count = history.curve(), max(1, _MOST_CELLS // len(history.members()))
    shown, audited = history.rounds[-count:], history.store.folder / AUDIT
    summary = history.summary()
    return render(
        "run.html",
        history=history,
        summary=summary,
        worth=Worth.of(summary),
        latest=curve[max(curve)],
        curves=Markup(curves(curve, accuracy_label(summary))),
        accuracy=accuracy_label(summary),
        labels=figure_labels(summary),
        graph=Markup(gossip_figure(history) if history.start.is_gossip and shown else ""),
        rulings=list(rulings(summary)),
        audit=read_report(audited) if audited.exists() else None,
        refused=[{each.member: each.reason for each in r.refusals} for r in shown],
        shown=shown,
    )


def matrix_page(summary: Mapping[str, Any]) -> bytes:
    cells = {(cell["setting"], cell["attack"], cell["defence"]): cell for cell in summary["cells"]}
    return render("matrix.html", summary=summary, cells=cells, titles=titles(summary["cells"]))


def accuracy_label(summary: Mapping[str, Any]) -> str:
    acts = summary["scenario"].get("agent", {}).get("environments")
    return "Task success" if acts else "Exact match"


def figure_labels(summary: Mapping[str, Any]) -> dict[str, str]:
    """What to call each figure that the run has measured, by its key."""
    labels = {
        "preference_accuracy": "Preference accuracy",
        "accuracy": accuracy_label(summary),
        "loss": "Test loss",
        "attack_success": "Backdoor success",
    }
    ends = summary["initial"], summary["curve"][-1]
    return {key: text for key, text in labels.items() if any(e.get(key) is not None for e in ends)}


def figure(value: float | None, digits: int = 2) -> str:
    """A number for people, or a dash for none."""
    if value is None:
        return "–"
    return f"{value:.{digits}f}" if abs(value) < 1e5 else f"{value:.1e}"


def _shade(share: float, hue: int) -> str:
    """A cell's style. It stays light enough for dark text."""
    return f"background: hsl({hue} 65% {98 - 36 * min(max(share, 0), 1):.0f}%)"


def render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("fedrobust.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "shade": _shade}
    return environment.get_template(template).render(values).encode(errors="replace")
