"""A matrix's results for a paper: a CSV file, LaTeX tables, and plots as SVG and PDF."""

import csv
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust import files
from fedrobust.simulation.matrices.matrix import label
from fedrobust.simulation.matrices.results import Row, figure_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CSV, LATEX, PLOTS = "results.csv", "results.tex", "plots"
TITLES = {
    "accuracy": "Accuracy",
    "attack_success": "Backdoor success",
    "loss": "Test loss",
    "personal_score": "Score of what members keep",
    "personal_attack_success": "Backdoor success in what members keep",
}
_STEP = "server_step"

_LATEX_WORDS = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
}
_LATEX = {ord(mark): f"\\{mark}" for mark in "&%$#_{}"} | {ord("["): "{[}"}
_LATEX |= {ord(mark): f"\\text{word}{{}}" for mark, word in _LATEX_WORDS.items()}
_STYLES = ("-", "--", ":", "-.")


def write_paper(summary: Mapping[str, Any], folder: Path) -> None:
    import matplotlib

    files.write_bytes(folder / CSV, _csv(summary["cells"]).encode(errors="replace"))
    files.write_bytes(folder / LATEX, "\n".join(_tables(summary)).encode(errors="replace"))
    style: Any = {"text.parse_math": False, "pdf.fonttype": 42, "svg.hashsalt": "fedrobust"}
    with matplotlib.rc_context(style):
        for name, figure in itertools.chain(_curves(summary["cells"]), _sweeps(summary["cells"])):
            for kind, undated in {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.items():
                with files.writing(folder / PLOTS / f"{name}.{kind}") as file:
                    figure.savefig(file, format=kind, metadata=undated)


def measured(cells: Sequence[Row]) -> list[str]:
    """Those of ``TITLES`` that some cell has."""
    return [key for key in TITLES if any(cell.get(key) is not None for cell in cells)]


def titles(cells: Sequence[Row]) -> dict[str, str]:
    """By key, the title of each table of these cells. The step has one unless it is always 1."""
    found = {key: TITLES[key] for key in measured(cells)}
    metrics = dict.fromkeys(
        run["metric"] for row in cells for run in row["runs"] if "metric" in run
    )
    if metrics:
        found["accuracy"] = f"Score ({', '.join(metrics)})"
    if any(cell[_STEP] not in (None, 1) for cell in cells):
        found[_STEP] = "Server step"
    return found


def _csv(cells: Sequence[Row]) -> str:
    rows = [
        {"attack": cell["attack"], "defence": cell["defence"], "seed": run["seed"], **cell["sweep"]}
        | {key: value for key, value in run.items() if key != "curve"}
        | {"layers": "; ".join(run["layers"])}
        for cell in cells
        for run in cell["runs"]
    ]
    writer = csv.DictWriter(text := io.StringIO(), list({key: 0 for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that begins as a formula does."""
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value
    return json.dumps(value) if isinstance(value, bool | list | dict) else value


def _tables(summary: Mapping[str, Any]) -> Iterator[str]:
    yield "% These tables need \\usepackage{booktabs}."
    for setting in summary["settings"]:
        cells = [cell for cell in summary["cells"] if cell["setting"] == setting]
        layers = {cell["defence"]: ", ".join(cell["layers"]) for cell in cells}
        for key, title in titles(cells).items():
            seeds = len(summary["seeds"])
            how = f"mean and standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
            about = "; ".join(f"{defence}: {own}" for defence, own in layers.items())
            caption = f"{title}{f' at {setting}' * bool(setting)}, {how}. Defences: {about}."
            rows = (
                [attack.translate(_LATEX), *(_entry(cell, key) for cell in own)]
                for attack, own in itertools.groupby(cells, lambda cell: cell["attack"])
            )
            head = " & ".join(name.translate(_LATEX) for name in ["Attack", *layers])
            body = "".join(" & ".join(row) + " \\\\\n" for row in rows)
            yield (
                f"\\begin{{table}}\n\\centering\n\\caption{{{caption.translate(_LATEX)}}}\n"
                f"\\begin{{tabular}}{{l{'r' * len(layers)}}}\n\\toprule\n{head} \\\\\n\\midrule\n"
                f"{body}\\bottomrule\n\\end{{tabular}}\n\\end{{table}}\n"
            )


def _entry(cell: Row, key: str) -> str:
    if cell.get(key) is None:
        return "--"
    return f"${cell[key]:.3f}" + (f" \\pm {cell['sd'][key]:.3f}$" if key in cell["sd"] else "$")


def _curves(cells: Sequence[Row]) -> Iterator[tuple[str, "Figure"]]:
    """For each attack and setting, a line for each run."""
    groups = itertools.groupby(cells, lambda cell: (cell["attack"], cell["setting"]))
    for number, (names, own) in enumerate((names, list(own)) for names, own in groups):
        keys = [key for key in measured(own) if not key.startswith("personal")]
        figure = _figure(
            title := ", ".join(filter(None, names)), {key: TITLES[key] for key in keys}, "Round"
        )
        for (axes, key), (at, cell) in itertools.product(
            zip(figure.axes, keys, strict=True), enumerate(own)
        ):
            for run in cell["runs"]:
                points = [(point["round"], figure_of(point, key)) for point in run["curve"]]
                name = cell["defence"] if run is cell["runs"][0] else None
                axes.plot(*zip(*points, strict=True), **_line(at), label=name, alpha=0.8)
            axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        yield f"curves-{number + 1}-{_slug(title)}", _with_legend(figure)


def _sweeps(cells: Sequence[Row]) -> Iterator[tuple[str, "Figure"]]:
    """For each swept key, attack and value of the other keys, a line for each defence."""
    groups = defaultdict[tuple[str, str], dict[str, list[Row]]](lambda: defaultdict(list))
    for cell in cells:
        for key in cell["sweep"]:
            others = label({k: value for k, value in cell["sweep"].items() if k != key})
            groups[key, ", ".join(filter(None, [cell["attack"], others]))][cell["defence"]].append(
                cell
            )
    for number, ((swept, title), lines) in enumerate(groups.items(), 1):
        drawn = [cell for line in lines.values() for cell in line]
        keys, names = measured(drawn), titles(drawn)
        figure = _figure(title, {key: names[key] for key in keys}, swept)
        for (axes, key), (at, own) in itertools.product(
            zip(figure.axes, keys, strict=True), enumerate(lines.values())
        ):
            values = [cell["sweep"][swept] for cell in own]
            numeric = all(type(value) in (int, float) for value in values)
            own = sorted(own, key=lambda cell: cell["sweep"][swept] if numeric else 0)
            places = sorted(values) if numeric else list(map(json.dumps, values))
            means = [float("nan") if cell.get(key) is None else cell[key] for cell in own]
            spreads = [cell["sd"].get(key, 0) for cell in own]
            axes.errorbar(places, means, spreads, **_line(at), capsize=2, label=own[0]["defence"])
            if numeric and 0 < 20 * min(values) <= max(values):
                axes.set_xscale("log")
                axes.set_xticks(values, [f"{value:g}" for value in values])
        yield f"sweep-{number}-{_slug(f'{swept} {title}')}", _with_legend(figure)


def _figure(title: str, keys: Mapping[str, str], across: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(keys) + 1.4, 3.1), layout="constrained")
    figure.suptitle(title, fontsize=10)
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        axes.set(xlabel=across, **({} if key == "loss" else {"ylim": (-0.03, 1.03)}))
        axes.set_title(keys[key], fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _with_legend(figure: "Figure") -> "Figure":
    lines = figure.axes[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside right center", frameon=False, fontsize=8)
    return figure


def _line(number: int) -> dict[str, Any]:
    style = _STYLES[number % len(_STYLES)]
    return {"color": f"C{number % 10}", "linestyle": style, "marker": "o", "markersize": 3}


def _slug(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_.]+", "-", text)[:80].strip("-")
