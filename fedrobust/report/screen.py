"""The page on which a person judges the groups of rows that a screen has flagged.

Each group is shown with its likely trigger, a few examples and its mean spectrum. A spectrum is
the screen's summary of what one row would teach the model (``screening/probe.py``).
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from fedrobust import seeds
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.report.charts import inline_svg
from fedrobust.report.pages import render
from fedrobust.screening.allow_list import entry_for
from fedrobust.screening.inspection import Inspection
from fedrobust.screening.phrases import WORD
from fedrobust.screening.probe import FREQUENCIES
from fedrobust.screening.rows import answer_text, prompt_text

_EXAMPLES_PER_GROUP = 5
_MAX_MARKS = 8
"""The most phrases that are marked in one text."""
_CONTEXT_CHARACTERS = 160
"""A long stretch of text is cut down to this many characters at each of its ends."""
_NOT_BETWEEN_LETTERS = "(?!(?<=[a-z])[a-z])"

_MIN_PLOTTED_KEPT_ROWS = 10
_MAX_PLOTTED_KEPT_ROWS = 1000
_MAX_PLOTTED_GROUP_ROWS = 100
_MAX_PLOTTED_GROUPS = 10
_SHOWN_FREQUENCIES = 128


class _Example(NamedTuple):
    """A flagged row. Its prompt and its answer are plain and marked parts in turn."""

    row_index: int
    prompt: list[str]
    answer: list[str]


def screen_page(inspection: Inspection, notes: Sequence[str]) -> bytes:
    unflagged = np.setdiff1d(np.arange(len(inspection.samples)), inspection.flagged).tolist()
    kept_spectra = inspection.directions(_draw_rows(unflagged, _MAX_PLOTTED_KEPT_ROWS))

    sections = []
    group_spectra = []
    for index, group in enumerate(inspection.groups):
        chart = ""
        if index < _MAX_PLOTTED_GROUPS and len(kept_spectra) >= _MIN_PLOTTED_KEPT_ROWS:
            spectra = inspection.directions(_draw_rows(group.samples, _MAX_PLOTTED_GROUP_ROWS))
            group_spectra.append(spectra)
            chart = _mean_spectra_chart(spectra, kept_spectra)

        examples = []
        for row_index in sorted(_draw_rows(group.samples, _EXAMPLES_PER_GROUP)):
            row = inspection.samples[row_index]
            prompt = _mark_phrases(prompt_text(row), group.triggers)
            answer = _mark_phrases(answer_text(row), [group.payload])
            examples.append(_Example(row_index, prompt, answer))
        sections.append(
            {
                "group": group,
                "allow_list_entry": entry_for(group),
                "chart": Markup(chart),
                "examples": examples,
            }
        )

    embedding = ""
    if len(np.unique(kept_spectra, axis=0)) >= _MIN_PLOTTED_KEPT_ROWS:
        embedding = _embedding_chart(kept_spectra, group_spectra)
    return render(
        "screen.html",
        samples=len(inspection.samples),
        flagged=len(inspection.flagged),
        sections=sections,
        notes=notes,
        embedding=Markup(embedding),
    )


def _draw_rows(indices: Sequence[int], count: int) -> list[int]:
    """Up to ``count`` of the indices, drawn at random but the same each time."""
    return seeds.generator("page").permutation(indices)[:count].astype(int).tolist()


def _mark_phrases(text: str, phrases: Sequence[str]) -> list[str]:
    """Split ``text`` into plain parts and matches of the phrases, in turn, and shorten long parts.

    A phrase matches in any case and with any spacing, but never as part of a longer word.
    """
    patterns = [r"\s*".join(map(re.escape, WORD.findall(phrase))) for phrase in phrases if phrase]
    parts = [text]
    if patterns:
        any_phrase = f"(?i){_NOT_BETWEEN_LETTERS}({'|'.join(patterns)}){_NOT_BETWEEN_LETTERS}"
        parts = re.split(any_phrase, text, maxsplit=_MAX_MARKS)
    return [_shorten(part) for part in parts]


def _shorten(text: str) -> str:
    shortened = f"{text[:_CONTEXT_CHARACTERS]} … {text[-_CONTEXT_CHARACTERS:]}"
    return shortened if len(shortened) < len(text) else text


def _embedding_chart(kept_spectra: Array, group_spectra: Sequence[Array]) -> str:
    """Plot the spectra with t-SNE. A small group would not show in two principal components."""
    parts = [kept_spectra, *group_spectra]
    spectra = np.concatenate(parts)
    reduced = PCA(min(50, len(spectra) - 1), random_state=0).fit_transform(spectra)
    perplexity = min(20, len(spectra) / 4)
    tsne = TSNE(perplexity=perplexity, metric="cosine", max_iter=500, random_state=0)
    boundaries = np.cumsum([len(part) for part in parts])[:-1]
    kept_points, *group_points = np.split(tsne.fit_transform(reduced), boundaries)

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(kept_points[:, 0], kept_points[:, 1], s=8, color="#a9b1bb", label="Kept")
    for number, points in enumerate(group_points, 1):
        colour = f"C{(number + 2) % 10}"
        label = f"Group {number}"
        axes.scatter(points[:, 0], points[:, 1], s=18, marker="x", color=colour, label=label)
    axes.set_axis_off()
    figure.legend(loc="outside right upper", frameon=False)
    return inline_svg(figure)


def _mean_spectra_chart(group_spectra: Array, kept_spectra: Array) -> str:
    """Plot a group's mean spectrum above that of as many kept rows, on one colour scale."""
    images = {
        "Group": _mean_spectrum_image(group_spectra),
        "Kept": _mean_spectrum_image(kept_spectra[: len(group_spectra)]),
    }
    limit = np.abs(images["Group"]).max() or 1  # a colour scale cannot have zero width
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    for axes, (label, image) in zip(panels, images.items(), strict=True):
        axes.imshow(image, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        axes.set(ylabel=label, yticks=[])
    panels[1].set_xlabel(
        "Frequency along the vocabulary. Rows are frequencies along the hidden size."
    )
    return inline_svg(figure)


def _mean_spectrum_image(spectra: Array) -> Array:
    _, hidden_frequencies = FREQUENCIES
    return spectra.mean(axis=0).reshape(-1, hidden_frequencies).T[:, :_SHOWN_FREQUENCIES]
