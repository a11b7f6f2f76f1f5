"""Plot a matrix's results as SVG and PDF: learning curves, and the effect of each swept key.

``cells`` is always a list of entries from the ``cells`` of a matrix's summary. Each plot has a
panel for each figure that was measured, and a colour for each defence.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrobust import files
from fedrobust.report.titles import TITLES, figure_titles, measured_figures
from fedrobust.simulation.matrices.matrix import sweep_label
from fedrobust.simulation.matrices.results import Row, figure_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42, "svg.hashsalt": "fedrobust"}
_METADATA_BY_FORMAT = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
"""Without dates, the same results give the same files."""
_LINE_STYLES = ("-", "--", ":", "-.")
_LOG_SCALE_RATIO = 20
"""An axis is logarithmic if its largest value is at least this many times its smallest."""


def write_plots(cells: Sequence[Row], folder: Path) -> None:
    import matplotlib  # it is slow to import

    with matplotlib.rc_context(_STYLE):
        for name, plot in itertools.chain(_curve_plots(cells), _sweep_plots(cells)):
            for file_format, metadata in _METADATA_BY_FORMAT.items():
                with files.writing(folder / f"{name}.{file_format}") as file:
                    plot.savefig(file, format=file_format, metadata=metadata)


def _curve_plots(cells: Sequence[Row]) -> Iterator[tuple[str, "Figure"]]:
    """A name and a plot for each attack and setting, with a line for each run."""
    groups = itertools.groupby(cells, lambda cell: (cell["attack"], cell["setting"]))
    for number, ((attack, setting), group) in enumerate(groups, 1):
        defence_cells = list(group)
        title = _join_title(attack, setting)
        # Personal adapters exist only after the last round, so they have no curves.
        keys = [key for key in measured_figures(defence_cells) if not key.startswith("personal")]
        plot = _new_plot(title, {key: TITLES[key] for key in keys}, x_label="Round")
        for axes, key in zip(plot.axes, keys, strict=True):
            for index, cell in enumerate(defence_cells):
                _draw_curves(axes, cell, key, _line_style(index))
            axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        _add_legend(plot)
        yield f"curves-{number}-{_slug(title)}", plot


def _draw_curves(axes: "Axes", cell: Row, key: str, style: Mapping[str, Any]) -> None:
    """Draw one figure's curve for each seed. Only the first goes into the legend."""
    for index, run in enumerate(cell["runs"]):
        rounds = [point["round"] for point in run["curve"]]
        values: Any = [figure_of(point, key) for point in run["curve"]]
        label = cell["defence"] if index == 0 else None
        axes.plot(rounds, values, **style, label=label, alpha=0.8)


def _sweep_plots(cells: Sequence[Row]) -> Iterator[tuple[str, "Figure"]]:
    """A name and a plot for each swept key, at each attack and each value of the other keys."""
    groups = defaultdict[tuple[str, str], list[Row]](list)
    for cell in cells:
        for swept_key in cell["sweep"]:
            others = {key: value for key, value in cell["sweep"].items() if key != swept_key}
            groups[swept_key, _join_title(cell["attack"], sweep_label(others))].append(cell)

    for number, ((swept_key, title), group) in enumerate(groups.items(), 1):
        by_defence = defaultdict[str, list[Row]](list)
        for cell in group:
            by_defence[cell["defence"]].append(cell)
        keys = measured_figures(group)
        titles = figure_titles(group)
        plot = _new_plot(title, {key: titles[key] for key in keys}, x_label=swept_key)
        for axes, key in zip(plot.axes, keys, strict=True):
            for index, defence_cells in enumerate(by_defence.values()):
                _draw_sweep(axes, defence_cells, swept_key, key, _line_style(index))
        _add_legend(plot)
        yield f"sweep-{number}-{_slug(f'{swept_key} {title}')}", plot


def _draw_sweep(
    axes: "Axes", cells: Sequence[Row], swept_key: str, key: str, style: Mapping[str, Any]
) -> None:
    """Draw one defence's figure ``key`` against the values of ``swept_key``, with error bars."""
    values = [cell["sweep"][swept_key] for cell in cells]
    are_numbers = all(type(value) in (int, float) for value in values)  # a bool is no number
    if are_numbers:
        cells = sorted(cells, key=lambda cell: cell["sweep"][swept_key])
        positions = sorted(values)
    else:
        positions = [json.dumps(value) for value in values]
    means = [math.nan if cell.get(key) is None else cell[key] for cell in cells]
    deviations = [cell["sd"].get(key, 0) for cell in cells]
    axes.errorbar(positions, means, deviations, **style, capsize=2, label=cells[0]["defence"])
    if are_numbers and 0 < _LOG_SCALE_RATIO * min(values) <= max(values):
        axes.set_xscale("log")
        axes.set_xticks(values, [f"{value:g}" for value in values])


def _new_plot(title: str, panel_titles: Mapping[str, str], x_label: str) -> "Figure":
    """An empty plot with a panel for each figure. All figures but the loss run from 0 to 1."""
    from matplotlib.figure import Figure

    plot = Figure(figsize=(3.2 * len(panel_titles) + 1.4, 3.1), layout="constrained")
    plot.suptitle(title, fontsize=10)
    (panels,) = plot.subplots(1, len(panel_titles), squeeze=False)
    for axes, key in zip(panels, panel_titles, strict=True):
        axes.set_xlabel(x_label)
        if key != "loss":
            axes.set_ylim(-0.03, 1.03)
        axes.set_title(panel_titles[key], fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return plot


def _add_legend(plot: "Figure") -> None:
    handles, labels = plot.axes[0].get_legend_handles_labels()
    plot.legend(handles, labels, loc="outside right center", frameon=False, fontsize=8)


def _line_style(index: int) -> dict[str, Any]:
    dashes = _LINE_STYLES[index % len(_LINE_STYLES)]
    return {"color": f"C{index % 10}", "linestyle": dashes, "marker": "o", "markersize": 3}


def _join_title(attack: str, setting: str) -> str:
    return f"{attack}, {setting}" if setting else attack


def _slug(text: str) -> str:
    """``text`` as part of a file's name."""
    return re.sub(r"[^a-zA-Z0-9_.]+", "-", text)[:80].strip("-")
