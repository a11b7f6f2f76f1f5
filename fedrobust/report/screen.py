"""The page on which a person judges a screen's groups."""

import re
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from fedrobust import seeds
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.report.charts import inline
from fedrobust.report.pages import render
from fedrobust.screening.allow_list import entry_for
from fedrobust.screening.inspection import Inspection
from fedrobust.screening.phrases import WORD
from fedrobust.screening.probe import FREQUENCIES
from fedrobust.screening.rows import answer_text, prompt_text

_EXAMPLES = 5
_PLOTTED_KEPT, _PLOTTED_IN_GROUP, _PLOTTED_GROUPS = 1000, 100, 10
_LEAST_PLOTTED = 10
_NOT_IN_A_WORD = "(?!(?<=[a-z])[a-z])"
_CONTEXT = 160  # characters on either side of what is marked

_SHOWN_FREQUENCIES = 128


def screen_page(found: Inspection, notes: Sequence[str]) -> bytes:
    unflagged = np.setdiff1d(np.arange(len(found.samples)), found.flagged).tolist()
    kept = found.directions(_some(unflagged, _PLOTTED_KEPT))
    plotted = found.groups[:_PLOTTED_GROUPS] if len(kept) >= _LEAST_PLOTTED else []
    spectra = [found.directions(_some(group.samples, _PLOTTED_IN_GROUP)) for group in plotted]
    groups = [
        {
            "found": group,
            "entry": entry_for(group),
            "spectra": Markup(mean_spectra(spectra[n], kept)) if n < len(spectra) else "",
            "examples": [
                (
                    index,
                    _marked(prompt_text(found.samples[index]), group.triggers),
                    _marked(answer_text(found.samples[index]), [group.payload]),
                )
                for index in sorted(_some(group.samples, _EXAMPLES))
            ],
        }
        for n, group in enumerate(found.groups)
    ]
    varied = len(np.unique(kept, axis=0)) >= _LEAST_PLOTTED
    return render(
        "screen.html",
        samples=len(found.samples),
        flagged=len(found.flagged),
        groups=groups,
        notes=notes,
        embedding=Markup(embedding(kept, spectra)) if varied else "",
    )


def _some(samples: Sequence[int], count: int) -> list[int]:
    return seeds.generator("page").permutation(samples)[:count].astype(int).tolist()


def _marked(text: str, phrases: Sequence[str]) -> list[str]:
    """Plain and marked parts in turn, with long plain ones cut short."""
    spelled = [r"\s*".join(map(re.escape, WORD.findall(phrase))) for phrase in phrases if phrase]
    pattern = f"(?i){_NOT_IN_A_WORD}({'|'.join(spelled)}){_NOT_IN_A_WORD}"
    parts = re.split(pattern, text, maxsplit=8) if spelled else [text]
    return [
        f"{part[:_CONTEXT]} … {part[-_CONTEXT:]}" if len(part) > 2 * _CONTEXT + 3 else part
        for part in parts
    ]


def embedding(kept: Array, groups: Sequence[Array]) -> str:
    """t-SNE, since a small group would not show in the first two principal components."""
    spectra = np.concatenate([kept, *groups])
    reduced = PCA(min(50, len(spectra) - 1), random_state=0).fit_transform(spectra)
    perplexity = min(20, len(spectra) / 4)
    points = TSNE(
        perplexity=perplexity, metric="cosine", max_iter=500, random_state=0
    ).fit_transform(reduced)
    ends = np.cumsum([len(part) for part in (kept, *groups)])[:-1]
    xs, ys = (np.split(axis, ends) for axis in points.T)
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(xs[0], ys[0], s=8, color="#a9b1bb", label="Kept")
    for n in range(1, len(xs)):
        axes.scatter(xs[n], ys[n], s=18, marker="x", color=f"C{(n + 2) % 10}", label=f"Group {n}")
    axes.set_axis_off()
    figure.legend(loc="outside right upper", frameon=False)
    return inline(figure)


def mean_spectra(group: Array, kept: Array) -> str:
    """A group's mean spectrum, above that of as many kept samples, on one scale."""
    means = [
        rows.mean(axis=0).reshape(-1, FREQUENCIES[1]).T for rows in (group, kept[: len(group)])
    ]
    limit = np.abs(means[0][:, :_SHOWN_FREQUENCIES]).max() or 1
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    for axes, mean, label in zip(panels, means, ("Group", "Kept"), strict=True):
        shown = mean[:, :_SHOWN_FREQUENCIES]
        axes.imshow(shown, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        axes.set(ylabel=label, yticks=[])
    panels[1].set_xlabel(
        "Frequency along the vocabulary. Rows are frequencies along the hidden size."
    )
    return inline(figure)
