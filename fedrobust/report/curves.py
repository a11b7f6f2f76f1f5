"""Learning curves as SVG. They hold numbers and fixed words only, never a user's text."""

from collections.abc import Mapping

from fedrobust.ledger.records import Metrics
from fedrobust.report.svg import inline

_LINES = {
    "accuracy": ("", "#1b6ca8", "o"),
    "attack_success": ("Backdoor success", "#c0392b", "s"),
    "loss": ("Test loss", "#444444", "o"),
}


def curves(curve: Mapping[int, Metrics], accuracy: str) -> str:
    from matplotlib.figure import Figure  # half a second that other commands need not pay
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3), layout="constrained")
    shares, nats = figure.subplots(1, 2)
    for key, (label, colour, marker) in _LINES.items():
        points = [(at, y) for at, m in curve.items() if (y := getattr(m, key)) is not None]
        if points:
            axes = nats if key == "loss" else shares
            axes.plot(
                *zip(*points, strict=True),
                label=label or accuracy,
                color=colour,
                marker=marker,
                ms=4,
            )
            axes.legend(frameon=False)
    shares.set_ylim(-0.03, 1.03)
    nats.set(ylabel="Nats per answer token", ylim=(0, None))
    for axes in (shares, nats):
        axes.set_xlabel("Round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e5e5e5")
    return inline(figure)
