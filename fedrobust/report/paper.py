"""Write a matrix's results for a paper: a CSV file, LaTeX tables, and the plots of ``plots.py``."""

import csv
import io
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedrobust import files
from fedrobust.report.plots import write_plots
from fedrobust.report.titles import figure_titles
from fedrobust.simulation.matrices.results import Row

CSV = "results.csv"
LATEX = "results.tex"
PLOTS = "plots"

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "[": "{[}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
    }
)


def write_paper(summary: Mapping[str, Any], folder: Path) -> None:
    """Write all the files into a matrix's ``folder``. ``summary`` is the matrix's."""
    files.write_bytes(folder / CSV, _csv_text(summary["cells"]).encode(errors="replace"))
    files.write_bytes(folder / LATEX, _latex_text(summary).encode(errors="replace"))
    write_plots(summary["cells"], folder / PLOTS)


def _csv_text(cells: Sequence[Row]) -> str:
    """One line for each run."""
    rows = []
    for cell in cells:
        for run in cell["runs"]:
            row = {"attack": cell["attack"], "defence": cell["defence"], "seed": run["seed"]}
            row |= cell["sweep"]
            row |= {key: value for key, value in run.items() if key != "curve"}
            row["layers"] = "; ".join(run["layers"])
            rows.append({key: _csv_value(value) for key, value in row.items()})

    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _csv_value(value: object) -> object:
    """Quote text that a spreadsheet would run as a formula. Write lists and the like as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    if isinstance(value, bool | list | dict):
        return json.dumps(value)
    return value


def _latex_text(summary: Mapping[str, Any]) -> str:
    """One table for each figure, at each combination of the swept values."""
    seed_count = len(summary["seeds"])
    method = "one seed"
    if seed_count > 1:
        method = f"mean and standard deviation over {seed_count} seeds"

    parts = [r"% These tables need \usepackage{booktabs}."]
    for setting in summary["settings"]:
        cells = [cell for cell in summary["cells"] if cell["setting"] == setting]
        layers = {cell["defence"]: ", ".join(cell["layers"]) for cell in cells}
        defences = "; ".join(f"{defence}: {names}" for defence, names in layers.items())
        for key, title in figure_titles(cells).items():
            subject = f"{title} at {setting}" if setting else title
            caption = f"{subject}, {method}. Defences: {defences}."
            parts.append(_latex_table(cells, key, list(layers), caption))
    return "\n".join(parts)


def _latex_table(cells: Sequence[Row], key: str, defences: Sequence[str], caption: str) -> str:
    """The table of one figure, with a row for each attack and a column for each defence."""
    rows = []
    for attack, attack_cells in itertools.groupby(cells, lambda cell: cell["attack"]):
        entries = [_latex_entry(cell, key) for cell in attack_cells]
        rows.append(_latex_row([_escape(attack), *entries]))
    lines = [
        r"\begin{table}",
        r"\centering",
        r"\caption{" + _escape(caption) + "}",
        r"\begin{tabular}{l" + "r" * len(defences) + "}",
        r"\toprule",
        _latex_row(["Attack", *map(_escape, defences)]),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex_row(entries: Sequence[str]) -> str:
    return " & ".join(entries) + r" \\"


def _latex_entry(cell: Row, key: str) -> str:
    if cell.get(key) is None:
        return "--"
    if key in cell["sd"]:
        return rf"${cell[key]:.3f} \pm {cell['sd'][key]:.3f}$"
    return f"${cell[key]:.3f}$"


def _escape(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)
