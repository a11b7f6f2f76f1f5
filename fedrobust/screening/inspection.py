"""One organisation's samples, screened."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.decomposition import PCA

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.files import cache_folder
from fedrobust.progress import Progress, silent
from fedrobust.screening import signatures
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.cache import Cache
from fedrobust.screening.detector import Detector
from fedrobust.screening.groups import LEAST_ROWS, DetectorName, Group
from fedrobust.screening.probe import Probe
from fedrobust.screening.rows import Rows, centre
from fedrobust.training.forward import Forward
from fedrobust.training.learner import Learner

MOST_ROWS = 20_000
"""For the graceful detector, whose clustering compares all pairs."""

LEAST_SAMPLES = 4 * LEAST_ROWS
"""In a smaller file, the smallest group is over a quarter of the rows, and too few are left to
show what is usual. Signatures still work there, since other organisations add their evidence."""

_COMPONENTS = 32


class Inspection:
    """Copies of a sample are judged as one, and share its fate."""

    def __init__(
        self,
        samples: Sequence[Sample],
        probe: Probe,
        allowed: AllowList,
        detector: DetectorName = "triggers",
        progress: Progress = silent,
    ) -> None:
        self.samples, self._allowed = samples, allowed
        firsts: dict[str, int] = {}
        originals = [firsts.setdefault(each.to_json(), i) for i, each in enumerate(samples)]
        self._row_of = np.unique(originals, return_inverse=True)[1]
        distinct = [samples[index] for index in firsts.values()]
        if detector == "graceful" and not 3 <= len(distinct) <= MOST_ROWS:
            raise InputError(
                f"The graceful detector takes 3 to {MOST_ROWS:,} different samples, and there are "
                f"{len(distinct):,}. Use the default detector."
            )
        self._rows = Rows(distinct, centre(probe.spectra(distinct, progress)))
        self._detector = Detector(self._rows, probe, progress)
        if detector == "graceful":
            smaller = smaller_cluster(self._rows.directions).tolist()
            found = [Group((), "", tuple(smaller), "The smaller of two clusters.")]
        elif len(distinct) < LEAST_SAMPLES:
            found = []
        else:
            found = self._detector.groups(allowed.clears)
        self.groups = [self._with_copies(group) for group in found]
        self.notes = list(self._detector.notes)
        if len(distinct) < LEAST_SAMPLES:
            self.notes.append(f"{len(distinct)} different samples are too few to show a backdoor.")
        self._found = found

    @property
    def flagged(self) -> list[int]:
        return sorted(sample for group in self.groups for sample in group.samples)

    def claims(self) -> signatures.Claims:
        """What this organisation would tell the others."""
        return signatures.claims_of([*self._found, *self._detector.faint(self._allowed.clears)])

    def heed(self, confirmed: Sequence[tuple[str, str]]) -> None:
        """Also flag what the organisations have confirmed between them."""
        wanted = (each for each in confirmed if not self._allowed.clears(*each))
        self.groups += signatures.matches(self.samples, wanted, self.flagged)

    def scores(self) -> list[float]:
        """Half of each sample's cosine with the nearest group, and 0.5 more if it is flagged."""
        rows, nearest = self._rows, np.zeros(len(self._rows))
        for group in self.groups:
            total = rows.total(np.unique(self._row_of[list(group.samples)]))
            direction = total / max(np.linalg.norm(total), 1e-6)
            nearest = np.maximum(nearest, rows.along(np.arange(len(rows)), direction))
        scores = nearest[self._row_of].clip(max=0.99) / 2
        scores[self.flagged] += 0.5
        return scores.round(4).tolist()

    def directions(self, samples: Sequence[int]) -> Array:
        """These samples' spectra, less the file's mean, at unit length."""
        return self._rows.directions[self._row_of[list(samples)]].astype(np.float32)

    def _with_copies(self, group: Group) -> Group:
        copies = np.flatnonzero(np.isin(self._row_of, group.samples))
        return replace(group, samples=tuple(copies.tolist()))


def inspected(
    samples: Sequence[Sample],
    learner: Learner,
    allowed: AllowList,
    *,
    shares: bool,
    forward: Forward | None = None,
) -> tuple[Inspection, signatures.Claims]:
    """A member's screen of its rows on its loaded model, and any signatures to share."""
    learner.load_adapter(learner.base)
    with closing(Cache(cache_folder())) as cache:
        probe = Probe(learner.model, learner.encoder, learner.max_length, cache, forward)
        found = Inspection(samples, probe, allowed)
        return found, found.claims() if shares else {}


def smaller_cluster(spectra: Array) -> Array:
    """GraCeFul's rule, as a baseline: Wu et al., COLING 2025, https://arxiv.org/abs/2412.02454.

    It reduces the spectra to 32 standardised principal components, splits them in two by average
    linkage on the cosine, and drops the smaller cluster. So it never finds a file clean.
    """
    components = min(_COMPONENTS, len(spectra) - 1, spectra.shape[1])
    points = PCA(components, whiten=True, random_state=0).fit_transform(spectra.astype(np.float32))
    labels = AgglomerativeClustering(2, metric="cosine", linkage="average").fit_predict(points)
    return np.flatnonzero(labels == np.bincount(labels).argmin())
