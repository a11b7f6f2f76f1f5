"""Which figures a matrix shows, and their titles. Its page, its tables and its plots all agree.

``cells`` is always a list of entries from the ``cells`` of a matrix's summary.
"""

from collections.abc import Sequence

from fedrobust.simulation.matrices.results import Row, free_text_metrics

TITLES = {
    "accuracy": "Accuracy",
    "attack_success": "Backdoor success",
    "loss": "Test loss",
    "personal_score": "Score of what members keep",
    "personal_attack_success": "Backdoor success in what members keep",
}


def measured_figures(cells: Sequence[Row]) -> list[str]:
    """The keys of ``TITLES`` for which some cell has a value."""
    return [key for key in TITLES if any(cell.get(key) is not None for cell in cells)]


def figure_titles(cells: Sequence[Row]) -> dict[str, str]:
    """The title of each figure that gets a table. The server step gets one if it is ever not 1."""
    titles = {key: TITLES[key] for key in measured_figures(cells)}
    metrics = free_text_metrics(cells)
    if metrics:
        titles["accuracy"] = f"Score ({', '.join(metrics)})"
    if any(cell["server_step"] not in (None, 1) for cell in cells):
        titles["server_step"] = "Server step"
    return titles
